package transport

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/envelopemarshal"
	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/wire"
	"github.com/pgmill/pgmill/transport/internal/fanout"
)

// remindAfter is how long subscriptions wait for Start before that is logged.
const remindAfter = 30 * time.Second

// Subscriber returns the subscriber for all of the service's handlers. A topic
// may list several names with commas between, as a cqrs group's does.
//
// It delivers nothing before [Transport.Run] or [Transport.Start], and accepts
// no subscription after. Closing it ends all subscriptions.
//
// Under Run, a handler is recorded by its name in the router. Otherwise replicas
// only know how many handlers each topic has; see [Transport.NamedSubscriber].
func (t *Transport) Subscriber() message.Subscriber { return t.subscriber(nil) }

// NamedSubscriber is [Transport.Subscriber] for one handler, which is recorded
// under name. Every replica and every release must give it the same one.
func (t *Transport) NamedSubscriber(name string) message.Subscriber {
	return t.subscriber(fanout.Named(name))
}

func (t *Transport) subscriber(names fanout.Names) subscriber {
	t.expectHandlers()
	return subscriber{t, names}
}

type subscriber struct {
	*Transport
	names fanout.Names // Nil if they are not known.
}

func (s subscriber) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	topics := envelopemarshal.SplitTopic(topic)
	if err := checkTopics(topics); err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	subscription, err := s.hub.Subscribe(ctx, s.names, topics)
	if err != nil {
		return nil, err
	}
	if s.reminder == nil {
		s.reminder = time.AfterFunc(remindAfter, func() {
			s.logger.Error("Subscriptions get no messages", errors.New("neither Transport.Run nor Transport.Start has been called"), nil)
		})
	}
	return subscription, nil
}

func (s subscriber) Close() error {
	s.stopConsuming()
	return nil
}

// maxTopic is well within what an index entry holds.
const maxTopic = 1000

func checkTopics(topics []string) error {
	for _, topic := range topics {
		if topic == "" || len(topic) > maxTopic || strings.ContainsAny(topic, "*#") || !wire.IsText(topic) {
			return failure.Config("topic", "%.200q is not a stable name: it must be text of 1 to %d bytes, and not a pattern", topic, maxTopic)
		}
	}
	return nil
}

// SubscribeBatch adds a handler that takes the messages of a topic in batches,
// each key in order, and returns a result for each. An inbox's Batch makes one.
// Like a subscription, it must be added before Run or Start.
func (t *Transport) SubscribeBatch(name string, topics []string, handle func(messages []*message.Message) []error) error {
	if name == "" || len(topics) == 0 || handle == nil {
		return failure.Config("SubscribeBatch", "needs a name, a topic and a handler")
	}
	if err := checkTopics(topics); err != nil {
		return err
	}
	t.expectHandlers()
	return t.hub.SubscribeBatch(name, topics, handle)
}

// Receive adds a handler to router that feeds receiver the names it handles.
// Register every module with the receiver first.
func (t *Transport) Receive(router *message.Router, receiver *inboxmiddleware.Receiver) error {
	topic := strings.Join(receiver.Names(), ",")
	if topic == "" {
		return failure.Config("Receive", "the receiver has no handlers; register them first")
	}
	t.mu.Lock()
	t.receivers = append(t.receivers, receiver)
	name := "pgmill.receiver." + strconv.Itoa(len(t.receivers))
	t.mu.Unlock()
	router.AddConsumerHandler(name, topic, t.subscriber(receiver.Consumers), receiver.HandleBound)
	return nil
}
