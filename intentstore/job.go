package intentstore

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill"

	"github.com/pgmill/pgmill/internal/retry"
)

// A job is a hand-over that this process holds, and whose lease it renews.
type job struct {
	ticket
	// ctx ends when the lease is lost, or when a shutdown has waited long enough.
	ctx    context.Context
	cancel context.CancelCauseFunc
	// vacate gives up its place in a lane, if it has one. It may be called again.
	vacate func()
}

// hold starts a job whose lease was asked for at the given time. The caller is
// counted in r.work, and calls drop.
func (r *Runner) hold(t ticket, asked time.Time) *job {
	j := &job{ticket: t, vacate: func() {}}
	j.ctx, j.cancel = context.WithCancelCause(r.draining)
	r.leases.Add(j, asked)
	return j
}

func (r *Runner) drop(j *job) {
	r.leases.Remove(j)
	j.cancel(nil)
}

func (r *Runner) laneOf(t ticket) *lane {
	if t.heavy {
		return r.heavy
	}
	return r.light
}

// enqueue calls run once the job's lane has a free slot, and then drops the job.
func (r *Runner) enqueue(j *job, run func()) {
	l := r.laneOf(j.ticket)
	l.admit()
	r.work.Go(func() {
		defer r.drop(j)
		admitted := false
		select {
		case l.slots <- struct{}{}:
			admitted = true
		case <-j.ctx.Done():
		case <-r.ctx.Done():
		}
		j.vacate = sync.OnceFunc(func() {
			if admitted {
				<-l.slots
			}
			l.leave()
			r.resumer.wake()
		})
		defer j.vacate()
		if admitted {
			run()
		} else {
			r.postpone(outcome{}, j.HandOver)
		}
	})
}

func (r *Runner) renew(ctx context.Context, jobs []*job) (renewed, lost []*job, err error) {
	handOvers := make([]HandOver, len(jobs))
	for i, j := range jobs {
		handOvers[i] = j.HandOver
	}
	if handOvers, err = r.store.Renew(ctx, handOvers...); err != nil {
		return nil, nil, err
	}
	stamps := make(map[string]time.Time, len(handOvers))
	for _, h := range handOvers {
		stamps[h.ID] = h.Stamp
	}
	for _, j := range jobs {
		if stamps[j.ID].Equal(j.Stamp) {
			renewed = append(renewed, j)
		} else {
			lost = append(lost, j)
		}
	}
	return renewed, lost, nil
}

// setRunning keeps this process's resumer off an intent until its outcome is
// recorded. After an outage the resumer would otherwise race that record, and
// take the lapsed lease for a crash.
func (r *Runner) setRunning(j *job) (unset func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.running[j] = struct{}{}
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.running, j)
	}
}

func (r *Runner) runningIDs() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	ids := make([]string, 0, len(r.running))
	for j := range r.running {
		ids = append(ids, j.ID)
	}
	return ids
}

// postpone has hand-overs that did not run made again.
func (r *Runner) postpone(o outcome, handOvers ...HandOver) {
	r.persist(func(ctx context.Context) error { return r.store.postpone(ctx, o, handOvers...) })
	r.resumer.wake()
}

// persist repeats a write through an outage or a lock, and reports whether it took effect.
// A closing runner gives up, which leaves the intent to be resumed after the grace.
func (r *Runner) persist(write func(context.Context) error) bool {
	outage := retry.Outage{Logger: r.logger, What: "record the outcome of a hand-over"}
	for {
		err := write(briefly(context.Background()))
		if err == nil || errors.Is(err, ErrStale) {
			outage.Over()
			return err == nil
		}
		if !outage.Wait(r.ctx, err) {
			r.logger.Error("Cannot record the outcome of a hand-over; it will be resumed after the grace", err, watermill.LogFields{})
			return false
		}
	}
}
