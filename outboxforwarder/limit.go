package outboxforwarder

import (
	"context"
	"math"
	"sync"
	"time"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/sidepool"
)

// Finding the messages that fail alone takes calls, and a limit pays for them
// from two allowances that come back with time: one of calls, one of duration.
const (
	maxCalls       = 1024
	callsPerSecond = 20
	// A call that succeeds earns enough to find the next bad message in a batch.
	callsPerSuccess = 16
	// A destination that says it is away, or asks for a wait, is left alone sooner.
	callsPerOutage = 16

	// The time allowance is spent after maxMisses messages in a row have failed
	// alone, if the failures took maxWasted. It comes back at a tenth of the clock.
	maxMisses = 4
	maxWasted = 500 * time.Millisecond

	// A group rests for restTime, during which the feed passes over its rows
	// without touching them. So neither the calls nor the writes grow with the
	// number of failing rows, and the rows behind them are reached at once.
	restTime = time.Second
	// crowd is the number of failures in one batch that makes its group rest.
	crowd = 64
	// spared is how many of the outbox's newest rows a rest leaves out.
	spared = 16

	// A limit that has seen no failure for this long is dropped.
	limitLife = 2 * time.Minute
)

// The first character of a group's name.
const (
	firstTries = "+"
	retries    = "-"
)

// group is the rows of a topic that have failed before, or those that have not.
// They never share a call, so that a message known to fail spoils no new one's.
type group struct {
	topic   string
	retried bool
}

func (g group) name() string {
	if g.retried {
		return retries + g.topic
	}
	return firstTries + g.topic
}

// limit bounds what a group's failures cost. It decides when rows are tried, and
// never what becomes of them.
type limit struct {
	calls    float64
	wasted   time.Duration
	misses   int
	latest   error
	hangs    bool // The latest failure alone took maxWasted.
	refilled time.Time
	rested   time.Time
}

// limits holds a limit for each group that has failed lately.
type limits struct {
	mu      sync.Mutex // Guards the fields below.
	groups  map[group]*limit
	pruned  time.Time
	hanging int // Workers that are busy with groups whose calls hang.
}

// of returns a group's limit, up to date. The caller holds mu.
func (ls *limits) of(g group) *limit {
	now := time.Now()
	if ls.groups == nil {
		ls.groups = map[group]*limit{}
	}
	if now.Sub(ls.pruned) > limitLife {
		ls.pruned = now
		for other, l := range ls.groups {
			if now.Sub(l.refilled) > limitLife {
				delete(ls.groups, other)
			}
		}
	}
	l := ls.groups[g]
	if l == nil {
		l = &limit{calls: maxCalls, refilled: now}
		ls.groups[g] = l
	}
	passed := now.Sub(l.refilled)
	l.calls, l.wasted, l.refilled = min(l.calls+passed.Seconds()*callsPerSecond, maxCalls), max(l.wasted-passed/10, 0), now
	return l
}

// spent reports whether a group has used up an allowance.
func (ls *limits) spent(g group) bool {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if ls.groups[g] == nil {
		return false
	}
	l := ls.of(g)
	return l.calls < 1 || l.slow()
}

// slow reports whether the time allowance is spent.
func (l *limit) slow() bool { return l.misses >= maxMisses && l.wasted > maxWasted }

// enter lets a worker try a group, until it calls leave. Groups whose calls hang
// get at most so many workers. A further one is given the latest failure instead.
func (ls *limits) enter(g group, most int) (leave func(), latest error) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if ls.groups[g] == nil || !ls.of(g).slow() || !ls.of(g).hangs {
		return func() {}, nil
	}
	if ls.hanging >= most {
		return nil, ls.of(g).latest
	}
	ls.hanging++
	return func() {
		ls.mu.Lock()
		defer ls.mu.Unlock()
		ls.hanging--
	}, nil
}

// succeeded records a call that delivered something.
func (ls *limits) succeeded(g group) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if l := ls.groups[g]; l != nil {
		l.calls, l.misses = min(l.calls+callsPerSuccess, maxCalls), 0
	}
}

// failed records a call of n messages that failed with err.
func (ls *limits) failed(g group, n int, took time.Duration, err error) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	l, cost := ls.of(g), 1.0
	_, askedToWait := failure.Wait(err)
	switch {
	case n == 1 && failure.IsPermanent(err):
		// The message is never tried again, so it earns back the search for it.
		cost = -3
		l.misses++
	case askedToWait || isOutage(err):
		cost = callsPerOutage
		l.misses++
	case n == 1:
		l.misses++
	}
	l.calls, l.wasted = max(l.calls-cost, 0), min(l.wasted, 2*maxWasted)+took
	l.latest, l.hangs = err, took >= maxWasted
}

// beginRest reports whether a group may be given a rest now. A few failures may
// not prolong one, or a trickle of new rows would keep the older ones resting.
func (ls *limits) beginRest(g group, crowded bool) bool {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	l, spacing := ls.of(g), 2*restTime
	if crowded {
		spacing = restTime / 4
	}
	if time.Since(l.rested) < spacing {
		return false
	}
	l.rested = time.Now()
	return true
}

// rest has every forwarder leave a group's rows alone for a moment. newest is
// the highest id among those that have just failed.
func (l *lane) rest(ctx context.Context, g group, newest int64) {
	f, b := l.forwarder, sidepool.NewBatch()
	if g.retried {
		newest = math.MaxInt64 // None of these is new.
	}
	b.Queue(f.schema.SQL(restSQL), f.config.Service, l.Name, failure.Storable(g.name()), restTime.Microseconds(), spared, newest)
	if err := l.side.Send(ctx, b); err != nil {
		l.logger.Debug("Cannot give a failing topic a rest: "+err.Error(), nil)
	}
}
