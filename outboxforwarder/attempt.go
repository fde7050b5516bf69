package outboxforwarder

import (
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/feed"
	"github.com/pgmill/pgmill/internal/pgerr"
)

const (
	// patience is how many messages in a row may fail without proof that it is
	// their own fault, before the destination is taken to be down.
	patience = 4
	// probes is how many more are then tried, from further on in the batch.
	probes = 2
	// doubtPause is the longest rest of a worker after an outage that is only
	// suspected. It is short because the next rows may be good.
	doubtPause = 100 * time.Millisecond
)

// attempt is one worker's try at a batch. A job that it gives no outcome is
// handed back.
type attempt struct {
	*lane
	work *feed.Work[claim]

	failedKeys map[int64]bool
	neighbour  *job // The last to be delivered, unless a message has failed since.
	split      bool // A call of several messages has failed.
	misses     int  // Failures in a row that were not blamed.
	halted     bool // By a plain outage, a lost lease or a shutdown.
	blamed     bool // Some message was.
	delivered  int
	err        error
}

func (l *lane) attempt(w *feed.Work[claim]) *attempt {
	a := &attempt{lane: l, work: w, failedKeys: map[int64]bool{}}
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
	if l.joins {
		a.deliver(wanted)
	} else {
		for _, call := range byTopic(wanted) {
			a.deliver(call)
		}
	}
	for _, j := range w.Jobs {
		j.Value.stored, j.Value.msg = stored{}, nil
	}
	switch {
	case w.Interrupted(), a.halted && a.err == nil:
	case a.halted:
		w.Pause = l.outage.Failed(a.err)
	case a.delivered > 0:
		l.outage.Over()
	case a.err != nil && !a.blamed:
		w.Pause = min(l.outage.Failed(a.err), doubtPause)
	}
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
		a.fail(j, err, certain)
	case !wanted:
		j.Outcome = feed.Done
	default:
		a.place.Lag(a.work.Context, time.Since(c.ready))
	}
	return wanted
}

// deliver sends jobs that can share a call, and puts off those that it cannot
// get through, so that later rows have their turn.
func (a *attempt) deliver(jobs []*job) {
	a.misses = 0
	for {
		a.search(jobs)
		if jobs = a.open(jobs); len(jobs) == 0 || a.halted {
			return
		}
		a.health.doubt(jobs...)
		if a.misses >= patience+probes {
			break
		}
		// The first few may be refused for ever, and must not pass for an outage.
		// If the newest or one picked at random gets through, the search goes on.
		pick := jobs[len(jobs)-1]
		if a.misses > patience {
			pick = jobs[rand.IntN(len(jobs))]
		}
		first := slices.IndexFunc(jobs, func(j *job) bool { return j.Key() == pick.Key() })
		a.try(jobs[first : first+1])
	}
	for _, j := range jobs {
		if !a.failedKeys[j.Key()] {
			a.fail(j, a.err, blameless)
		}
	}
}

// search sends jobs and, if they fail together, their halves, down to the
// messages that fail alone. It stops when it runs out of patience.
func (a *attempt) search(jobs []*job) {
	if jobs = a.open(jobs); len(jobs) == 0 || a.halted || a.misses >= patience {
		return
	}
	// A function takes one message at a time, so a batch would only hide which failed.
	if _, single := a.Publisher.(Func); single && len(jobs) > 1 || !a.try(jobs) {
		a.search(jobs[:len(jobs)/2])
		a.search(jobs[len(jobs)/2:])
	}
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
	switch results := a.resultsIn(err, len(jobs)); {
	case err == nil:
		a.succeed(began, outcome, jobs...)
	case results != nil:
		a.judgeEach(began, jobs, results)
	case errors.Is(err, errOutrun):
		a.halted = true
	case a.work.Interrupted() || isOutage(err):
		a.halt(jobs[0], err)
	case len(jobs) > 1:
		a.split = true
		return false
	default:
		a.judge(jobs[0], err)
	}
	return true
}

// judge records the failure of a call with one message.
func (a *attempt) judge(j *job, err error) {
	vouched := a.neighbour != nil && (a.split || a.neighbour.Key() != j.Key())
	b := certain
	if !failure.IsPermanent(err) {
		b = a.health.blames(j, vouched)
	}
	if a.neighbour = nil; b == blameless {
		a.misses++
	}
	a.fail(j, err, b)
}

// judgeEach records the results of a publisher that knows whose fault each is.
func (a *attempt) judgeEach(began time.Time, jobs []*job, results failure.Each) {
	for i, j := range jobs {
		switch err := results[i]; {
		case a.failedKeys[j.Key()]:
		case err == nil:
			a.succeed(began, feed.Done, j)
		case errors.Is(err, failure.ErrSkipped):
			a.failedKeys[j.Key()] = true
		case a.work.Interrupted() || pgerr.IsOutage(err) && !failure.IsPermanent(err):
			a.halt(j, err)
		default:
			a.fail(j, err, certain)
		}
	}
}

func (a *attempt) succeed(began time.Time, outcome feed.Outcome, jobs ...*job) {
	for _, j := range jobs {
		j.Outcome = outcome
	}
	a.delivered += len(jobs)
	a.misses, a.neighbour = 0, jobs[len(jobs)-1]
	a.health.success(began, jobs)
}

// fail makes j wait for a retry. If it is blamed, that uses up an attempt.
func (a *attempt) fail(j *job, err error, b blame) {
	j.Outcome, j.Value.failure, j.Value.blame = feed.Failed, err, b
	a.failedKeys[j.Key()], a.err, a.blamed = true, err, a.blamed || b != blameless
}

// halt ends the attempt at j. After an outage j waits and the rest do not, so a
// destination that is only ever away for that message gets the others.
func (a *attempt) halt(j *job, err error) {
	a.halted, a.failedKeys[j.Key()], a.err = true, true, err
	if !a.work.Interrupted() {
		a.health.down()
		a.fail(j, err, blameless)
	}
}
