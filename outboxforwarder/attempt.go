package outboxforwarder

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/feed"
)

const (
	// probes is how many messages in a row may fail alone once a limit is spent.
	probes = 2
	// A few new messages are each tried whatever the limit says, while that is
	// quick. They cost no more calls than the traffic itself.
	few = 2 * spared
)

// attempt is one worker's try at a batch. A job that it gives no outcome is
// handed back.
type attempt struct {
	*lane
	work  *feed.Work[claim]
	began time.Time

	failedKeys map[int64]bool
	halted     bool // By a lost lease, a shutdown or another forwarder.
	delivered  int
	err        error // Of the first job that failed.

	// About the jobs that are being delivered.
	group  group
	isFew  bool
	failed []*job
	latest error // Of a call.
}

func (l *lane) attempt(w *feed.Work[claim]) *attempt {
	a := &attempt{lane: l, work: w, began: time.Now(), failedKeys: map[int64]bool{}}
	if l.tap != nil {
		l.tap.take(w)
		return a
	}
	wanted := make([]*job, 0, len(w.Jobs))
	for _, j := range w.Jobs {
		if a.screen(j) {
			wanted = append(wanted, j)
		}
	}
	if calls := byTopic(wanted); len(calls) < 2 || !a.handOverAll(wanted) {
		for _, call := range calls {
			fresh, retried := byHistory(call)
			a.deliver(fresh, false)
			a.deliver(retried, true)
		}
	}
	a.conclude()
	return a
}

// screen reports whether a job is to be sent, and gives the others their outcome.
func (a *attempt) screen(j *job) bool {
	c := &j.Value
	if a.failedKeys[j.Key()] {
		return false
	}
	if c.Done {
		j.Outcome = feed.Done
		return false
	}
	c.topic, c.msg = c.outgoing(j.ID)
	c.id = c.msg.UUID
	wanted, err := a.wants(c.topic, c.msg)
	switch {
	case err != nil:
		a.fail(j, err)
	case !wanted:
		j.Outcome = feed.Done
	default:
		a.place.Lag(a.work.Context, c.age())
	}
	return wanted
}

// handOverAll tries all topics in one transaction, and reports whether it worked.
func (a *attempt) handOverAll(jobs []*job) bool {
	if !a.joins || slices.ContainsFunc(jobs, hasFailed) || a.work.Interrupted() {
		return false
	}
	err := a.handOver(a.work.Context, jobs)
	if err == nil {
		a.succeed(feed.Recorded, jobs...)
	}
	a.halted = errors.Is(err, errOutrun)
	return err == nil
}

// deliver sends jobs of one group. Those that it cannot get to within the
// group's limit are put off, so that other rows have their turn.
func (a *attempt) deliver(jobs []*job, retried bool) {
	if jobs = a.open(jobs); len(jobs) == 0 || a.halted {
		return
	}
	a.group, a.isFew = group{jobs[0].Value.topic, retried}, !retried && len(jobs) <= few
	a.failed, a.latest = nil, nil
	leave, latest := a.limits.enter(a.group, max(a.forwarder.config.Concurrency-1, 1))
	if latest != nil {
		a.putOff(jobs, latest, false)
		return
	}
	defer leave()
	if a.oneByOne {
		a.search(jobs)
	} else if !a.try(jobs) {
		a.searchHalves(jobs)
	}
	together := a.latest

	// The first rows may fail for ever. If the newest or one picked at random gets
	// through, that pays for more of the search.
	for missed := 0; missed < probes && !a.halted; missed++ {
		if jobs = a.open(jobs); len(jobs) == 0 {
			break
		}
		pick := jobs[len(jobs)-1]
		if missed > 0 || retried {
			pick = jobs[rand.IntN(len(jobs))]
		}
		first := slices.IndexFunc(jobs, func(j *job) bool { return j.Key() == pick.Key() })
		if a.try(jobs[first : first+1]); jobs[first].Outcome >= feed.Done {
			missed = -1
			a.search(jobs)
		}
	}
	if !a.halted {
		a.putOff(a.open(jobs), cmp.Or(together, a.latest), !a.oneByOne)
	}
}

// search sends jobs and, if they fail together, their halves, down to the
// messages that fail alone. It reports false if it stopped because the group's
// limit was spent.
func (a *attempt) search(jobs []*job) (finished bool) {
	if jobs = a.open(jobs); len(jobs) == 0 || a.halted {
		return true
	}
	if a.limits.spent(a.group) && (!a.isFew || time.Since(a.began) > horizon/2) {
		return false
	}
	if a.oneByOne && len(jobs) > 1 || !a.try(jobs) {
		return a.searchHalves(jobs)
	}
	return true
}

// The limit can come back at any moment, and the second half would then overtake
// what the first left untried.
func (a *attempt) searchHalves(jobs []*job) (finished bool) {
	return a.search(jobs[:len(jobs)/2]) && a.search(jobs[len(jobs)/2:])
}

// open returns the jobs that have no outcome and no failure ahead in their key.
func (a *attempt) open(jobs []*job) []*job {
	closed := func(j *job) bool { return j.Outcome != feed.Released || a.failedKeys[j.Key()] }
	if slices.ContainsFunc(jobs, closed) {
		return slices.DeleteFunc(slices.Clone(jobs), closed)
	}
	return jobs
}

// try makes one call, and reports false if the jobs should be tried in halves.
func (a *attempt) try(jobs []*job) (decided bool) {
	if a.halted = a.work.Interrupted(); a.halted {
		return true
	}
	began := time.Now()
	outcome, err := a.send(a.work.Context, jobs)
	if err == nil {
		a.succeed(outcome, jobs...)
		a.limits.succeeded(a.group)
		return true
	}
	results := a.resultsIn(err, len(jobs))
	if a.halted = errors.Is(err, errOutrun) || a.work.Interrupted(); !a.halted {
		a.latest = err
		a.limits.failed(a.group, len(jobs), time.Since(began), err)
	}
	switch {
	case results != nil:
		a.takeEach(jobs, results)
	case a.halted:
	case len(jobs) == 1, a.joins && isOutage(err):
		for _, j := range jobs {
			a.fail(j, err)
		}
	default:
		return false
	}
	return true
}

// takeEach records the results of a publisher that knows how each message fared.
func (a *attempt) takeEach(jobs []*job, results failure.Each) {
	for i, j := range jobs {
		switch err := failure.Safe(results[i]); {
		case a.failedKeys[j.Key()]:
		case err == nil:
			a.succeed(feed.Done, j)
			a.limits.succeeded(a.group)
		case a.halted:
			a.failedKeys[j.Key()] = true
		case errors.Is(err, failure.ErrSkipped):
			a.fail(j, failure.Unhandled(err))
		default:
			a.fail(j, err)
		}
	}
}

// putOff fails the jobs that were not tried alone, and gives a group that fails
// in numbers a rest. tried says that they were in the call that failed with cause.
func (a *attempt) putOff(jobs []*job, cause error, tried bool) {
	if len(jobs) > 0 {
		// The error may be another message's, so it cannot be permanent for these.
		err := errors.New(cause.Error())
		if !tried {
			err = failure.Unhandled(fmt.Errorf("not tried yet, since other messages of its topic fail: %w", err))
		}
		if isOutage(cause) {
			err = failure.Outage(err)
		}
		if wait, set := failure.Wait(cause); set {
			err = failure.RetryAfter(err, wait)
		}
		for _, j := range jobs {
			a.fail(j, err)
		}
	}
	crowded := len(jobs) > 0 || len(a.failed) >= crowd
	if len(a.failed) == 0 || !crowded && !a.limits.spent(a.group) {
		return
	}
	for _, j := range a.failed {
		j.Value.crowded = true
	}
	if a.limits.beginRest(a.group, crowded) {
		a.rest(a.work.Context, a.group, slices.Max(feed.IDs(a.failed)))
	}
}

func (a *attempt) succeed(outcome feed.Outcome, jobs ...*job) {
	for _, j := range jobs {
		j.Outcome = outcome
	}
	a.delivered += len(jobs)
}

// fail makes j wait for a retry, unless it is behind one of its key that does.
func (a *attempt) fail(j *job, err error) {
	if !a.failedKeys[j.Key()] {
		j.Outcome, j.Value.failure = feed.Failed, err
		a.failedKeys[j.Key()], a.failed, a.err = true, append(a.failed, j), cmp.Or(a.err, err)
	}
}

// conclude decides what follows each failure, and lets go of the messages.
func (a *attempt) conclude() {
	trouble := false
	if a.err != nil {
		trouble = !a.work.Interrupted() && a.side.Trouble(a.work.Context, a.began) != nil
		a.outage.Failed(a.err)
	} else if a.delivered > 0 {
		a.outage.Over()
	}
	for _, j := range a.work.Jobs {
		c := &j.Value
		if j.Outcome == feed.Failed {
			c.verdict = a.decide(c, trouble || isOutage(c.failure))
		}
		c.stored, c.msg = stored{}, nil
	}
}
