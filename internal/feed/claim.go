package feed

import (
	"context"
	"errors"
	"fmt"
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

var errLocked = errors.New("another transaction keeps its row locked")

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
	saturated      int   // For how many more this feed counts as saturated.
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
func (f *Feed[T]) claim(ctx context.Context, known epoch, rows, bytes int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	asked, c := time.Now(), &f.claims
	req := &request[T]{Feed: f, saturated: c.saturated > 0}
	// Other readers step aside for a saturated feed. An Atomic one still needs its leases after a failure.
	req.contended = asked.Before(c.contendedUntil) && (!req.saturated || f.Atomic)
	picked := f.index.Pick(rows, bytes, req.contended)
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
		err := req.send(ctx, picked)
		took := time.Since(asked)
		var missed sighting
		if err == nil && len(req.jobs) < len(picked) {
			missed, err = f.queryLook(ctx, slices.DeleteFunc(slices.Clone(picked), func(row backlog.Row) bool { return req.jobs[row.ID] != nil }), false)
		}
		// What the earlier claim missed decides which of these may start.
		if earlier != nil {
			<-earlier
		}
		f.mu.Lock()
		c.count, c.rows, c.bytes = c.count-1, c.rows-len(picked), c.bytes-size
		c.learn(len(picked), len(req.jobs), f.active == 0 && len(req.jobs) >= largeRows, asked, err)
		f.window.claimed(took, len(req.jobs), req.together())
		f.index.Depth, f.index.Distant = f.window.depth, f.index.Distant || missed.distant
		if req.status != (status{}) {
			f.setPaused(req.status.paused)
			f.outdated = f.outdated || req.status.epoch != known
		}
		obstacle := req.receive(picked, missed.byID(), err == nil, asked)
		f.work.Signal()
		f.mu.Unlock()
		kick(f.fetchKick)
		if obstacle != nil {
			f.obstacles.Failed(obstacle)
		}
	})
}

func (r *request[T]) together() (n int) {
	if r.Together == nil {
		return 0
	}
	for _, j := range r.jobs {
		if j.together {
			n++
		}
	}
	return n
}

// receive files each picked row as a job or as missed. If looked is true, the
// missed rows that are not in found are gone. It returns why some row that is
// due cannot be claimed, if there is one.
func (r *request[T]) receive(picked []backlog.Row, found map[int64]backlog.Row, looked bool, asked time.Time) (obstacle error) {
	now := r.clock.now()
	for _, row := range picked {
		if j := r.jobs[row.ID]; j != nil {
			r.accept(j, row, asked)
			continue
		}
		seen, exists := found[row.ID]
		cause := r.faults[row.ID]
		if cause == nil && exists && seen.Due == 0 && !r.paused && r.index.LongHeld(row.Key) {
			cause = errLocked
		}
		if cause != nil && obstacle == nil {
			obstacle = fmt.Errorf("row %d of %s: %w", row.ID, r.Table.Name, cause)
		}
		r.index.Missed(row, looked && !exists, now)
	}
	return obstacle
}

// learn records a claim. awaited says that it was large and the workers had run dry.
func (c *claims) learn(picked, got int, awaited bool, asked time.Time, err error) {
	c.barren = c.barren && got == 0
	if c.outrun = 2*got < picked; !c.outrun {
		c.stride = 0
	}
	if err != nil {
		// The next claim does not wait for its turn, in case whoever has that is stuck.
		c.err, c.contendedUntil = err, asked
	} else if got < picked {
		c.contendedUntil = asked.Add(contention)
	}
	switch {
	case c.outrun:
		c.saturated = 0
	case awaited:
		c.saturated = saturationMemory
	default:
		c.saturated = max(c.saturated-1, 0)
	}
}

// mayYield reports whether this feed holds no lock that marks it as saturated, so
// that whoever holds one is another feed.
func (c *claims) mayYield() bool { return c.count == 0 && c.saturated == 0 }

func (f *Feed[T]) accept(j *Job[T], row backlog.Row, asked time.Time) {
	j.row, j.since = row, asked
	if earlier := f.jobs[j.ID]; earlier != nil {
		f.disown(earlier)
	}
	f.jobs[j.ID] = j
	f.active++
	f.bytes += j.bytes
	if j.leased {
		f.leases.Add(j, asked)
	}
	if f.stopped || f.paused || f.outdated || f.index.Broken(row.Key) {
		f.finish(j)
	} else {
		f.queue.Push(row.Key, j.ID, j)
	}
	if j.together {
		// The rest of its batch can be claimed while it runs.
		f.index.Deepen(row.Key, f.clock.now())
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
