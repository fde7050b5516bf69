package service

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/broadcast"
	"github.com/pgmill/pgmill/internal/consumer"
	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/standin"
	"github.com/pgmill/pgmill/internal/txctx"
)

const relayName = ownPrefix + "broadcast"

// OnEveryReplica calls the handler on each replica that is running when the event
// T reaches the service, from this service or another. It is for caches.
//
// Such handlers run one at a time and in order, with no transaction. They are
// not retried: an error is logged, and counts as a gap. See [OnMissed].
func OnEveryReplica[T any](s *Service, handle func(ctx context.Context, event *T) error) {
	s.register(fmt.Sprintf("OnEveryReplica(%T)", *new(T)), func(r *registry) error {
		h, err := newHandler(s, everyReplica, single(handle))
		if err == nil {
			h.name = relayName
			r.handlers, r.relayed = append(r.handlers, h), append(r.relayed, h.topic)
		}
		return err
	})
}

// OnMissed calls reset whenever this replica's [OnEveryReplica] handlers may have
// missed an event. It should drop or read again whatever they keep up to date.
func OnMissed(s *Service, reset func(ctx context.Context)) {
	s.register("OnMissed", func(r *registry) error {
		if reset == nil {
			return failure.Config("handler", "the function is nil")
		}
		r.onMissed = append(r.onMissed, reset)
		return nil
	})
}

// Broadcast passes each event T that reaches the service on to [Service.Broadcasts],
// and returns the topic to subscribe to there. It is for screens, which come and go.
func Broadcast[T any](s *Service) (topic string) {
	s.register(fmt.Sprintf("Broadcast(%T)", *new(T)), func(r *registry) (err error) {
		topic, err = topicOf[T](s)
		r.relayed = append(r.relayed, topic)
		return err
	})
	return topic
}

// relay has one replica take each event from the service's queue, and broadcast it.
func (s *Service) relay() (err error) {
	for _, topic := range slices.Compact(slices.Sorted(slices.Values(s.registry.relayed))) {
		name := consumer.RelayPrefix + topic
		apply := s.inbox.Batch(name, func(ctx context.Context, msgs []*message.Message) error {
			copies := make([]*message.Message, len(msgs))
			for i, msg := range msgs {
				// Each keeps its own lineage and trace, not those of the batch.
				copies[i] = msg.Copy()
				copies[i].SetContext(txctx.With(msg.Context(), txctx.From(ctx)))
			}
			return s.broadcasts.Publish(topic, copies...)
		})
		err = errors.Join(err, s.transport.SubscribeBatch(name, []string{topic}, s.share.batches(apply)))
	}
	return err
}

// listen runs the OnEveryReplica handlers until ctx ends.
func (s *Service) listen(ctx context.Context, goroutines *sync.WaitGroup) error {
	handlers := slices.DeleteFunc(slices.Clone(s.registry.handlers), func(h handler) bool { return h.kind != everyReplica })
	var topics []string
	for _, h := range handlers {
		topics = append(topics, h.topic)
	}
	if len(topics) == 0 {
		return nil
	}
	if s.test != nil {
		topics = append(topics, standin.MarkTopic)
	}
	messages, err := s.broadcasts.Subscribe(ctx, strings.Join(topics, ","))
	if err != nil {
		return err
	}
	goroutines.Go(func() {
		for msg := range messages {
			if broadcast.Missed(msg) || !s.tell(handlers, msg) {
				s.missed(ctx)
			}
			msg.Ack()
		}
	})
	return nil
}

// tell reports whether each handler of msg's topic took it.
func (s *Service) tell(handlers []handler, msg *message.Message) bool {
	topic := delivery.OriginOf(msg.Context()).Topic
	var err error
	for _, h := range handlers {
		if h.topic != topic {
			continue
		}
		err = errors.Join(err, safely(func() error { return s.session.restored(h.one)(msg.CopyWithContext()) }))
	}
	if err != nil {
		s.logger.Error("An OnEveryReplica handler failed", err, watermill.LogFields{"topic": topic, "message_uuid": msg.UUID})
	}
	if s.test != nil {
		s.test.Told(topic, msg.UUID, err)
	}
	return err == nil
}

func (s *Service) missed(ctx context.Context) {
	s.logger.Info("OnEveryReplica handlers may have missed events", watermill.LogFields{"service": s.config.Service})
	for _, reset := range s.registry.onMissed {
		if err := safely(func() error { reset(ctx); return nil }); err != nil {
			s.logger.Error("An OnMissed function failed", err, nil)
		}
	}
}
