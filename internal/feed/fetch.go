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
	// A job that has waited this long behind slow ones goes back for another replica.
	minPatience = time.Second
)

// fetcher is the state of the goroutine that scans and claims.
type fetcher[T any] struct {
	*Feed[T]
	scanner
	checked, checkAfter time.Time
	inTheWay            bool      // Of another feed's rush.
	reviewAt            time.Time // When to look for jobs that have waited too long.
}

func newFetcher[T any](f *Feed[T]) *fetcher[T] {
	r := &fetcher[T]{Feed: f}
	r.startOver(false)
	return r
}

func (f *Feed[T]) kickFetcher() {
	if room, _ := f.room(); room > 0 && (!f.starved || f.index.Ready()) {
		kick(f.fetchKick)
	}
}

func (r *fetcher[T]) run(waker Waker) {
	outage := retry.Outage{Logger: r.Logger, What: "fetch messages"}
	timer := time.NewTimer(0)
	defer timer.Stop()
	defer r.awaitClaims()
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
	room, bytes := r.room()
	window := r.window.rows()
	ready, empty, stale, claims := r.index.Ready(), r.index.Empty(), r.index.Stale(), r.claims
	checkAt, dueAt := r.clock.local(r.index.NextCheck()), r.clock.local(r.index.NextDue())
	r.starved = room > 0 && !ready
	r.mu.Unlock()

	checkAt = latest(checkAt, r.checkAfter)
	scanAt := latest(r.scanAt, r.scanAfter)
	if ready || r.behind {
		checkAt = latest(checkAt, r.checked.Add(busyCheckEvery))
	}
	switch {
	case claims.err != nil:
		return now, r.claimError()
	case r.inTheWay:
		r.inTheWay = false
		return now, r.yield(ctx)
	case room == 0 && r.behind && claims.count > 0 && claims.ahead < window:
		// The time is free, and the next claim need not wait for it.
		return now, r.scan(ctx)
	case room == 0:
		return r.reviewAt, nil
	case stale || !now.Before(r.resetAt()) && (!empty || !now.Before(scanAt)):
		r.startOver(true)
		return now, nil
	case !now.Before(checkAt):
		return now, r.check(ctx)
	case ready && claims.outrun:
		return now, r.catchUp(ctx)
	case ready:
		r.claim(ctx, r.table, room, bytes)
		return now, nil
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
			r.claim(ctx, r.table, r.MaxRows, r.MaxBytes)
			if err := r.claimError(); err != nil {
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
	r.awaitClaims()
	return r.look(ctx, func() []backlog.Row {
		c := &r.claims
		c.outrun, c.stride = false, min(4*c.stride+minStride, checkRows)
		return r.index.Oldest(c.stride)
	})
}

func (r *fetcher[T]) look(ctx context.Context, choose func() []backlog.Row) error {
	r.mu.Lock()
	asked, wary := choose(), r.claims.wary()
	r.mu.Unlock()
	s, err := r.queryLook(ctx, asked, wary)
	if err == nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.index.Checked(asked, s.byID(), r.clock.now())
		r.index.Distant = r.index.Distant || s.distant
		r.inTheWay = s.rushing && len(s.rows) < len(asked)
	}
	return err
}
