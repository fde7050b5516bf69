package inboxmiddleware

import (
	"cmp"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/txctx"
	"github.com/pgmill/pgmill/internal/wire"
)

var _ message.Publisher = (*Receiver)(nil)

// Publish hands messages to their handlers, and returns nil once all have
// committed. As a destination of the outbox's forwarder, that makes a durable
// road with no queue. A name that no handler wants is skipped.
//
// Keys are handled side by side. Each goes in the order given and stops at its
// first failure. Publishing the batch again runs only what has not committed.
func (r *Receiver) Publish(topic string, messages ...*message.Message) error {
	for _, msg := range messages {
		if txctx.From(msg.Context()) != nil {
			return failure.Config("Receiver.Publish", "the message's context has a transaction, and handlers would commit before it does; publish to an outbox that is forwarded to the Receiver")
		}
	}
	lanes := r.byKey(messages)
	errs := make([]error, len(lanes))
	var taken atomic.Int64
	work := func() {
		for i := int(taken.Add(1)) - 1; i < len(lanes); i = int(taken.Add(1)) - 1 {
			errs[i] = r.publishInOrder(topic, lanes[i])
		}
	}
	var workers sync.WaitGroup
	for range min(len(lanes), r.config.Concurrency) - 1 {
		workers.Go(work)
	}
	work()
	workers.Wait()
	return errors.Join(errs...)
}

// byKey splits messages into lanes. One without a key gets a lane of its own.
func (r *Receiver) byKey(messages []*message.Message) [][]*message.Message {
	lanes := make([][]*message.Message, 0, len(messages))
	laneOf := make(map[string]int, len(messages))
	for i, msg := range messages {
		key := msg.Metadata[r.config.KeyHeader]
		if lane, ok := laneOf[key]; ok && key != "" {
			lanes[lane] = append(lanes[lane], msg)
		} else {
			laneOf[key] = len(lanes)
			lanes = append(lanes, messages[i:i+1:i+1])
		}
	}
	return lanes
}

func (r *Receiver) publishInOrder(topic string, lane []*message.Message) error {
	for _, published := range lane {
		// The caller may be giving the same message to other publishers.
		msg := published.Copy()
		msg.SetContext(delivery.Begin(published.Context(), msg))
		name := cmp.Or(msg.Metadata[wire.Name], topic)
		if err := r.offer(msg, name, r.routesOf(name)); err != nil {
			return err
		}
	}
	return nil
}

// Close does nothing: a Receiver holds nothing but its callers' inboxes.
func (r *Receiver) Close() error { return nil }
