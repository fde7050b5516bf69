package feed

import (
	"context"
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
	status              status // At the last scan.
	checked, checkAfter time.Time
	inTheWay            bool      // Of a saturated feed.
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
			// Not every step asks the database, but a scan has.
			if r.cost > 0 {
				outage.Over()
			}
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
			if w, ok := waker.(*wake.Watcher); ok && w.Changed() {
				r.startOver(true)
			}
		case <-kicks:
		case <-timer.C:
		}
	}
}

// step does the one most useful thing, and returns when to be called again.
func (r *fetcher[T]) step(ctx context.Context, waker Waker) (time.Time, error) {
	now := time.Now()
	o := r.outlook(now)
	due := func(at time.Time) bool { return !now.Before(at) }
	switch {
	case o.claimFailed:
		return now, r.claimError()
	case due(o.pauseCheckAt):
		return now, r.checkPause(ctx)
	case o.paused:
		return o.pauseCheckAt, nil
	case r.DB.FailedSince(r.began):
		r.startOver(false)
	case r.inTheWay:
		r.inTheWay = false
		return now, r.yield(ctx)
	case o.scanAhead:
		return now, r.scan(ctx)
	case o.rows == 0:
		return earliest(r.reviewAt, o.pauseCheckAt), nil
	case due(o.startOverAt):
		r.startOver(true)
	case due(o.checkAt):
		return now, r.check(ctx)
	case o.ready && o.outrun:
		return now, r.catchUp(ctx)
	case o.ready:
		r.claim(ctx, r.status.epoch, o.rows, o.bytes)
	case due(o.scanAt):
		return now, r.scan(ctx)
	default:
		if r.scanAt.Sub(now) > wake.PollEvery {
			waker.Arm(wake.Position{After: r.cursor.High, Outdated: r.outdatedSQL(r.status), Empty: o.empty})
		}
		return earliest(o.checkAt, o.scanAt, o.ripeAt, o.startOverAt, o.pauseCheckAt, r.reviewAt), nil
	}
	return now, nil
}

// outlook is what a step decides by.
type outlook struct {
	rows, bytes  int  // How much there is room to claim.
	ready, empty bool // The index has rows to claim, or none at all.
	paused       bool
	claimFailed  bool
	outrun       bool // Another reader had most of what the last claim asked for.
	// scanAhead says that a scan now, while claims are on their way, saves the next one a wait.
	scanAhead bool

	checkAt, scanAt, startOverAt, pauseCheckAt time.Time
	ripeAt                                     time.Time // When the first delayed row is due.
}

func (r *fetcher[T]) outlook(now time.Time) outlook {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.review(now)
	r.index.Ripen(r.clock.now())
	o := outlook{
		ready: r.index.Ready(), empty: r.index.Empty(), paused: r.paused, claimFailed: r.claims.err != nil, outrun: r.claims.outrun,
		checkAt: latest(r.clock.local(r.index.NextCheck()), r.checkAfter), scanAt: latest(r.scanAt, r.scanAfter),
		startOverAt: r.resetAt(), pauseCheckAt: r.nextPauseCheck(), ripeAt: r.clock.local(r.index.NextDue()),
	}
	o.rows, o.bytes = r.room()
	r.starved = o.rows > 0 && !o.ready
	o.scanAhead = o.rows == 0 && r.behind && r.claims.count > 0 && r.claims.ahead < r.window.rows()
	if o.ready || r.behind {
		o.checkAt = latest(o.checkAt, r.checked.Add(busyCheckEvery))
	}
	if r.outdated || r.index.Stale() {
		o.startOverAt = now
	} else if o.empty { // An idle feed asks nothing until it is woken.
		o.startOverAt = latest(o.startOverAt, o.scanAt)
	}
	return o
}

func (r *fetcher[T]) once(ctx context.Context) error {
	for {
		if err := r.scan(ctx); err != nil {
			return err
		}
		for ready := true; ready; {
			r.claim(ctx, r.status.epoch, r.MaxRows, r.MaxBytes)
			if err := r.claimError(); err != nil {
				return err
			}
			r.mu.Lock()
			over := r.active > 0 || r.paused
			ready = r.index.Ready() && !r.stopped
			r.mu.Unlock()
			if over {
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
		overdue := func(j *Job[T]) bool {
			// No other replica could run the next batch of a key that is running here.
			return now.Sub(j.since) > patience && (!j.together || !r.queue.Running(j.row.Key))
		}
		if r.handBackWaiting(overdue) {
			r.window.resize(1)
			r.index.Depth = r.window.depth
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
	asked, mayYield := choose(), r.claims.mayYield()
	r.mu.Unlock()
	s, err := r.queryLook(ctx, asked, mayYield)
	if err == nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.index.Checked(asked, s.byID(), r.clock.now())
		r.index.Distant = r.index.Distant || s.distant
		r.inTheWay = s.saturated && len(s.rows) < len(asked)
	}
	return err
}
