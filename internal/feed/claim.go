package feed

import (
	"context"
	"slices"
	"time"

	"github.com/pgmill/pgmill/internal/backlog"
)

const (
	// A backlog is claimed in thirds of the window. Two are on their way while the
	// workers have the other, so that nobody waits for a commit.
	maxClaims = 2
	// A claim of this size is long enough to be worth overlapping.
	largeRows, largeBytes = 256, 1 << 20
	// contention is how long a sign of another reader is remembered.
	contention = 10 * time.Second
)

// claims is what a feed knows of its claims. It is guarded by Feed.mu.
type claims struct {
	// About those on their way.
	count, rows, bytes int
	last               chan struct{} // Closed when the latest has been accepted.

	err            error // Of one that failed, until the fetcher has seen it.
	outrun         bool  // Most of the last one was missed.
	stride         int   // How many rows to look at then. It grows while that goes on.
	barren         bool  // None has got a row since the last scan.
	ahead          int   // About how many scanned rows are yet to be picked.
	rush           int   // For how many more this feed is in a rush.
	contendedUntil time.Time
}

// room returns how much to claim now. For the sake of large claims it lets a
// share of the window empty first, unless a worker has nothing to do.
func (f *Feed[T]) room() (rows, bytes int) {
	c, window := &f.claims, f.window.rows()
	rows, bytes = window-f.active-c.rows, f.MaxBytes-f.bytes-c.bytes
	rowShare, byteShare := max(window/3, largeRows), max(f.MaxBytes/3, largeBytes)
	switch {
	case f.stopped || rows <= 0 || bytes <= 0 || len(f.jobs) >= 3*max(window, f.MaxRows):
	case c.count == maxClaims || c.count > 0 && c.rows < largeRows && c.bytes < largeBytes:
	case rows >= min(rowShare, (window+1)/2) && bytes >= min(byteShare, f.MaxBytes/2), c.count == 0 && f.idle > 0 && !f.queue.Ready():
		return min(rows, rowShare), min(bytes, byteShare)
	}
	return 0, 0
}

// claim picks rows and sends for them. It does not wait for the result.
func (f *Feed[T]) claim(ctx context.Context, table uint32, rows, bytes int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	asked, c := time.Now(), &f.claims
	rushing := c.rush > 0
	// In a rush the other readers step aside. An Atomic feed still needs its leases after a failure.
	contended := asked.Before(c.contendedUntil) && (!rushing || f.Atomic)
	picked := f.index.Pick(rows, bytes, contended)
	if len(picked) == 0 {
		return
	}
	c.ahead = max(c.ahead-len(picked), 0)
	size := 0
	for _, row := range picked {
		size += int(row.Size)
	}
	earlier, accepted := c.last, make(chan struct{})
	c.count, c.rows, c.bytes, c.last = c.count+1, c.rows+len(picked), c.bytes+size, accepted
	f.goroutines.Go(func() {
		defer close(accepted)
		jobs, err := f.queryClaim(ctx, picked, table, contended, rushing)
		took := time.Since(asked)
		var missed sighting
		if err == nil && len(jobs) < len(picked) {
			missed, err = f.queryLook(ctx, slices.DeleteFunc(slices.Clone(picked), func(row backlog.Row) bool { return jobs[row.ID] != nil }), false)
		}
		held := missed.byID()
		// What the earlier claim missed decides which of these may start.
		if earlier != nil {
			<-earlier
		}
		f.mu.Lock()
		defer f.mu.Unlock()
		c.count, c.rows, c.bytes = c.count-1, c.rows-len(picked), c.bytes-size
		c.learn(len(picked), len(jobs), f.active == 0 && len(jobs) >= largeRows, asked, err)
		f.window.claimed(took)
		f.index.Depth, f.index.Distant = f.window.depth, f.index.Distant || missed.distant
		now := f.clock.now()
		for _, row := range picked {
			if j := jobs[row.ID]; j != nil {
				f.accept(j, row, asked)
			} else {
				_, exists := held[row.ID]
				f.index.Missed(row, !exists && err == nil, now)
			}
		}
		f.work.Signal()
		kick(f.fetchKick)
	})
}

// learn records a claim. awaited says that it was large and the workers had run dry.
func (c *claims) learn(picked, got int, awaited bool, asked time.Time, err error) {
	c.barren = c.barren && got == 0
	if c.outrun = 2*got < picked; !c.outrun {
		c.stride = 0
	}
	if err != nil {
		// Whoever has the turn may be stuck.
		c.err, c.contendedUntil = err, asked
	} else if got < picked {
		c.contendedUntil = asked.Add(contention)
	}
	switch {
	case c.outrun:
		c.rush = 0
	case awaited:
		c.rush = rushMemory
	default:
		c.rush = max(c.rush-1, 0)
	}
}

// wary reports whether a rush that is seen now is another feed's.
func (c *claims) wary() bool { return c.count == 0 && c.rush == 0 }

func (f *Feed[T]) accept(j *Job[T], row backlog.Row, asked time.Time) {
	j.row, j.since = row, asked
	f.jobs[j.ID] = j
	f.active++
	f.bytes += j.bytes
	if j.leased {
		f.leases.Add(j, asked)
	}
	if f.stopped || f.index.Broken(row.Key) {
		f.finish(j)
	} else {
		f.queue.Push(row.Key, j.ID, j)
	}
}

// awaitClaims waits for the claims on their way. Only the fetcher calls it.
func (f *Feed[T]) awaitClaims() {
	if last := f.claims.last; last != nil {
		<-last
	}
}

// claimError returns, once, the error of the claims that were sent so far.
func (f *Feed[T]) claimError() (err error) {
	f.awaitClaims()
	f.mu.Lock()
	defer f.mu.Unlock()
	err, f.claims.err = f.claims.err, nil
	return err
}
