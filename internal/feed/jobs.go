package feed

import (
	"context"
	"slices"
	"time"
)

// take waits for work and appends up to limit jobs to dst, or none when the feed
// has ended. cancel interrupts the work on them.
func (f *Feed[T]) take(dst []*Job[T], limit int, cancel context.CancelCauseFunc) []*Job[T] {
	f.mu.Lock()
	defer f.mu.Unlock()
	for {
		if taken := f.next(dst, limit); len(taken) > len(dst) {
			slices.SortFunc(taken, byID)
			if f.start(taken[len(dst):], cancel) {
				if f.idle > 0 && f.queue.Ready() {
					f.work.Signal()
				}
				return taken
			}
			continue
		}
		if f.stopped || !f.fetching && f.queue.Len() == 0 {
			f.work.Broadcast()
			return dst
		}
		f.idle++
		f.kickFetcher()
		f.work.Wait()
		f.idle--
	}
}

func (f *Feed[T]) next(dst []*Job[T], limit int) []*Job[T] {
	if f.Together == nil {
		return f.queue.Take(dst, min(limit, f.window.depth))
	}
	return f.queue.TakeTogether(dst, limit, func(j *Job[T]) bool { return j.together })
}

// start hands the jobs back instead if a lease ran out while the process was
// frozen, or if the database has failed since they were claimed. It may then have
// lost what the earlier jobs of their keys did.
func (f *Feed[T]) start(jobs []*Job[T], cancel context.CancelCauseFunc) bool {
	now, valid := time.Now(), true
	for _, j := range jobs {
		valid = valid && !f.DB.FailedSince(j.since) && (!j.leased || now.Sub(j.since) < f.Lease/2 || f.leases.Valid(j))
		j.state, j.since, j.cancel = running, now, cancel
	}
	if !valid {
		f.finishRunning(jobs)
	}
	return valid
}

// done ends the jobs of one take, each with the Outcome that the worker set.
func (f *Feed[T]) done(jobs []*Job[T]) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.window.worked(len(jobs), time.Since(jobs[0].since), jobs[0].together)
	f.finishRunning(jobs)
	if f.idle > 0 && f.queue.Ready() {
		f.work.Signal()
	}
	f.kickFetcher()
}

func (f *Feed[T]) finishRunning(jobs []*Job[T]) {
	for _, j := range jobs {
		if !f.owns(j) {
			f.active, f.bytes = f.active-1, f.bytes-j.bytes
			continue
		}
		f.finish(j)
		if j.Outcome < Done {
			f.handBack(j.row.Key)
		}
		f.queue.Done(j.row.Key)
	}
}

func (f *Feed[T]) finish(j *Job[T]) {
	j.state, j.cancel = finished, nil
	f.active--
	f.bytes -= j.bytes
	if j.Outcome < Done {
		f.index.Break(j.row.Key)
		if !j.leased {
			f.claims.contendedUntil = time.Now().Add(contention)
		}
	}
	f.index.Finished(j.row.Key, f.clock.now())
	if f.unsettled = append(f.unsettled, j); len(f.unsettled) == 1 || f.settleNow(j) {
		kick(f.settleKick)
	}
}

// handBack gives up the jobs of a key that have not started.
func (f *Feed[T]) handBack(key int64) {
	f.index.Break(key)
	for _, j := range f.queue.Drop(key) {
		f.finish(j)
	}
	if !f.fetching && f.queue.Len() == 0 {
		f.work.Broadcast()
	}
}

// handBackWaiting gives up the keys of the chosen waiting jobs, or of all if
// chosen is nil, and reports if there were any.
func (f *Feed[T]) handBackWaiting(chosen func(*Job[T]) bool) (some bool) {
	for _, j := range f.jobs {
		if j.state == waiting && (chosen == nil || chosen(j)) {
			f.handBack(j.row.Key)
			some = true
		}
	}
	return some
}

func (f *Feed[T]) interrupt(j *Job[T], cause error) {
	f.handBack(j.row.Key)
	if j.cancel != nil {
		j.cancel(cause)
	}
}

// stop ends fetching and hands back the jobs that have not started.
func (f *Feed[T]) stop() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.stopped {
		f.stopped = true
		close(f.stopping)
		f.handBackWaiting(nil)
		f.work.Broadcast()
		kick(f.settleKick)
	}
}

// abort cancels the running jobs.
func (f *Feed[T]) abort(cause error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, j := range f.jobs {
		f.interrupt(j, cause)
	}
}

func kick(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
