package intentstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/handlertx"
	"github.com/pgmill/pgmill/internal/intents"
	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/wire"
)

// A take-over commits before the handler starts, so that a command which kills
// its process still uses up attempts. It need not wait for the disk: a crash of
// the database that undoes it ends the handler's transaction too.
const beginAttemptSQL = takeOverSQL + ` where set_config('synchronous_commit', 'off', true) is not null`

// completeAttemptSQL goes with the COMMIT, and so can have no parameters.
const completeAttemptSQL = `select {{schema}}.complete_intent(convert_from(decode('%x', 'hex'), 'UTF8'), '%s', decode('%x', 'hex'))`

// staleCode is the SQLSTATE with which complete_intent refuses.
const staleCode = "PMI01"

var errOvertaken = errors.New("the intent was claimed again before its handler had finished")

// progress is an intent's bookkeeping as a take-over finds it.
type progress struct {
	Attempts, Conflicts int
	Waited              float64 // Seconds since it was recorded.
}

// An attempt is one run of a handler for a job.
type attempt struct {
	*job
	runner  *Runner
	handler *handler
	policy  Policy
	tx      *handlertx.Tx
	// delivered is the message as it arrived. The handler gets a copy.
	delivered *message.Message
}

// attempt runs a hand-over and records its outcome. It returns an error only if
// the hand-over was left untouched.
func (r *Runner) attempt(j *job, h *handler, delivered *message.Message) (err error) {
	a := attempt{job: j, runner: r, handler: h, policy: r.policy(j.topic), delivered: delivered}
	ctx, cancel := a.context()
	defer cancel()
	if a.tx, err = a.acquire(ctx, cancel); err != nil {
		return err
	}
	defer r.setRunning(j)()
	if o := a.run(ctx); o != nil {
		j.vacate()
		r.settle(j.ticket, *o)
	}
	return nil
}

// context returns the handler's context. A router that closes cancels its messages'
// at once, so this one follows only after the CloseTimeout. A deadline holds.
func (a *attempt) context() (context.Context, context.CancelFunc) {
	delivered := a.delivered.Context()
	ctx, cancel := context.WithCancelCause(context.WithoutCancel(delivered))
	stopJob := context.AfterFunc(a.ctx, func() { cancel(context.Cause(a.ctx)) })
	stopDelivery := context.AfterFunc(delivered, func() {
		if retry.Sleep(ctx, a.runner.config.CloseTimeout) {
			cancel(failure.ErrClosed)
		}
	})
	bounded, stopDeadline := ctx, func() {}
	if deadline, set := delivered.Deadline(); set {
		bounded, stopDeadline = context.WithDeadline(ctx, deadline)
	}
	return bounded, func() {
		stopJob()
		stopDelivery()
		stopDeadline()
		cancel(nil)
	}
}

// acquire waits for a connection, unless a shutdown begins first.
func (a *attempt) acquire(ctx context.Context, cancel func()) (*handlertx.Tx, error) {
	delivered, closing := a.delivered.Context(), a.runner.ctx
	if err := cmp.Or(delivered.Err(), closing.Err(), a.ctx.Err()); err != nil {
		return nil, err
	}
	defer context.AfterFunc(delivered, cancel)()
	defer context.AfterFunc(closing, cancel)()
	return a.runner.laneOf(a.ticket).db.Acquire(ctx)
}

// run takes the hand-over over, runs the handler, and gives up the connection. It
// returns nil if the command completed or the hand-over was dropped.
func (a *attempt) run(ctx context.Context) *outcome {
	r, place, began := a.runner, a.runner.place(a.topic), time.Now()
	release := sync.OnceFunc(func() { a.tx.Close(ctx) })
	defer release()
	taker := rand.Int64()
	found, err := a.begin(ctx, taker)
	if err != nil {
		// The take-over may have committed, or another worker's may have.
		return &outcome{cause: fmt.Errorf("begin the attempt: %w", err), giveBack: true, delay: r.config.RetryDelay, taker: &taker}
	}
	if found == nil {
		place.Duplicate(ctx)
		return nil
	}
	place.Lag(ctx, seconds(found.Waited))

	current, run := &handling{id: a.ID, tx: a.tx.Shared()}, &intents.Run{ID: a.ID}
	ctx = intents.With(context.WithValue(ctx, offerKey{r}, current), run)
	msg := newMessage(ctx, a.ID, a.delivered.Payload, a.delivered.Metadata)
	if at := msg.Metadata[occurrenceHeader]; at != "" {
		run.Occurrence, _ = time.Parse(time.RFC3339, at)
		delete(msg.Metadata, occurrenceHeader)
	}
	delete(msg.Metadata, intents.ServiceHeader)
	ctx, op := place.Process(delivery.Ensure(msg), msg)
	if err = a.handle(ctx, msg, current); err == nil {
		err = a.commit(ctx, run.Result)
	}
	err = a.tx.Judge(ctx, err)
	op.End(ctx, err)
	if err != nil {
		release()
		return new(a.judge(ctx, err, *found, began))
	}
	r.resumer.free(a.aggregate)
	return nil
}

// begin takes the hand-over over and begins the handler's transaction, in one
// round trip. found is nil if the hand-over is late, a repeat or paused.
func (a *attempt) begin(ctx context.Context, taker int64) (found *progress, err error) {
	r := a.runner
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), sidepool.Timeout)
	defer cancel()
	stamp := timestamp(a.Stamp)
	if stamp == nil {
		return nil, nil
	}
	var rows []progress
	takeOver := &pgx.QueuedQuery{SQL: r.store.sql(beginAttemptSQL), Arguments: []any{a.ID, stamp, taker}}
	takeOver.Query(collect(&rows, scanProgress))
	asked := time.Now()
	err = a.tx.Begin(ctx, handlertx.Options{Isolation: r.config.IsolationLevel, Lease: r.config.Grace, Before: []*pgx.QueuedQuery{takeOver}})
	if err != nil || len(rows) == 0 {
		return nil, err
	}
	r.leases.Add(a.job, asked)
	return &rows[0], nil
}

func scanProgress(row pgx.CollectableRow) (p progress, err error) {
	err = row.Scan(&p.Attempts, &p.Conflicts, &p.Waited)
	return p, err
}

// handle runs the handler, and returns nil only on a sign that the command is done.
func (a *attempt) handle(ctx context.Context, msg *message.Message, current *handling) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if a.policy.Timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, a.policy.Timeout)
		defer cancel()
	}
	if a.policy.Rate > 0 {
		defer a.runner.resumer.starting(a.HandOver, a.policy.period())()
	}
	err := failure.Safe(a.handler.inTx.Run(ctx, a.tx, msg, a.runner.config.Outbox))
	accepted := current.accepted.Load()
	if accepted || err == nil {
		a.handler.learn(a.delivered, accepted)
	}
	if !accepted && err == nil {
		return errNoHandler
	}
	return err
}

// commit completes the intent. Work that is done commits even during a shutdown.
func (a *attempt) commit(ctx context.Context, result []byte) error {
	c := &a.runner.config
	if len(result) > c.MaxMessageBytes {
		return failure.Permanent(fmt.Errorf("%w: the result has %d bytes, and the limit is %d", wire.ErrTooLarge, len(result), c.MaxMessageBytes))
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), max(c.Grace, sidepool.Timeout))
	defer cancel()
	err := a.tx.Commit(ctx, fmt.Sprintf(a.runner.store.sql(completeAttemptSQL), a.ID, *timestamp(a.Stamp), result))
	if pgerr.Code(err) == staleCode {
		return errOvertaken
	}
	return err
}
