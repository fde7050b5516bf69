package inboxmiddleware

import (
	"cmp"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/txctx"
	"github.com/pgmill/pgmill/internal/wire"
)

var _ message.Publisher = (*Receiver)(nil)

// lastWords is how long Publish waits for handlers after their context has ended.
const lastWords = 250 * time.Millisecond

var errStillRunning = errors.New("inboxmiddleware: a handler has ignored the end of its context")

// Publish hands messages to their handlers, and returns nil once all have
// committed. As a destination of the outbox's forwarder, that delivers durably
// with no queue. A name that no handler wants is skipped.
//
// Keys are handled side by side. Each goes in the order given and stops at its
// first failure. The error tells the forwarder how each message fared, also when
// their context ends first, so that it keeps what was finished.
func (r *Receiver) Publish(topic string, messages ...*message.Message) error {
	if len(messages) == 0 {
		return nil
	}
	ctx, tx, err := txctx.OfMessages(messages)
	if err != nil {
		return err
	} else if tx != nil {
		return failure.Config("Receiver.Publish", "the message's context has a transaction, and handlers would commit before it does; publish to an outbox that is forwarded to the Receiver")
	}
	p := &publication{receiver: r, topic: topic, messages: messages, lanes: r.byKey(messages)}
	p.results = slices.Repeat(failure.Each{failure.ErrSkipped}, len(messages))
	done := make(chan struct{})
	go func() {
		defer close(done)
		var workers sync.WaitGroup
		for range min(len(p.lanes), r.config.Concurrency) {
			workers.Go(p.work)
		}
		workers.Wait()
	}()
	select {
	case <-done:
	case <-ctx.Done():
		select {
		case <-done:
		case <-time.After(lastWords):
		}
	}
	return p.end()
}

// ReportsEach tells the outbox's forwarder that the error of outer's Publish has a
// result for each message. It may not if outer only wraps a Receiver.
func (r *Receiver) ReportsEach(outer message.Publisher) bool {
	_, ok := outer.(*Receiver)
	return ok
}

// publication is one call of Publish.
type publication struct {
	receiver *Receiver
	topic    string
	lanes    [][]int
	taken    atomic.Int64 // Lanes.

	mu       sync.Mutex         // Guards the fields below.
	messages []*message.Message // Nil once Publish has returned.
	results  failure.Each
}

func (p *publication) work() {
	for next := p.taken.Add(1); next <= int64(len(p.lanes)); next = p.taken.Add(1) {
		for _, i := range p.lanes[next-1] {
			if !p.handle(i) {
				break
			}
		}
	}
}

// handle reports whether a message was applied.
func (p *publication) handle(i int) bool {
	msg := p.start(i)
	if msg == nil {
		return false
	}
	name := cmp.Or(msg.Metadata[wire.Name], p.topic)
	err := p.receiver.offer(msg, name, p.receiver.routesOf(name))
	p.mu.Lock()
	defer p.mu.Unlock()
	p.results[i] = err
	return err == nil
}

// start returns a copy of a message, which the caller may be giving to other
// publishers too, or nil if there is no time left for it.
func (p *publication) start(i int) *message.Message {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.messages == nil {
		return nil
	}
	ctx := p.messages[i].Context()
	if err := ctx.Err(); err != nil {
		p.results[i] = failure.Unhandled(err)
		return nil
	}
	p.results[i] = errStillRunning
	msg := p.messages[i].Copy()
	msg.SetContext(delivery.Begin(ctx, msg))
	return msg
}

// end returns the results so far, and lets no further message start.
func (p *publication) end() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.messages = nil
	return slices.Clone(p.results).Err()
}

// byKey returns the messages' indexes in lanes. One without a key has its own.
func (r *Receiver) byKey(messages []*message.Message) [][]int {
	lanes := make([][]int, 0, len(messages))
	laneOf := make(map[string]int, len(messages))
	for i, msg := range messages {
		key := msg.Metadata[r.config.KeyHeader]
		if lane, ok := laneOf[key]; ok && key != "" {
			lanes[lane] = append(lanes[lane], i)
		} else {
			laneOf[key] = len(lanes)
			lanes = append(lanes, []int{i})
		}
	}
	return lanes
}

// Close does nothing: a Receiver holds nothing but its callers' inboxes.
func (r *Receiver) Close() error { return nil }
