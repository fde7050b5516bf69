package intentstore

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/jackc/pgerrcode"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/handlertx"
	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/telemetry"
)

// A conflict is usually over by the time it is noticed, so it is retried soon.
const (
	conflictDelay    = 10 * time.Millisecond
	maxConflictDelay = time.Second
)

// mistakes are faults in how a handler is written or set up. Another attempt
// would only repeat whatever has escaped the transaction.
var mistakes = []error{handlertx.ErrEnded, handlertx.ErrNoTopic, ErrMiddlewareOrder, ErrNoOutbox}

// judge decides what the error of an attempt costs. ctx is the handler's.
func (a *attempt) judge(ctx context.Context, err error, p progress, began time.Time) outcome {
	r, policy, code := a.runner, a.policy.retry(a.runner.config), pgerr.Code(err)
	closing := r.ctx.Err() != nil || errors.Is(a.delivered.Context().Err(), context.Canceled)
	switch {
	case errors.Is(err, errNoHandler):
		return outcome{cause: errNoHandler, giveBack: true, pass: true}
	case errors.Is(err, errOvertaken), errors.Is(ctx.Err(), context.Canceled), closing && errors.Is(err, failure.ErrClosed):
		return outcome{giveBack: true, pass: true}
	case failure.IsPermanent(err), slices.ContainsFunc(mistakes, func(mistake error) bool { return errors.Is(err, mistake) }):
		return outcome{cause: err, keep: true}
	case errors.Is(err, ErrConflict), code == pgerrcode.SerializationFailure, code == pgerrcode.DeadlockDetected:
		conflicts := retry.Policy{Attempts: r.config.MaxConflicts, Delay: conflictDelay, MaxDelay: min(maxConflictDelay, policy.MaxDelay)}
		v := conflicts.Decide(err, p.Conflicts, false)
		return outcome{cause: err, giveBack: true, conflict: true, keep: v.GiveUp, delay: v.Wait}
	}
	return failed(policy, err, p.Attempts, r.store.side.Trouble(ctx, began) != nil)
}

// failed is the outcome of an error in an intent's nth attempt.
func failed(policy retry.Policy, err error, n int, outage bool) outcome {
	v := policy.Decide(err, n-1, outage)
	if v.Attempts < n {
		return outcome{cause: err, giveBack: true, delay: v.Wait}
	}
	// The store compares the bound, since an attempt may have been given back meanwhile.
	return outcome{cause: err, keep: failure.IsPermanent(err), bound: policy.Attempts, delay: v.Wait}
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
