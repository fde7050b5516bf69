package intentstore

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/handlertx"
	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/sidepool"
)

// A take-over commits before the handler starts, so that a command which kills
// its process still uses up attempts. It need not wait for the disk: a crash of
// the database that undoes it ends the handler's transaction too.
const beginAttemptSQL = takeOverSQL + ` where set_config('synchronous_commit', 'off', true) is not null`

// commitAttemptSQL stands in for COMMIT, and so can have no parameters.
const commitAttemptSQL = `select {{schema}}.complete_intent(convert_from(decode('%x', 'hex'), 'UTF8'), '%s'); commit`

// staleCode is the SQLSTATE with which complete_intent refuses.
const staleCode = "PMI01"

var errOvertaken = errors.New("the intent was claimed again before its handler had finished")

// handling takes the place of an offer in a handler's context, so that a second
// layer of the middleware lets the command through. It is the intent's id.
type handling string

// progress is an intent's bookkeeping as a take-over finds it.
type progress struct {
	Attempts, Conflicts int
	Waited              float64 // Seconds since it was recorded.
}

// attempt runs a hand-over and records its outcome. It returns an error only if
// the hand-over was left untouched.
func (r *Runner) attempt(j *job, h *handler, original *message.Message) error {
	ctx, cancel := context.WithCancelCause(context.WithValue(original.Context(), offerKey{r}, handling(j.ID)))
	defer cancel(nil)
	defer context.AfterFunc(j.ctx, func() { cancel(context.Cause(j.ctx)) })()
	if err := j.ctx.Err(); err != nil {
		return err
	}
	conn, err := r.laneOf(j.ticket).pool.Acquire(ctx)
	if err != nil {
		return err
	}
	defer r.setRunning(j)()
	if o := r.run(ctx, conn, j, h, newMessage(ctx, original.UUID, original.Payload, original.Metadata)); o != nil {
		r.settle(j.ticket, *o)
	}
	return nil
}

// run takes a hand-over over and runs its handler on conn, which it releases. It
// returns nil if the command completed or the hand-over was dropped.
func (r *Runner) run(ctx context.Context, conn *pgxpool.Conn, j *job, h *handler, msg *message.Message) *outcome {
	tx := &handlertx.Pgx{Conn: conn}
	defer tx.Close(ctx)
	place := r.place(j.topic)
	taker := rand.Int64()
	found, err := r.begin(tx, j, taker)
	if err != nil {
		// The take-over may have committed, or another worker's may have.
		return &outcome{cause: fmt.Errorf("begin the attempt: %w", err), giveBack: true, delay: r.config.RetryDelay, taker: &taker}
	}
	if found == nil {
		place.Duplicate(ctx)
		return nil
	}
	place.Lag(ctx, seconds(found.Waited))

	ctx, op := place.Process(delivery.Ensure(msg), msg)
	if err = r.handle(ctx, tx, h, msg); err == nil {
		err = r.commit(ctx, tx)
	}
	op.End(ctx, err)
	if err != nil {
		return new(r.judge(ctx, err, *found, tx.Lost(ctx)))
	}
	r.resumer.free(j.aggregate)
	return nil
}

// begin takes the hand-over over and begins the handler's transaction, in one
// round trip. found is nil if the hand-over is late or a repeat.
func (r *Runner) begin(tx *handlertx.Pgx, j *job, taker int64) (found *progress, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), sidepool.Timeout)
	defer cancel()
	stamp := timestamp(j.Stamp)
	if stamp == nil {
		return nil, nil
	}
	var rows []progress
	b := &pgx.Batch{}
	b.BeginTx(pgx.TxOptions{IsoLevel: pgx.ReadCommitted, CommitQuery: fmt.Sprintf(r.store.sql(commitAttemptSQL), j.ID, *stamp)})
	b.Queue(r.store.sql(beginAttemptSQL), j.ID, stamp, taker).Query(collect(&rows, scanProgress))
	b.Queue(`commit`)
	if r.config.IsolationLevel == "" {
		b.Queue(`begin`)
	} else {
		b.Queue(`begin isolation level ` + string(r.config.IsolationLevel))
	}
	asked := time.Now()
	if err := tx.Begin(ctx, r.store.pool, b).Close(); err != nil || len(rows) == 0 {
		return nil, err
	}
	r.leases.Add(j, asked)
	return &rows[0], nil
}

func scanProgress(row pgx.CollectableRow) (p progress, err error) {
	err = row.Scan(&p.Attempts, &p.Conflicts, &p.Waited)
	return p, err
}

// handle runs the handler. A mistake in how it is written or set up is permanent:
// another attempt would only repeat whatever has escaped the transaction.
func (r *Runner) handle(ctx context.Context, tx *handlertx.Pgx, h *handler, msg *message.Message) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	err := h.inTx.Run(ctx, tx, msg, r.config.Outbox)
	if err != nil && (tx.Ended() || errors.Is(err, ErrMiddlewareOrder) || errors.Is(err, ErrNoOutbox) || errors.Is(err, handlertx.ErrNoTopic)) {
		return failure.Permanent(err)
	}
	return err
}

// commit completes the intent. Work that is done commits even during a shutdown.
func (r *Runner) commit(ctx context.Context, tx *handlertx.Pgx) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), max(r.config.Grace, sidepool.Timeout))
	defer cancel()
	err := tx.Commit(ctx)
	switch {
	case pgerr.Code(err) == staleCode:
		return errOvertaken
	case errors.Is(err, context.DeadlineExceeded):
		return failure.Outage(err)
	}
	return err
}
