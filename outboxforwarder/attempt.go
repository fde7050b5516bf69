package outboxforwarder

import (
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/feed"
)

// patience is how many single messages in a row may fail before the search for
// a refused one ends, and the destination is taken to be down.
const patience = 3

// attempt is one worker's try at a batch. A job that it gives no outcome is
// handed back.
type attempt struct {
	*lane
	work *feed.Work[claim]

	failedKeys map[int64]bool
	misses     int  // Failures in a row, in this search.
	halted     bool // By an outage or a shutdown.
	delivered  int
	err        error
}

func (l *lane) attempt(w *feed.Work[claim]) *attempt {
	a := &attempt{lane: l, work: w, failedKeys: map[int64]bool{}}
	wanted := make([]*job, 0, len(w.Jobs))
	for _, j := range w.Jobs {
		if a.screen(j) {
			wanted = append(wanted, j)
		}
	}
	calls := [][]*job{wanted}
	if !l.joins {
		calls = byTopic(wanted)
	}
	for _, call := range calls {
		a.misses = 0
		a.search(call)
	}
	for _, j := range w.Jobs {
		j.Value.stored, j.Value.msg = stored{}, nil
	}
	if a.delivered > 0 && !a.halted {
		l.outage.Over()
	} else if a.err != nil && !w.Interrupted() && !slices.ContainsFunc(w.Jobs, func(j *job) bool { return j.Value.blamed }) {
		w.Pause = l.outage.Failed(a.err)
	}
	return a
}

// screen reports whether a job is to be sent, and gives the others their outcome.
func (a *attempt) screen(j *job) bool {
	if a.failedKeys[j.Key()] {
		return false
	}
	c := &j.Value
	c.topic, c.msg = c.message(j.ID, c.created)
	c.id = c.msg.UUID
	wanted, err := a.wants(c.topic, c.msg)
	switch {
	case c.Done || !wanted && err == nil:
		j.Outcome = feed.Done
	case err != nil:
		a.fail(j, err, true)
	default:
		a.place.Lag(a.work.Context, time.Since(c.created))
		return true
	}
	return false
}

// byTopic splits jobs into calls of one topic each, to be made in turn. A job
// joins the first call of its topic that does not come before its key's last one.
func byTopic(jobs []*job) (calls [][]*job) {
	if !slices.ContainsFunc(jobs, func(j *job) bool { return j.Value.topic != jobs[0].Value.topic }) {
		return [][]*job{jobs}
	}
	callsOf, lastOfKey := map[string][]int{}, map[int64]int{}
	for _, j := range jobs {
		own := callsOf[j.Value.topic]
		i, _ := slices.BinarySearch(own, lastOfKey[j.Key()])
		if i == len(own) {
			own, calls = append(own, len(calls)), append(calls, nil)
			callsOf[j.Value.topic] = own
		}
		calls[own[i]], lastOfKey[j.Key()] = append(calls[own[i]], j), own[i]
	}
	return calls
}

// search sends jobs and, if they fail together, their halves, down to the
// messages that fail alone.
func (a *attempt) search(jobs []*job) {
	if jobs = a.open(jobs); len(jobs) == 0 || a.halted {
		return
	}
	if a.misses > patience {
		a.putOff(jobs, a.err)
		return
	}
	if a.misses == patience && len(jobs) > 1 {
		// The first few may be refused for ever. One picked at random keeps them
		// from passing for an outage and starving the rest.
		pick := jobs[rand.IntN(len(jobs))].Key()
		first := slices.IndexFunc(jobs, func(j *job) bool { return j.Key() == pick })
		a.try(jobs[first : first+1])
		a.search(jobs)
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
	if a.work.Interrupted() {
		a.halted = true
		return true
	}
	began := time.Now()
	outcome, err := a.send(a.work.Context, jobs)
	if err == nil {
		a.succeed(began, outcome, jobs...)
		return true
	}
	each, _ := errors.AsType[failure.Each](err)
	switch a.err = err; {
	case a.work.Interrupted():
		a.halted = true
	case len(each) == len(jobs) && !a.joins:
		a.judgeEach(began, jobs, each)
	case isOutage(err):
		a.halt()
	case len(jobs) == 1:
		c := &jobs[0].Value
		if c.firstFailed.IsZero() {
			c.firstFailed = time.Now()
		}
		a.fail(jobs[0], err, failure.IsPermanent(err) || a.health.blames(c.firstFailed, c.Attempts > 0))
		if !failure.IsPermanent(err) {
			a.misses++
		}
	case errors.Is(err, errHung):
		// Each half could take as long again. The next batches will be smaller.
		a.putOff(jobs, err)
	default:
		for _, j := range jobs {
			if j.Value.firstFailed.IsZero() {
				j.Value.firstFailed = time.Now()
			}
		}
		return false
	}
	return true
}

func (a *attempt) judgeEach(began time.Time, jobs []*job, results failure.Each) {
	for i, j := range jobs {
		switch err := results[i]; {
		case a.failedKeys[j.Key()]:
		case err == nil:
			a.succeed(began, feed.Done, j)
		case errors.Is(err, failure.ErrSkipped):
			a.failedKeys[j.Key()] = true
		case failure.IsOutage(err) && !failure.IsPermanent(err):
			a.failedKeys[j.Key()] = true
			a.halt()
		default:
			a.fail(j, err, true)
		}
	}
}

func (a *attempt) succeed(began time.Time, outcome feed.Outcome, jobs ...*job) {
	for _, j := range jobs {
		j.Outcome = outcome
	}
	a.delivered += len(jobs)
	a.misses = 0
	a.health.success(began)
}

func (a *attempt) fail(j *job, err error, blamed bool) {
	j.Outcome, j.Value.failure, j.Value.blamed = feed.Failed, err, blamed
	a.failedKeys[j.Key()], a.err = true, err
}

// putOff makes jobs wait, with no attempt used, so that later rows get their turn.
func (a *attempt) putOff(jobs []*job, err error) {
	a.health.doubt()
	for _, j := range jobs {
		if !a.failedKeys[j.Key()] {
			a.fail(j, err, false)
		}
	}
}

func (a *attempt) halt() {
	a.halted = true
	a.health.doubt()
}
