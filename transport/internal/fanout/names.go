package fanout

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/consumer"
	"github.com/pgmill/pgmill/internal/failure"
)

// Names returns the names of the handlers behind a subscription, for one of its topics.
type Names func(topic string) []string

// Named returns the Names of one handler.
func Named(name string) Names { return func(string) []string { return []string{name} } }

// name sets the handlers of a topic's routes, and returns them all.
//
// Subscriptions without a name cannot be told apart, only counted. So each stands
// for all of them, and a message that lacks any goes to all.
func name(topic string, routes []route) (all []string) {
	var unnamed []string
	for _, r := range routes {
		if r.names == nil {
			unnamed = append(unnamed, fmt.Sprintf("unnamed handler %d", len(unnamed)+1))
		}
	}
	for i := range routes {
		r := &routes[i]
		if r.names == nil {
			r.handlers = unnamed
		} else {
			for _, name := range r.names(topic) {
				r.handlers = append(r.handlers, consumer.HandlerName(cmp.Or(name, "unnamed handler")))
			}
		}
		all = append(all, r.handlers...)
	}
	return slices.Compact(slices.Sorted(slices.Values(all)))
}

// unnamedKey holds, in the context of a Subscribe, where to list its subscriptions.
type unnamedKey struct{}

// probeTimeout is how long other decorators may keep a probe.
const probeTimeout = 10 * time.Second

// LearnNames is a router's last subscriber decorator. A router tells a handler's
// name only to the messages on their way to it. So this sends an empty message
// down each new subscription, takes it out again before the handler, and reads
// the name from its context.
func LearnNames(inner message.Subscriber) (message.Subscriber, error) { return learner{inner}, nil }

type learner struct{ message.Subscriber }

func (l learner) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	var unnamed []*subscription
	messages, err := l.Subscriber.Subscribe(context.WithValue(ctx, unnamedKey{}, &unnamed), topic)
	for i := 0; i < len(unnamed) && err == nil; i++ {
		err = unnamed[i].learnName(messages)
	}
	return messages, err
}

func (s *subscription) learnName(decorated <-chan *message.Message) error {
	if !s.inFlight.TryRLock() {
		return nil
	}
	defer s.inFlight.RUnlock()
	if s.ctx.Err() != nil {
		return nil
	}
	probe, timeout := message.NewMessage("pgmill-probe", []byte("{}")), time.After(probeTimeout)
	// Another decorator may pass it on, pass on a copy, or answer it itself.
	for out := s.out; ; {
		select {
		case out <- probe:
			out = nil
			continue
		case msg, open := <-decorated:
			if open {
				defer msg.Ack()
			}
		case <-probe.Acked():
		case <-probe.Nacked():
		case <-timeout:
			return failure.Config("Subscriber", "a subscriber decorator holds messages back, so the handler's name cannot be learned; use NamedSubscriber")
		}
		if name := message.HandlerNameFromCtx(probe.Context()); name != "" {
			s.names = Named(name)
		}
		return nil
	}
}
