// Package fanout gives each message of one queue to every handler of its topic,
// and makes one result of their answers.
package fanout

import (
	"context"
	"slices"
	"sync"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/failure"
)

// Hub collects subscriptions until it is sealed, and then delivers to them. It
// must not deliver sooner, or a message would miss those still to come.
type Hub struct {
	// slots bounds what is handled at once, which the messages of batches could exceed.
	slots chan struct{}

	mu     sync.Mutex // Guards the fields below. topics is constant once sealed.
	topics map[string][]route
	sealed bool
	open   int // Subscriptions with a channel that have not ended.
	closed bool

	ended    chan struct{}
	watchers sync.WaitGroup
}

// route is a subscription to one topic.
type route struct {
	*subscription
	// handlers are the names that it stands for. They are set by Seal.
	handlers []string
}

// subscription has either batch or all the other fields.
type subscription struct {
	names Names
	batch func([]*message.Message) []error

	ctx    context.Context
	cancel context.CancelFunc
	out    chan *message.Message
	// inFlight is read-locked from the offer of a message to its answer. The
	// channel stays open that long, because a router that sees it close goes on
	// to close the handler's publisher.
	inFlight sync.RWMutex
}

// New returns a hub without subscriptions.
func New(concurrency int) *Hub {
	return &Hub{slots: make(chan struct{}, concurrency), topics: map[string][]route{}, ended: make(chan struct{})}
}

// Subscribe adds one subscription to all of topics, which lasts until ctx ends
// or the hub is closed. names may be nil.
func (h *Hub) Subscribe(ctx context.Context, names Names, topics []string) (<-chan *message.Message, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	s := &subscription{names: names, out: make(chan *message.Message)}
	if err := h.add(s, topics); err != nil {
		return nil, err
	}
	if unnamed, ok := ctx.Value(unnamedKey{}).(*[]*subscription); ok && names == nil {
		*unnamed = append(*unnamed, s)
	}
	s.ctx, s.cancel = context.WithCancel(ctx)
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

// SubscribeBatch adds a handler of batches, which lasts as long as the hub.
func (h *Hub) SubscribeBatch(name string, topics []string, handle func([]*message.Message) []error) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.add(&subscription{names: Named(name), batch: handle, cancel: func() {}}, topics)
}

func (h *Hub) add(s *subscription, topics []string) error {
	switch {
	case h.closed:
		return failure.ErrClosed
	case h.sealed:
		return failure.Config("Subscribe", "the transport has started, so a subscription to %.200q would miss messages; add every handler before Run or Start", topics)
	}
	for _, topic := range slices.Compact(slices.Sorted(slices.Values(topics))) {
		h.topics[topic] = append(h.topics[topic], route{subscription: s})
	}
	return nil
}

func (h *Hub) leave() {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.open--; h.open == 0 && h.sealed {
		close(h.ended)
	}
}

// Seal ends the time for subscribing, and returns the handlers' names by topic.
func (h *Hub) Seal() (map[string][]string, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case h.closed:
		return nil, failure.ErrClosed
	case h.sealed:
		return nil, failure.Config("Start", "the transport has already started")
	}
	if h.sealed = true; h.open == 0 && len(h.Batched()) == 0 {
		close(h.ended)
	}
	handlers := map[string][]string{}
	for topic, routes := range h.topics {
		handlers[topic] = name(topic, routes)
	}
	return handlers, nil
}

// Batched returns the topics of a sealed hub that have a handler of batches.
func (h *Hub) Batched() map[string]bool {
	batched := map[string]bool{}
	for topic, routes := range h.topics {
		if slices.ContainsFunc(routes, func(r route) bool { return r.batch != nil }) {
			batched[topic] = true
		}
	}
	return batched
}

// Ended is closed once the hub is sealed and every subscription has ended.
func (h *Hub) Ended() <-chan struct{} { return h.ended }

// Close ends the subscriptions, and returns when their channels are closed.
func (h *Hub) Close() {
	h.mu.Lock()
	h.closed = true
	for _, routes := range h.topics {
		for _, r := range routes {
			r.cancel()
		}
	}
	h.mu.Unlock()
	h.watchers.Wait()
}
