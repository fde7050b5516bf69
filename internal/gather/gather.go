// Package gather turns concurrent calls into batches, without making a lone
// call wait for company.
package gather

import (
	"context"
	"slices"
	"sync"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/pgerr"
)

// Call is one caller's part of a batch.
type Call[T any] struct {
	Item T
	// Err is the caller's result, set by the flush function.
	Err error

	weight int
	done   chan struct{}
}

// Gatherer runs up to Lanes flushes at a time. A call that finds a free lane
// runs on its own goroutine at once; calls that find none go together in the
// next flush. Set the exported fields before the first call.
type Gatherer[T any] struct {
	// Pool is the user's pool on which Flush works. If it prepares each connection
	// from the caller's context, say for a tenant, every call goes alone and at once.
	Pool  *pgxpool.Pool
	Lanes int
	// MaxWeight bounds a batch. A heavier call goes alone.
	MaxWeight int
	// Flush does the work and sets each call's Err. Its context is the caller's
	// for a lone call. A shared one is cancelled by nobody, so Flush bounds it.
	Flush func(ctx context.Context, calls []*Call[T])

	setUp sync.Once
	alone bool

	mu      sync.Mutex // Guards the fields below.
	waiting []*Call[T]
	busy    int
	closed  bool
	lanes   sync.WaitGroup
}

// Do returns the result of flushing item. If ctx ends first, the item is
// withdrawn, unless its flush has begun and so may still take effect.
func (g *Gatherer[T]) Do(ctx context.Context, item T, weight int) error {
	g.setUp.Do(func() { g.alone = g.Pool != nil && preparesConns(g.Pool.Config()) })
	call := &Call[T]{Item: item, weight: weight}
	g.mu.Lock()
	if g.closed {
		g.mu.Unlock()
		return failure.ErrClosed
	}
	if g.alone || g.busy < g.Lanes {
		g.busy++
		g.lanes.Add(1)
		g.mu.Unlock()
		defer func() {
			if batch := g.next(); batch != nil {
				go g.drain(batch)
			}
		}()
		g.Flush(ctx, []*Call[T]{call})
		return call.Err
	}
	call.done = make(chan struct{})
	g.waiting = append(g.waiting, call)
	g.mu.Unlock()

	select {
	case <-call.done:
		return call.Err
	case <-ctx.Done():
		g.mu.Lock()
		defer g.mu.Unlock()
		g.waiting = slices.DeleteFunc(g.waiting, func(c *Call[T]) bool { return c == call })
		return ctx.Err()
	}
}

func preparesConns(c *pgxpool.Config) bool {
	return c.PrepareConn != nil || c.BeforeAcquire != nil //nolint:staticcheck // Users may still set the older hook.
}

// next takes the next batch for a lane, or frees the lane and returns nil.
func (g *Gatherer[T]) next() []*Call[T] {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.waiting) == 0 {
		g.busy--
		g.lanes.Done()
		return nil
	}
	n, weight := 1, g.waiting[0].weight
	for ; n < len(g.waiting) && weight+g.waiting[n].weight <= g.MaxWeight; n++ {
		weight += g.waiting[n].weight
	}
	batch := slices.Clone(g.waiting[:n])
	g.waiting = slices.Delete(g.waiting, 0, n)
	return batch
}

func (g *Gatherer[T]) drain(batch []*Call[T]) {
	for ; batch != nil; batch = g.next() {
		g.Flush(context.Background(), batch)
		for _, call := range batch {
			close(call.done)
		}
	}
}

// Together is a Flush for one transaction: it passes the calls' items to write,
// and gives each call the result. If Postgres refuses, nothing was written and
// the fault may be one caller's, so it tries the halves apart.
func Together[T any](write func(ctx context.Context, items []T) error) (flush func(context.Context, []*Call[T])) {
	return func(ctx context.Context, calls []*Call[T]) {
		items := make([]T, len(calls))
		for i, call := range calls {
			items[i] = call.Item
		}
		err := write(ctx, items)
		if len(calls) > 1 && pgerr.Code(err) != "" && !pgerr.IsOutage(err) {
			flush(ctx, calls[:len(calls)/2])
			flush(ctx, calls[len(calls)/2:])
			return
		}
		for _, call := range calls {
			call.Err = err
		}
	}
}

// Close refuses new calls and waits for those already made.
func (g *Gatherer[T]) Close() {
	g.mu.Lock()
	g.closed = true
	g.mu.Unlock()
	g.lanes.Wait()
}
