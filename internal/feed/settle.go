package feed

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/jackc/pgerrcode"

	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/sidepool"
)

const (
	// While more is on its way, an ack waits this long for others, up to this many.
	linger     = 25 * time.Millisecond
	lingerRows = 1000
	// A write waits this long for a lock, and then goes on without that row.
	settleLockTimeout = 250 * time.Millisecond
)

// settler is the state of the goroutine that records outcomes.
type settler[T any] struct {
	*Feed[T]
	ctx    context.Context
	outage retry.Outage
	// stuck has the jobs that could not be recorded, by key. They are tried again
	// apart from the rest. A key's later jobs join them, since a row must not be
	// left to be delivered again after its successor is gone.
	stuck   map[int64][]*Job[T]
	retryAt time.Time
}

// settleNow reports whether finishing j leaves no reason to linger.
func (f *Feed[T]) settleNow(j *Job[T]) bool {
	return j.Outcome < Done || f.active == 0 || len(f.unsettled) >= lingerRows
}

func (f *Feed[T]) settleLoop() {
	s := &settler[T]{
		Feed: f, ctx: sidepool.WithLockTimeout(f.life, settleLockTimeout), stuck: map[int64][]*Job[T]{}, retryAt: never,
		outage: retry.Outage{Logger: f.Logger, What: "record finished messages"},
	}
	timer := time.NewTimer(linger)
	defer timer.Stop()
	for lingered := false; f.life.Err() == nil; {
		f.mu.Lock()
		var jobs []*Job[T]
		if lingered || slices.ContainsFunc(f.unsettled, f.settleNow) {
			jobs, f.unsettled = s.admit(f.unsettled), nil
		}
		pending, over := len(f.unsettled) > 0, f.stopped && !f.fetching && len(f.jobs) == 0
		f.mu.Unlock()
		lingered = false
		if over {
			close(f.drained)
			return
		}
		if len(jobs) > 0 {
			s.settle(jobs)
		}
		if !time.Now().Before(s.retryAt) {
			s.retry()
			continue
		}
		if len(jobs) > 0 {
			continue
		}
		if timer.Reset(time.Until(s.retryAt)); pending {
			timer.Reset(linger)
		}
		select {
		case <-f.settleKick:
		case <-timer.C:
			lingered = true
		case <-f.life.Done():
		}
	}
}

// admit returns those of the finished jobs that are to be written now. mu is held.
func (s *settler[T]) admit(jobs []*Job[T]) []*Job[T] {
	defer s.kickFetcher()
	return slices.DeleteFunc(jobs, func(j *Job[T]) bool {
		switch key := j.row.Key; {
		case !s.owns(j):
		case j.Outcome == Recorded || j.Outcome == Released && !j.leased:
			s.release(j, j.Outcome == Recorded)
		case s.stuck[key] != nil:
			s.stuck[key] = append(s.stuck[key], j)
		default:
			return false
		}
		return true
	})
}

// settle records what it can of the jobs, and keeps the rest for later.
func (s *settler[T]) settle(jobs []*Job[T]) {
	s.endRenewals(jobs)
	left, err := s.try(jobs)
	if len(left) == 0 || s.life.Err() != nil {
		return
	}
	s.retryAt = earliest(s.retryAt, time.Now().Add(s.outage.Failed(err)))
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, j := range left {
		j.Outage = j.Outage || pgerr.Code(err) == "" || pgerr.IsOutage(err)
		if key := j.row.Key; s.owns(j) {
			s.stuck[key] = append(s.stuck[key], j)
			s.handBack(key)
		}
	}
}

func (s *settler[T]) retry() {
	jobs := slices.Concat(slices.Collect(maps.Values(s.stuck))...)
	clear(s.stuck)
	s.retryAt = never
	s.mu.Lock()
	jobs = s.admit(jobs)
	s.mu.Unlock()
	if s.settle(jobs); len(s.stuck) == 0 {
		s.outage.Over()
	}
}

// try writes the jobs. If that fails because of some rows, it writes those of
// the other keys. It returns the jobs that are left, and why.
func (s *settler[T]) try(jobs []*Job[T]) (left []*Job[T], err error) {
	began := time.Now()
	if err = s.write(jobs); err == nil {
		return nil, nil
	}
	if !s.refused(err, began) {
		return jobs, err
	}
	if pgerr.Code(err) == pgerrcode.LockNotAvailable {
		locked, tableErr := s.queryLocked(s.ctx, IDs(jobs))
		if tableErr != nil {
			return jobs, err
		}
		if held, free := splitKeys(jobs, locked); len(held) > 0 {
			left, _ = s.try(free)
			return append(held, left...), err
		}
	}
	var broken bool // The database has failed meanwhile.
	return slices.Concat(sidepool.Narrow(byKey(jobs), func(keys [][]*Job[T]) bool {
		if broken {
			return true
		}
		failed := s.write(slices.Concat(keys...))
		if failed != nil {
			err, broken = failed, !s.refused(failed, began)
		}
		return failed != nil
	})...), err
}

// refused reports whether a statement sent at some time failed of its own
// accord, and not for want of a working database.
func (f *Feed[T]) refused(err error, sent time.Time) bool {
	return f.life.Err() == nil && !errors.Is(err, context.DeadlineExceeded) && !pgerr.IsOutage(err) &&
		(pgerr.Code(err) != "" || !f.DB.FailedSince(sent))
}

func byKey[T any](jobs []*Job[T]) [][]*Job[T] {
	keys := map[int64][]*Job[T]{}
	for _, j := range jobs {
		keys[j.row.Key] = append(keys[j.row.Key], j)
	}
	return slices.Collect(maps.Values(keys))
}

// splitKeys parts the jobs whose keys have one of the sorted ids from the others.
func splitKeys[T any](jobs []*Job[T], ids []int64) (with, without []*Job[T]) {
	listed := func(j *Job[T]) bool {
		_, found := slices.BinarySearch(ids, j.ID)
		return found
	}
	for _, key := range byKey(jobs) {
		if slices.ContainsFunc(key, listed) {
			with = append(with, key...)
		} else {
			without = append(without, key...)
		}
	}
	return with, without
}

// write records jobs in one transaction, and then lets go of them.
func (s *settler[T]) write(jobs []*Job[T]) error {
	if len(jobs) == 0 {
		return nil
	}
	matched, err := s.Settle(s.ctx, jobs)
	if err == nil {
		err = s.endOldLeases(s.ctx, jobs)
	}
	// A table that was dropped took the rows with it.
	if err != nil && (pgerr.Code(err) != pgerrcode.UndefinedTable || !s.tableIsGone()) {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, j := range jobs {
		if s.owns(j) {
			s.release(j, j.Outcome == Done && matched)
		}
	}
	s.kickFetcher()
	return nil
}

// release lets go of a job. Unless its row is known to be gone, it is looked at again.
func (f *Feed[T]) release(j *Job[T], gone bool) {
	f.leases.Remove(j)
	delete(f.jobs, j.ID)
	if f.index.Released(j.row, gone, f.clock.now()); !gone {
		kick(f.fetchKick)
	}
	if len(f.jobs) == 0 && f.stopped {
		kick(f.settleKick)
	}
}

func (s *settler[T]) tableIsGone() bool {
	_, err := s.queryLook(s.ctx, nil, false)
	return pgerr.Code(err) == pgerrcode.UndefinedTable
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
