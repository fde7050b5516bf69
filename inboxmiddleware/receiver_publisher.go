package inboxmiddleware

import (
	"cmp"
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
// first failure. The error tells the forwarder how each message fared.
func (r *Receiver) Publish(topic string, messages ...*message.Message) error {
	if len(messages) == 0 {
		return nil
	}
	if _, tx, err := txctx.OfMessages(messages); err != nil {
		return err
	} else if tx != nil {
		return failure.Config("Receiver.Publish", "the message's context has a transaction, and handlers would commit before it does; publish to an outbox that is forwarded to the Receiver")
	}
	lanes := r.byKey(messages)
	results := make(failure.Each, len(messages))
	var taken atomic.Int64
	work := func() {
		for next := taken.Add(1); next <= int64(len(lanes)); next = taken.Add(1) {
			failed := false
			for _, i := range lanes[next-1] {
				if results[i] = failure.ErrSkipped; !failed {
					results[i] = r.publish(topic, messages[i])
					failed = results[i] != nil
				}
			}
		}
	}
	var workers sync.WaitGroup
	for range min(len(lanes), r.config.Concurrency) - 1 {
		workers.Go(work)
	}
	work()
	workers.Wait()
	return results.Err()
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

func (r *Receiver) publish(topic string, published *message.Message) error {
	// A message that the batch had no time left for has not failed.
	if err := published.Context().Err(); err != nil {
		return failure.Outage(err)
	}
	// The caller may be giving the same message to other publishers.
	msg := published.Copy()
	msg.SetContext(delivery.Begin(published.Context(), msg))
	name := cmp.Or(msg.Metadata[wire.Name], topic)
	return r.offer(msg, name, r.routesOf(name))
}

// Close does nothing: a Receiver holds nothing but its callers' inboxes.
func (r *Receiver) Close() error { return nil }
