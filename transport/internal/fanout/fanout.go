// Package fanout gives each message of one queue to every subscription of its
// topic, and makes one result of their answers.
package fanout

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/failure"
)

// Hub collects subscriptions until it is sealed, and then delivers to them. It
// must not deliver sooner, or a message would miss those still to come.
type Hub struct {
	mu     sync.Mutex // Guards the fields below. topics is constant once sealed.
	topics map[string][]*subscription
	sealed bool
	open   int // Subscriptions that have not ended.
	closed bool

	ended    chan struct{}
	watchers sync.WaitGroup
}

type subscription struct {
	ctx    context.Context
	cancel context.CancelFunc
	out    chan *message.Message
	// inFlight is read-locked from the offer of a message to its answer. The
	// channel stays open that long, because a router that sees it close goes on
	// to close the handler's publisher.
	inFlight sync.RWMutex
}

// New returns a hub without subscriptions.
func New() *Hub { return &Hub{topics: map[string][]*subscription{}, ended: make(chan struct{})} }

// Subscribe adds one subscription to all of topics, which lasts until ctx ends
// or the hub is closed.
func (h *Hub) Subscribe(ctx context.Context, topics ...string) (<-chan *message.Message, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case h.closed:
		return nil, failure.ErrClosed
	case h.sealed:
		return nil, failure.Config("Subscribe", "the transport has started, so a subscription to %.200q would miss messages; add every handler before Run or Start", topics)
	}
	s := &subscription{out: make(chan *message.Message)}
	s.ctx, s.cancel = context.WithCancel(ctx)
	for _, topic := range slices.Compact(slices.Sorted(slices.Values(topics))) {
		h.topics[topic] = append(h.topics[topic], s)
	}
	h.open++
	h.watchers.Go(func() {
		<-s.ctx.Done()
		h.leave()
		s.inFlight.Lock()
		defer s.inFlight.Unlock()
		close(s.out)
	})
	return s.out, nil
}

func (h *Hub) leave() {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.open--; h.open == 0 && h.sealed {
		close(h.ended)
	}
}

// Seal ends the time for subscribing, and returns the topics in order.
func (h *Hub) Seal() ([]string, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case h.closed:
		return nil, failure.ErrClosed
	case h.sealed:
		return nil, failure.Config("Start", "the transport has already started")
	}
	if h.sealed = true; h.open == 0 {
		close(h.ended)
	}
	return slices.Sorted(maps.Keys(h.topics)), nil
}

// Ended is closed once the hub is sealed and every subscription has ended.
func (h *Hub) Ended() <-chan struct{} { return h.ended }

// Wants reports whether a sealed hub has a subscription to topic.
func (h *Hub) Wants(topic string) bool { return len(h.topics[topic]) > 0 }

// Close ends the subscriptions, and returns when their channels are closed.
func (h *Hub) Close() {
	h.mu.Lock()
	h.closed = true
	for _, subscriptions := range h.topics {
		for _, s := range subscriptions {
			s.cancel()
		}
	}
	h.mu.Unlock()
	h.watchers.Wait()
}

// Deliver gives each subscription of topic a copy of msg, and returns nil if
// all ack it. If one has ended the result is an outage, so the message waits for
// a replica that has them all. It stops waiting when msg's context ends.
func (h *Hub) Deliver(topic string, msg *message.Message) error {
	subscriptions := h.topics[topic]
	switch len(subscriptions) {
	case 0:
		return fmt.Errorf("no handler is subscribed to topic %.200q", topic)
	case 1:
		return subscriptions[0].deliver(topic, msg)
	}
	if slices.ContainsFunc(subscriptions, func(s *subscription) bool { return s.ctx.Err() != nil }) {
		return errEnded
	}
	errs := make([]error, len(subscriptions))
	var answers sync.WaitGroup
	for i, s := range subscriptions {
		answers.Go(func() { errs[i] = s.deliver(topic, msg) })
	}
	answers.Wait()
	return errors.Join(errs...)
}

var errEnded = failure.Outage(errors.New("a subscription to the topic has ended"))

func (s *subscription) deliver(topic string, original *message.Message) error {
	if !s.inFlight.TryRLock() {
		return errEnded
	}
	defer s.inFlight.RUnlock()
	if s.ctx.Err() != nil {
		return errEnded
	}

	msg := message.NewMessage(original.UUID, slices.Clone(original.Payload))
	maps.Copy(msg.Metadata, original.Metadata)
	lifetime, cancel := context.WithCancel(original.Context())
	defer cancel()
	ctx := delivery.Begin(withValues{lifetime, s.ctx}, msg)
	delivery.SetOrigin(ctx, delivery.Origin{Topic: topic})
	msg.SetContext(ctx)

	select {
	case s.out <- msg:
	case <-s.ctx.Done():
		return errEnded
	case <-ctx.Done():
		return failure.Outage(context.Cause(ctx))
	}
	select {
	case <-msg.Acked():
		return nil
	case <-msg.Nacked():
		if s.ctx.Err() != nil {
			return failure.Outage(delivery.Reason(ctx)) // A shutdown uses up no attempt.
		}
		return delivery.Reason(ctx)
	case <-ctx.Done():
		return fmt.Errorf("the handler did not finish: %w", context.Cause(ctx))
	}
}

// withValues is a message's context, which falls back on the values of the
// subscription's. It does not end with that one: a router cancels subscriptions
// first, and running handlers should get to finish.
type withValues struct {
	context.Context
	subscription context.Context
}

func (c withValues) Value(key any) any {
	if value := c.Context.Value(key); value != nil {
		return value
	}
	return c.subscription.Value(key)
}
