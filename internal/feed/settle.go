package feed

import (
	"slices"
	"time"

	"github.com/jackc/pgerrcode"

	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/retry"
)

const (
	// While more is on its way, an ack waits this long for others, up to this many.
	linger     = 25 * time.Millisecond
	lingerRows = 1000
)

// settleNow reports whether finishing j leaves no reason to linger.
func (f *Feed[T]) settleNow(j *Job[T]) bool {
	return j.Outcome < Done || f.active == 0 || len(f.unsettled) >= lingerRows
}

func (f *Feed[T]) settleLoop() {
	outage := retry.Outage{Logger: f.Logger, What: "record finished messages"}
	timer := time.NewTimer(linger)
	defer timer.Stop()
	var lingered bool
	for {
		f.mu.Lock()
		var jobs []*Job[T]
		if lingered || slices.ContainsFunc(f.unsettled, f.settleNow) {
			jobs, f.unsettled = f.unsettled, nil
		}
		pending, over := len(f.unsettled) > 0, f.stopped && !f.fetching && len(f.jobs) == 0
		f.mu.Unlock()
		lingered = false
		if over {
			close(f.drained)
			return
		}
		if len(jobs) > 0 {
			if !f.settle(jobs, &outage) {
				return
			}
			continue
		}
		var timeout <-chan time.Time
		if pending {
			timer.Reset(linger)
			timeout = timer.C
		}
		select {
		case <-f.settleKick:
		case <-timeout:
			lingered = true
		case <-f.life.Done():
			return
		}
	}
}

// settle tries until it succeeds, and reports false if the feed died first.
func (f *Feed[T]) settle(jobs []*Job[T], outage *retry.Outage) bool {
	write := slices.DeleteFunc(slices.Clone(jobs), func(j *Job[T]) bool { return j.Outcome == Recorded || j.Outcome == Released && !j.leased })
	f.endRenewals(write)
	matched, err := f.write(write)
	for err != nil {
		// A table that was dropped took the rows with it.
		if pgerr.Code(err) == pgerrcode.UndefinedTable && f.tableIsGone() {
			break
		}
		if pgerr.Code(err) == "" || pgerr.IsOutage(err) {
			for _, j := range write {
				j.Outage = true
			}
		}
		if !outage.Wait(f.life, err) {
			return false
		}
		matched, err = f.write(write)
	}
	outage.Over()

	f.mu.Lock()
	defer f.mu.Unlock()
	now := f.clock.now()
	for _, j := range jobs {
		f.leases.Remove(j)
		delete(f.jobs, j.ID)
		gone := j.Outcome == Recorded || j.Outcome == Done && matched
		f.index.Released(j.row, gone, now)
		if !gone {
			kick(f.fetchKick)
		}
	}
	f.kickFetcher()
	return true
}

func (f *Feed[T]) tableIsGone() bool {
	_, err := f.queryLook(f.life, nil, false)
	return pgerr.Code(err) == pgerrcode.UndefinedTable
}

func (f *Feed[T]) write(jobs []*Job[T]) (matched bool, err error) {
	if len(jobs) == 0 {
		return true, nil
	}
	return f.Settle(f.life, jobs)
}

// endRenewals gives up the leases of the jobs whose rows stay, since a renewal
// that ran after a nack would put off the retry. All others are still renewed,
// however long the write takes.
func (f *Feed[T]) endRenewals(jobs []*Job[T]) {
	if !slices.ContainsFunc(jobs, func(j *Job[T]) bool { return j.Outcome < Done }) {
		return
	}
	f.renewing.Lock()
	defer f.renewing.Unlock()
	for _, j := range jobs {
		j.ending = j.Outcome < Done
	}
}
