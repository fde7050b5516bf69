package transport

import (
	"cmp"
	"context"
	"errors"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/telemetry"
	"github.com/pgmill/pgmill/internal/wire"
	"github.com/pgmill/pgmill/transport/internal/aside"
	"github.com/pgmill/pgmill/transport/internal/dispatch"
)

// startGrace is how long a Publish waits for the handlers to start, so that a
// forwarder that starts a moment before them reports no outage.
const startGrace = 2 * time.Second

var errNotConsuming = failure.Outage(errors.New("the local transport has no running handlers in this process"))

// localRoad calls handlers from Publish. The outbox is its queue, so retries and
// dead letters are the forwarder's.
type localRoad struct {
	consumer    dispatch.Config
	deadLetters Shelf
	place       *telemetry.Place
	workers     chan struct{}

	// Closing started publishes the fields below it.
	started chan struct{}
	handle  dispatch.Handler
	// stopping ends with consuming, and aborting CloseTimeout later.
	stopping, aborting context.Context
	calls              sync.RWMutex // Read-locked by each Publish.
}

func openLocal(_ context.Context, pool *pgxpool.Pool, config Config, _ watermill.LoggerAdapter) (road, error) {
	consumer, err := config.Consumer.WithDefaults()
	consumer.KeyHeader = cmp.Or(config.Forwarder.KeyHeader, consumer.KeyHeader)
	return &localRoad{
		consumer: consumer, deadLetters: parkedShelf{pool, config.forwarder().Schema},
		place:   telemetry.At("pgmill.local", cmp.Or(config.Service, Local)),
		workers: make(chan struct{}, max(consumer.Concurrency, 1)), started: make(chan struct{}),
	}, err
}

func (r *localRoad) Publisher() message.Publisher { return r }
func (r *localRoad) DeadLetters() Shelf           { return r.deadLetters }
func (r *localRoad) Unrouted() Shelf              { return aside.Unavailable{} }
func (r *localRoad) Close() error                 { return nil }

func (r *localRoad) Consume(ctx context.Context, _ []string, handle dispatch.Handler) (func(), error) {
	aborting, abort := context.WithCancel(context.WithoutCancel(ctx))
	r.handle, r.stopping, r.aborting = handle, ctx, aborting
	close(r.started)
	return func() {
		<-ctx.Done()
		var deadline sync.WaitGroup
		defer deadline.Wait()
		defer abort()
		deadline.Go(func() {
			retry.Sleep(aborting, r.consumer.CloseTimeout)
			abort()
		})
		r.calls.Lock()
		defer r.calls.Unlock()
	}, nil
}

// Publish returns nil once the handlers have acked every message. Keys go side
// by side, and each stops at its first failure.
func (r *localRoad) Publish(topic string, messages ...*message.Message) error {
	if len(messages) == 0 {
		return nil
	}
	for _, msg := range messages {
		if err := dispatch.CheckOutgoing(msg, math.MaxInt); err != nil {
			return err
		}
	}
	select {
	case <-r.started:
	case <-messages[0].Context().Done():
		return errNotConsuming
	case <-time.After(startGrace):
		return errNotConsuming
	}
	if !r.calls.TryRLock() {
		return errNotConsuming
	}
	defer r.calls.RUnlock()

	results, lanes := make(failure.Each, len(messages)), r.lanes(messages)
	var taken atomic.Int64
	var workers sync.WaitGroup
	for range min(len(lanes), r.consumer.Concurrency) {
		workers.Go(func() {
			for n := taken.Add(1); n <= int64(len(lanes)); n = taken.Add(1) {
				var failed bool
				for _, i := range lanes[n-1] {
					if results[i] = failure.ErrSkipped; !failed {
						results[i] = r.deliver(topic, messages[i])
						failed = results[i] != nil
					}
				}
			}
		})
	}
	workers.Wait()
	return results.Err()
}

// lanes groups the indexes of messages by key.
func (r *localRoad) lanes(messages []*message.Message) (lanes [][]int) {
	laneOf := map[string]int{}
	for i, msg := range messages {
		key := msg.Metadata[r.consumer.KeyHeader]
		if lane, ok := laneOf[key]; ok && key != "" {
			lanes[lane] = append(lanes[lane], i)
		} else {
			laneOf[key], lanes = len(lanes), append(lanes, []int{i})
		}
	}
	return lanes
}

func (r *localRoad) deliver(topic string, msg *message.Message) error {
	ctx, cancel := context.WithCancel(msg.Context())
	defer cancel()
	defer context.AfterFunc(r.aborting, cancel)()
	select {
	case r.workers <- struct{}{}:
		defer func() { <-r.workers }()
	case <-ctx.Done():
	case <-r.stopping.Done():
	}
	if ctx.Err() != nil || r.stopping.Err() != nil {
		return failure.Outage(cmp.Or(context.Cause(ctx), errNotConsuming))
	}
	id := wire.ID(msg)
	err := dispatch.Deliver(ctx, r.place, r.handle, topic, &message.Message{UUID: id, Metadata: wire.Outgoing(msg, id), Payload: msg.Payload})
	if err != nil && r.stopping.Err() != nil {
		return errNotConsuming
	}
	return err
}
