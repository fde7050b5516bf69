package pgmqpubsub

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgerrcode"

	"github.com/pgmill/pgmill/internal/consumer"
	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/pgmq"
	"github.com/pgmill/pgmill/internal/prune"
	"github.com/pgmill/pgmill/internal/wire"
)

// subscription reads one queue.
type subscription struct {
	*Subscriber
	logger   watermill.LoggerAdapter
	queue    pgmq.Queue
	wants    pgmq.Subscription
	consumer *consumer.Consumer
}

// newSubscription sets up the topic's queue and bindings. service may be nil.
func (s *Subscriber) newSubscription(ctx context.Context, topic string, service *consumer.Service) (*subscription, error) {
	q, patterns, err := s.source(topic)
	if err != nil {
		return nil, err
	}
	sub := &subscription{Subscriber: s, queue: q, logger: s.logger.With(watermill.LogFields{"queue": q.String()})}
	sub.wants = pgmq.Subscription{
		Queue: q, Patterns: patterns, FormerService: s.config.FormerService,
		UnbindAfter: s.config.UnbindAfter, Create: !s.config.DisableQueueCreation,
	}
	if service != nil {
		sub.wants.Service = service.Name
	}
	shape, err := sub.setUp(ctx)
	if err != nil {
		return nil, err
	}
	config := consumer.Config{
		Settings: s.config.settings(), DB: s.side, Queue: q.Stored(shape), Archive: !s.config.DeleteOnAck,
		Group: s.config.ConsumerGroup, Service: service, Repair: sub.repair, System: system, Logger: sub.logger,
	}
	if s.config.Queue == "" && s.config.ConsumerGroup == "" {
		config.Topic = topic
	}
	if s.config.RequireEnvelope {
		config.Screen = requireEnvelope
	}
	sub.consumer, err = consumer.New(ctx, config)
	return sub, err
}

func requireEnvelope(msg *message.Message) error {
	for _, header := range []string{wire.MessageID, wire.Name, wire.OccurredAt} {
		if msg.Metadata[header] == "" {
			return fmt.Errorf("not an envelope: the %s header is missing", header)
		}
	}
	if _, err := time.Parse(time.RFC3339, msg.Metadata[wire.OccurredAt]); err != nil {
		return fmt.Errorf("not an envelope: the %s header is not an RFC 3339 time", wire.OccurredAt)
	}
	return nil
}

func (s *subscription) setUp(ctx context.Context) (pgmq.Shape, error) {
	shape, err := s.queue.Ensure(ctx, s.side, pgmq.Reading, s.wants.Create)
	if err == nil {
		err = s.wants.Bind(ctx, s.side)
	}
	return shape, err
}

// repair makes a dropped queue again.
func (s *subscription) repair(ctx context.Context, cause error) {
	if pgerr.Code(cause) == pgerrcode.UndefinedTable {
		// If this fails the feed fails again, and logs that.
		_, _ = s.setUp(ctx)
	}
}

// run delivers until ctx ends and everything is settled.
func (s *subscription) run(ctx context.Context, deliver consumer.Deliver) {
	var chores sync.WaitGroup
	defer chores.Wait()
	if s.config.Queue != "" && len(s.wants.Patterns) > 0 {
		chores.Go(func() { s.wants.Keep(ctx, s.side, s.logger) })
	}
	if len(s.wants.Patterns) > 0 {
		chores.Go(func() { s.sweep(ctx) })
	}
	if age := s.config.ArchiveRetention; age > 0 {
		chores.Go(func() {
			prune.Loop(ctx, age, s.logger, func(ctx context.Context) (int64, error) { return s.queue.Prune(ctx, s.side, age) })
		})
	}
	waker := s.newWaker()
	defer waker.Close()
	s.consumer.Run(ctx, waker, deliver)
}

func (s *subscription) once(ctx context.Context, handle message.NoPublishHandlerFunc) (int, error) {
	var handled atomic.Int64
	err := s.consumer.Once(ctx, func(_ consumer.Turn, one []*consumer.Delivery) {
		handled.Add(1)
		one[0].Err = handle(one[0].Message)
	})
	if err != nil {
		err = fmt.Errorf("pgmqpubsub: consume queue %q: %w", s.queue, err)
	}
	return int(handled.Load()), err
}

// sweep waits for its turn to move unrouted messages on, and then does until ctx ends.
func (s *Subscriber) sweep(ctx context.Context) {
	select {
	case s.sweeper <- struct{}{}:
		pgmq.Sweep(ctx, s.side, s.logger)
		<-s.sweeper
	case <-ctx.Done():
	}
}
