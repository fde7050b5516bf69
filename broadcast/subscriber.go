package broadcast

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/envelopemarshal"
	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/handlertx"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/telemetry"
	"github.com/pgmill/pgmill/internal/txctx"
	"github.com/pgmill/pgmill/internal/wire"
)

const (
	// A subscription may fall behind by this much. The messages are shared with the others.
	maxWaiting      = 1 << 16
	maxWaitingBytes = 64 << 20

	// A message is offered this often before it counts as missed.
	maxOffers  = 3
	offerDelay = 50 * time.Millisecond

	missedKey = "_pgmill_missed"
)

// Missed reports whether msg is the notice that its subscription may have lost
// messages. The subscriber should read again whatever it keeps up to date. A
// notice has no payload, and is acked like any other message.
func Missed(msg *message.Message) bool { return msg.Metadata[missedKey] != "" }

// Subscribe delivers the topic's messages one at a time until ctx ends: all that
// commit after it returns, and perhaps some from the moment before. A topic may
// list several with commas between, which then stay in order with each other.
//
// Only the first of a PubSub's subscriptions asks anything of the database.
func (p *PubSub) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	topics := envelopemarshal.SplitTopic(topic)
	for _, topic := range topics {
		if err := checkTopic(topic); err != nil {
			return nil, err
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.life.Err() != nil {
		return nil, failure.ErrClosed
	}
	r, first := p.reader, p.reader == nil
	if first {
		r = &reader{pubsub: p, topics: map[string]map[*subscription]struct{}{}}
		if _, err := r.read(ctx); err != nil {
			return nil, fmt.Errorf("subscribe to broadcast %.80q: %w", topic, err)
		}
	}
	s := &subscription{out: make(chan *message.Message), changed: make(chan struct{}, 1)}
	r.join(s, topics)
	if first {
		reading, stop := context.WithCancel(p.life)
		p.reader, r.stop = r, stop
		p.goroutines.Go(func() { r.run(reading) })
	}
	p.goroutines.Go(func() {
		// In an inbox, the first replica's mark would keep the message from the others.
		ctx, cancel := context.WithCancel(handlertx.Exempt(txctx.With(ctx, nil)))
		defer cancel()
		defer context.AfterFunc(p.life, cancel)()
		s.run(ctx)

		p.mu.Lock()
		defer p.mu.Unlock()
		if r.leave(s, topics) {
			r.stop()
			p.reader = nil
		}
		close(s.out)
	})
	return s.out, nil
}

// entry is a message that subscriptions share, and so never change.
type entry struct {
	topic    string
	metadata message.Metadata
	payload  []byte
	size     int
}

var notice = &entry{metadata: message.Metadata{missedKey: "true"}}

type subscription struct {
	out     chan *message.Message
	changed chan struct{}

	mu      sync.Mutex // Guards the fields below.
	waiting []*entry
	bytes   int
	missed  bool
}

func (s *subscription) add(e *entry) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.waiting) >= maxWaiting || s.bytes >= maxWaitingBytes {
		s.waiting, s.bytes, s.missed = nil, 0, true
	}
	s.waiting, s.bytes = append(s.waiting, e), s.bytes+e.size
	s.signal()
}

func (s *subscription) miss() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.missed = true
	s.signal()
}

func (s *subscription) signal() {
	select {
	case s.changed <- struct{}{}:
	default:
	}
}

// take returns what is to be delivered next, or nil.
func (s *subscription) take() *entry {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.missed {
		s.missed = false
		return notice
	}
	if len(s.waiting) == 0 {
		return nil
	}
	e := s.waiting[0]
	s.waiting[0], s.waiting, s.bytes = nil, s.waiting[1:], s.bytes-e.size
	return e
}

func (s *subscription) run(ctx context.Context) {
	for ctx.Err() == nil {
		switch e := s.take(); {
		case e == nil:
			select {
			case <-s.changed:
			case <-ctx.Done():
			}
		case !s.deliver(ctx, e) && e != notice:
			s.miss()
		}
	}
}

// deliver reports whether the message was acked.
func (s *subscription) deliver(ctx context.Context, e *entry) bool {
	for offers := 1; ; offers++ {
		if s.offer(ctx, e) {
			return true
		}
		if offers == maxOffers || !retry.Sleep(ctx, offerDelay) {
			return false
		}
	}
}

func (s *subscription) offer(ctx context.Context, e *entry) (acked bool) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	msg := message.NewMessage(e.metadata[wire.MessageID], slices.Clone(e.payload))
	if e == notice {
		msg.UUID = wire.NewID()
	}
	maps.Copy(msg.Metadata, e.metadata)
	msg.SetContext(delivery.Begin(telemetry.Extract(ctx, msg.Metadata), msg))
	delivery.SetOrigin(msg.Context(), delivery.Origin{Topic: e.topic})
	select {
	case s.out <- msg:
	case <-ctx.Done():
		return false
	}
	select {
	case <-msg.Acked():
		return true
	case <-msg.Nacked():
	case <-ctx.Done():
	}
	return false
}
