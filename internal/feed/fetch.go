package feed

import (
	"context"
	"slices"
	"time"

	"github.com/pgmill/pgmill/internal/backlog"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/wake"
)

const (
	checkRows = 8192
	minStride = 64
	// While there is other work, held rows are looked at no more often than this.
	busyCheckEvery = 100 * time.Millisecond
	// contention is how long a sign of another reader is remembered.
	contention = 10 * time.Second
	// A job that has waited this long behind slow ones goes back for another replica.
	minPatience = time.Second
)

// fetcher is the state of the goroutine that scans and claims.
type fetcher[T any] struct {
	*Feed[T]
	scanner
	checked, checkAfter time.Time
	contendedUntil      time.Time
	outrun              bool      // Most of the last claim was missed.
	stride              int       // How many rows to look at then. It grows while that goes on.
	reviewAt            time.Time // When to look for jobs that have waited too long.
}

func newFetcher[T any](f *Feed[T]) *fetcher[T] {
	r := &fetcher[T]{Feed: f}
	r.startOver(false)
	return r
}

// room returns how many rows to claim now. It lets the window half empty first,
// for the sake of large claims, unless a worker has nothing to do.
func (f *Feed[T]) room() int {
	rows := f.window.rows()
	free := rows - f.active
	switch {
	case f.stopped || free <= 0 || f.bytes >= f.MaxBytes || len(f.jobs) >= 3*max(rows, f.MaxRows):
		return 0
	case 2*free >= rows && 2*f.bytes <= f.MaxBytes, f.idle > 0 && !f.queue.Ready():
		return free
	}
	return 0
}

func (f *Feed[T]) kickFetcher() {
	if f.room() > 0 && (!f.starved || f.index.Ready()) {
		kick(f.fetchKick)
	}
}

func (r *fetcher[T]) run(waker Waker) {
	outage := retry.Outage{Logger: r.Logger, What: "fetch messages"}
	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		next, err := r.step(r.life, waker)
		signals, kicks := waker.Signals(), r.fetchKick
		if err == nil {
			outage.Over()
		} else if r.startOver(false); r.life.Err() == nil {
			if r.Repair != nil {
				r.Repair(r.life, err)
			}
			next, signals, kicks = time.Now().Add(outage.Failed(err)), nil, nil
		}
		timer.Reset(time.Until(next))
		select {
		case <-r.stopping:
			return
		case <-signals:
			r.woken(waker.Hints())
		case <-kicks:
		case <-timer.C:
		}
	}
}

// step does the one most useful thing, and returns when to be called again.
func (r *fetcher[T]) step(ctx context.Context, waker Waker) (time.Time, error) {
	now := time.Now()
	r.mu.Lock()
	r.review(now)
	r.index.Ripen(r.clock.now())
	room, ready, empty, stale := r.room(), r.index.Ready(), r.index.Empty(), r.index.Stale()
	checkAt, dueAt := r.clock.local(r.index.NextCheck()), r.clock.local(r.index.NextDue())
	r.starved = room > 0 && !ready
	r.mu.Unlock()

	checkAt = latest(checkAt, r.checkAfter)
	scanAt := latest(r.scanAt, r.scanAfter)
	if ready || r.behind {
		checkAt = latest(checkAt, r.checked.Add(busyCheckEvery))
	}
	switch {
	case room == 0:
		return r.reviewAt, nil
	case stale || !now.Before(r.resetAt()) && (!empty || !now.Before(scanAt)):
		r.startOver(true)
		return now, nil
	case !now.Before(checkAt):
		return now, r.check(ctx)
	case ready && r.outrun:
		return now, r.catchUp(ctx)
	case ready:
		return now, r.claim(ctx)
	case !now.Before(scanAt):
		return now, r.scan(ctx)
	}
	if r.scanAt.Sub(now) > wake.PollEvery {
		waker.Arm(wake.Position{After: r.cursor.High, Table: r.table, Empty: empty})
	}
	next := earliest(checkAt, scanAt, dueAt, r.reviewAt)
	if !empty {
		next = earliest(next, r.resetAt())
	}
	return next, nil
}

func earliest(times ...time.Time) time.Time { return slices.MinFunc(times, time.Time.Compare) }
func latest(times ...time.Time) time.Time   { return slices.MaxFunc(times, time.Time.Compare) }

func (r *fetcher[T]) once(ctx context.Context) error {
	for {
		if err := r.scan(ctx); err != nil {
			return err
		}
		for ready := true; ready; {
			if err := r.claim(ctx); err != nil {
				return err
			}
			r.mu.Lock()
			got := r.active > 0
			ready = r.index.Ready() && !r.stopped
			r.mu.Unlock()
			if got {
				return nil
			}
		}
		if !r.behind {
			return nil
		}
	}
}

// review hands back jobs that wait behind handlers which have turned slow.
func (r *fetcher[T]) review(now time.Time) {
	patience := max(minPatience, 16*r.Horizon)
	switch {
	case r.queue.Len() == 0:
		r.reviewAt = never
	case r.reviewAt.Equal(never):
		r.reviewAt = now.Add(patience)
	case now.After(r.reviewAt):
		r.reviewAt = now.Add(patience / 2)
		if r.handBackSince(now.Add(-patience)) {
			r.window.depth, r.index.Depth = 1, 1
		}
	}
}

// check looks again at rows that hold back their keys.
func (r *fetcher[T]) check(ctx context.Context) error {
	began := time.Now()
	err := r.look(ctx, func() []backlog.Row { return r.index.Checks(r.clock.now(), checkRows) })
	// Checks get a bounded share of the time, however many keys are held.
	r.checked = time.Now()
	r.checkAfter = r.checked.Add(min(8*r.checked.Sub(began), 5*busyCheckEvery))
	return err
}

// catchUp looks at the next rows in line, which another reader has probably taken.
func (r *fetcher[T]) catchUp(ctx context.Context) error {
	r.outrun, r.stride = false, min(4*r.stride+minStride, checkRows)
	return r.look(ctx, func() []backlog.Row { return r.index.Oldest(r.stride) })
}

func (r *fetcher[T]) look(ctx context.Context, choose func() []backlog.Row) error {
	r.mu.Lock()
	asked := choose()
	r.mu.Unlock()
	found, err := r.queryLook(ctx, asked)
	if err == nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.index.Checked(asked, found, r.clock.now())
	}
	return err
}

func (r *fetcher[T]) claim(ctx context.Context) error {
	asked := time.Now()
	contended := asked.Before(r.contendedUntil)
	r.mu.Lock()
	picked := r.index.Pick(r.room(), r.MaxBytes-r.bytes, contended)
	r.mu.Unlock()
	if len(picked) == 0 {
		return nil
	}
	claimed, err := r.queryClaim(ctx, picked, r.table, contended)
	took := time.Since(asked)
	r.barren = r.barren && len(claimed) == 0
	if r.outrun = 2*len(claimed) < len(picked); !r.outrun {
		r.stride = 0
	}

	var found map[int64]backlog.Row
	if err == nil && len(claimed) < len(picked) {
		r.contendedUntil = asked.Add(contention)
		missed := slices.DeleteFunc(slices.Clone(picked), func(row backlog.Row) bool { return claimed[row.ID] != nil })
		found, err = r.queryLook(ctx, missed)
	} else if err != nil {
		// Whoever has the turn may be stuck.
		r.contendedUntil = asked
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	r.window.claimed(took)
	r.index.Depth = r.window.depth
	now := r.clock.now()
	for _, row := range picked {
		if j := claimed[row.ID]; j != nil {
			r.accept(j, row, asked)
			continue
		}
		_, exists := found[row.ID]
		r.index.Missed(row, !exists && err == nil, now)
	}
	r.work.Signal()
	return err
}

func (f *Feed[T]) accept(j *Job[T], row backlog.Row, asked time.Time) {
	j.row, j.since = row, asked
	f.jobs[j.ID] = j
	f.active++
	f.bytes += j.bytes
	f.leases.Add(j, asked)
	if f.stopped || f.index.Broken(row.Key) {
		f.finish(j)
	} else {
		f.queue.Push(row.Key, j.ID, j)
	}
}
