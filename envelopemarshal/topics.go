package envelopemarshal

import (
	"context"
	"slices"
	"strings"
	"sync"

	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/failure"
)

// topicSeparator stands between the names in a group's topic. No name holds it.
const topicSeparator = ","

// EventBusTopic is a cqrs.EventBusConfig.GeneratePublishTopic: the stable name.
func (m *Marshaler) EventBusTopic(params cqrs.GenerateEventPublishTopicParams) (string, error) {
	return m.publishTopic(params.Event)
}

// CommandBusTopic is a cqrs.CommandBusConfig.GeneratePublishTopic: the stable name.
func (m *Marshaler) CommandBusTopic(params cqrs.CommandBusGeneratePublishTopicParams) (string, error) {
	return m.publishTopic(params.Command)
}

// EventProcessorTopic is a cqrs.EventProcessorConfig.GenerateSubscribeTopic.
// See [Marshaler.HandlerTopic].
func (m *Marshaler) EventProcessorTopic(params cqrs.EventProcessorGenerateSubscribeTopicParams) (string, error) {
	return m.HandlerTopic(params.EventHandler.NewEvent())
}

// CommandProcessorTopic is a cqrs.CommandProcessorConfig.GenerateSubscribeTopic.
// See [Marshaler.HandlerTopic].
func (m *Marshaler) CommandProcessorTopic(params cqrs.CommandProcessorGenerateSubscribeTopicParams) (string, error) {
	return m.HandlerTopic(params.CommandHandler.NewCommand())
}

// GroupProcessorTopic is a cqrs.EventGroupProcessorConfig.GenerateSubscribeTopic:
// the names that the group handles, sorted, with commas between. A group of
// several names needs a subscriber that reads them all: one on a queue that
// they share, or one from [MergeTopics].
func (m *Marshaler) GroupProcessorTopic(params cqrs.EventGroupProcessorGenerateSubscribeTopicParams) (string, error) {
	names := make([]string, len(params.EventGroupHandlers))
	for i, handler := range params.EventGroupHandlers {
		var err error
		if names[i], err = m.HandlerTopic(handler.NewEvent()); err != nil {
			return "", err
		}
	}
	slices.Sort(names)
	return strings.Join(slices.Compact(names), topicSeparator), nil
}

// HandlerTopic returns the topic that a handler of v's type subscribes to: the
// stable name, which carries every version. It refuses a type that is not the
// newest of its name, because that handler could not read the later ones.
func (m *Marshaler) HandlerTopic(v any) (string, error) {
	c, err := m.contractOf(v)
	if err != nil {
		return "", err
	}
	if c.next != nil {
		return "", failure.Config(c.String(), "it is upcast to %v; handle the newest version", c.next)
	}
	return c.name, nil
}

func (m *Marshaler) publishTopic(v any) (string, error) {
	c, err := m.contractOf(v)
	if err != nil {
		return "", err
	}
	return c.name, nil
}

// SplitTopic returns the stable names in a topic from any of the generators.
func SplitTopic(topic string) []string { return strings.Split(topic, topicSeparator) }

// MergeTopics returns a subscriber that serves a group's topic by subscribing
// to each of its names on sub. Each name keeps its order, but there is none
// between names. Closing it closes sub.
func MergeTopics(sub message.Subscriber) message.Subscriber {
	return &merger{Subscriber: sub, closing: make(chan struct{})}
}

type merger struct {
	message.Subscriber
	closing chan struct{}

	mu      sync.Mutex // Orders the start of pumps before Close's wait.
	closed  bool
	running sync.WaitGroup
}

func (m *merger) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed {
		return nil, failure.ErrClosed
	}
	ctx, cancel := context.WithCancel(ctx)
	out := make(chan *message.Message)
	var pumps sync.WaitGroup
	for _, name := range SplitTopic(topic) {
		in, err := m.Subscriber.Subscribe(ctx, name)
		if err != nil {
			cancel()
			pumps.Wait()
			return nil, err
		}
		pumps.Go(func() { m.pump(ctx, in, out) })
	}
	m.running.Go(func() {
		pumps.Wait()
		cancel()
		close(out)
	})
	return out, nil
}

func (m *merger) pump(ctx context.Context, in <-chan *message.Message, out chan<- *message.Message) {
	for msg := range in {
		select {
		case out <- msg:
		case <-ctx.Done():
			msg.Nack()
		case <-m.closing:
			msg.Nack()
		}
	}
}

func (m *merger) Close() error {
	m.mu.Lock()
	if !m.closed {
		m.closed = true
		close(m.closing)
	}
	m.mu.Unlock()
	err := m.Subscriber.Close()
	m.running.Wait()
	return err
}
