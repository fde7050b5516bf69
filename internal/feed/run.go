package feed

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/telemetry"
	"github.com/pgmill/pgmill/internal/txctx"
)

const (
	// Once CloseTimeout is up, cancelled work gets this long to notice,
	abortGrace = 500 * time.Millisecond
	// and the outcomes then get this long to be recorded.
	settleGrace = 3 * time.Second
)

// ErrUnsettled means that a feed ended before the database had recorded every outcome.
var ErrUnsettled = errors.New("some results could not be recorded, and their messages will be delivered again")

// Work is what a worker is given: jobs to do in order, setting each one's
// Outcome. It is only valid during that call.
type Work[T any] struct {
	Jobs []*Job[T]
	// Context is cancelled when a job's lease is lost, and when CloseTimeout is up.
	Context context.Context
	// Stopping is closed with the context of Run, so before any work can fail of that.
	Stopping <-chan struct{}
	// Abandoned is closed when the worker must return, whatever it waits for.
	Abandoned <-chan struct{}
	// Pause may be set to make the worker rest before it takes more.
	Pause time.Duration
}

// Interrupted reports whether a failure may be due to a lost lease or a shutdown.
func (w *Work[T]) Interrupted() bool {
	select {
	case <-w.Stopping:
		return true
	default:
		return w.Context.Err() != nil
	}
}

// Run passes up to batch jobs at a time to work, on Workers goroutines, until ctx
// ends. Then it hands back what has not started, and gives the rest CloseTimeout.
func (f *Feed[T]) Run(ctx context.Context, waker Waker, batch int, work func(*Work[T])) {
	f.begin(batch)
	f.goroutines.Go(func() {
		defer f.fetched()
		newFetcher(f).run(waker)
	})
	if err := f.serve(ctx, batch, work); err != nil {
		f.Logger.Error("Stopped early", err, nil)
	}
}

// Once is Run for the rows of one claim. It does not wait for any.
func (f *Feed[T]) Once(ctx context.Context, batch int, work func(*Work[T])) error {
	f.window.resize(f.MaxRows)
	f.index.Depth = f.MaxRows
	f.begin(batch)
	err := newFetcher(f).once(sidepool.WithPolicies(ctx))
	f.fetched()
	return errors.Join(err, f.serve(ctx, batch, work))
}

func (f *Feed[T]) begin(batch int) {
	f.fetching, f.window.batch = true, batch
	f.goroutines.Go(func() { f.leases.Run(f.life) })
	f.goroutines.Go(f.settleLoop)
}

func (f *Feed[T]) fetched() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.fetching = false
	f.work.Broadcast()
	kick(f.settleKick)
}

func (f *Feed[T]) serve(ctx context.Context, batch int, work func(*Work[T])) error {
	abandoned, idle := make(chan struct{}), make(chan struct{})
	// Jobs get the caller's values, but have their own traces and transactions.
	base := txctx.With(telemetry.Detach(context.WithoutCancel(ctx)), nil)
	var workers sync.WaitGroup
	for range f.Workers {
		workers.Go(func() {
			f.worker(base, batch, &Work[T]{Stopping: ctx.Done(), Abandoned: abandoned}, work)
		})
	}
	go func() {
		workers.Wait()
		close(idle)
	}()

	select {
	case <-idle:
	case <-ctx.Done():
	}
	f.stop()
	if !closedWithin(idle, f.CloseTimeout) {
		f.abort(failure.ErrClosed)
		closedWithin(idle, abortGrace)
	}
	close(abandoned)
	<-idle
	closedWithin(f.drained, settleGrace)
	f.kill()
	f.goroutines.Wait()
	if len(f.jobs) > 0 {
		return ErrUnsettled
	}
	return nil
}

func (f *Feed[T]) worker(base context.Context, batch int, w *Work[T], work func(*Work[T])) {
	for {
		var cancel context.CancelCauseFunc
		w.Context, cancel = context.WithCancelCause(base)
		if w.Jobs = f.take(w.Jobs[:0], batch, cancel); len(w.Jobs) == 0 {
			cancel(nil)
			return
		}
		work(w)
		cancel(nil)
		f.done(w.Jobs)
		clear(w.Jobs)
		if w.Pause > 0 {
			closedWithin(f.stopping, w.Pause)
			w.Pause = 0
		}
	}
}

func closedWithin(c <-chan struct{}, d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-c:
		return true
	case <-timer.C:
		return false
	}
}
