package intentstore

import (
	"context"
	"errors"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/jackc/pgerrcode"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/telemetry"
)

// A conflict is usually over by the time it is noticed, so it is retried soon.
const (
	conflictDelay    = 10 * time.Millisecond
	maxConflictDelay = time.Second
)

// judge decides what the error of an attempt costs. ctx is the handler's, and
// cut says whether its connection has closed.
func (r *Runner) judge(ctx context.Context, err error, p progress, cut bool) outcome {
	code := pgerr.Code(err)
	// pgx closes a connection whose context ends, which is not an outage.
	timedOut := errors.Is(ctx.Err(), context.DeadlineExceeded)
	interrupted := errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled)
	switch {
	case errors.Is(err, errNoHandler):
		return outcome{cause: err, giveBack: true, pass: true}
	case errors.Is(err, errOvertaken), errors.Is(ctx.Err(), context.Canceled), r.ctx.Err() != nil && errors.Is(err, failure.ErrClosed):
		// A transport that cancels every delivery looks like a shutdown, and must meet a bound.
		return outcome{giveBack: true, pass: true}
	case failure.IsPermanent(err):
		return outcome{cause: err, keep: true}
	case errors.Is(err, ErrConflict), code == pgerrcode.SerializationFailure, code == pgerrcode.DeadlockDetected:
		return outcome{
			cause: err, giveBack: true, conflict: true, keep: p.Conflicts+1 >= r.config.MaxConflicts,
			delay: retry.Delay(p.Conflicts+1, conflictDelay, min(maxConflictDelay, r.config.MaxRetryDelay)),
		}
	case timedOut:
	case cut && !interrupted && (code == "" || pgerr.IsOutage(err)):
		// An outage cuts an attempt once. A command that does so every time must meet a bound.
		return outcome{cause: err, giveBack: true, pass: true}
	case pgerr.IsOutage(err) && !cut:
		return outcome{cause: err, giveBack: true, delay: r.config.RetryDelay}
	}
	return r.failed(err, p.Attempts)
}

// failed is the outcome of an attempt that counts.
func (r *Runner) failed(err error, attempts int) outcome {
	return outcome{
		cause: err, keep: failure.IsPermanent(err), bound: r.config.MaxAttempts,
		delay: retry.Delay(attempts, r.config.RetryDelay, r.config.MaxRetryDelay),
	}
}

// settle records an outcome, and reports it.
func (r *Runner) settle(t ticket, o outcome) {
	var kept bool
	recorded := r.persist(func(ctx context.Context) (err error) {
		kept, err = r.store.conclude(ctx, t.HandOver, o)
		return err
	})
	// Another instance may have taken this one for dead, and counted its attempt.
	excused := !recorded && o.giveBack && r.persist(func(ctx context.Context) error { return r.store.excuse(ctx, t.HandOver) })
	// A commit whose reply was lost may have ended the turn as well.
	r.resumer.free(t.aggregate)
	switch {
	case !recorded:
		r.logger.Info("Dropped the outcome of a hand-over that is over", t.fields().Add(watermill.LogFields{"attempt_returned": excused}))
	case kept:
		r.reportKept(t, o.cause)
	case o.conflict, errors.Is(o.cause, errNoHandler):
		r.place(t.topic).Retried(r.ctx)
		r.logger.Debug("Command will be handed over again", t.fields().Add(watermill.LogFields{"reason": o.cause}))
	case o.cause != nil:
		r.place(t.topic).Retried(r.ctx)
		r.logger.Error("Command failed and will be retried", o.cause, t.fields())
	}
}

func (r *Runner) reportKept(t ticket, cause error) {
	r.place(t.topic).SetAside(r.ctx, telemetry.Kept, 1)
	r.logger.Error("Intent is kept for an operator", cause, t.fields())
}

func (t ticket) fields() watermill.LogFields {
	return watermill.LogFields{"message_uuid": t.ID, "topic": t.topic}
}
