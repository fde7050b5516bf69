package intentstore

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/txctx"
)

// A take-over commits before the handler starts, so that a command which kills
// its process still uses up attempts. It need not wait for the disk: a crash of
// the database that undoes it ends the handler's transaction too.
const beginAttemptSQL = takeOverSQL + ` where set_config('synchronous_commit', 'off', true) is not null`

// commitAttemptSQL stands in for COMMIT, and so can have no parameters.
const commitAttemptSQL = `select {{schema}}.complete_intent(convert_from(decode('%x', 'hex'), 'UTF8'), '%s'); commit`

// staleCode is the SQLSTATE with which complete_intent refuses.
const staleCode = "PMI01"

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
	defer conn.Release()
	place := r.place(j.topic)
	tx, found, err := r.begin(conn, j)
	if tx != nil {
		defer rollBack(tx)
	}
	if err != nil {
		// The take-over may have committed.
		return &outcome{cause: fmt.Errorf("begin the attempt: %w", err), giveBack: true, delay: r.config.RetryDelay}
	}
	if found == nil {
		place.Duplicate(ctx)
		return nil
	}
	place.Lag(ctx, seconds(found.Waited))

	ctx, op := place.Process(delivery.Ensure(msg), msg)
	shared := &txctx.Tx{Pgx: tx, Pool: r.store.pool, Owned: true}
	if err = r.handle(txctx.With(ctx, shared), h, msg); err == nil {
		err = r.commit(ctx, tx)
	}
	op.End(ctx, err)
	if err != nil {
		return new(r.judge(ctx, err, *found, conn.Conn().IsClosed()))
	}
	shared.Committed(ctx, txctx.ExecOn(conn))
	r.resumer.free(j.aggregate)
	return nil
}

// begin takes the hand-over over and begins the handler's transaction, in one
// round trip. found is nil if the hand-over is late or a repeat.
func (r *Runner) begin(conn *pgxpool.Conn, j *job) (tx pgx.Tx, found *progress, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), sidepool.Timeout)
	defer cancel()
	stamp := timestamp(j.Stamp)
	if stamp == nil {
		return nil, nil, nil
	}
	var rows []progress
	b := &pgx.Batch{}
	b.BeginTx(pgx.TxOptions{IsoLevel: pgx.ReadCommitted, CommitQuery: fmt.Sprintf(r.store.schema.SQL(commitAttemptSQL), j.ID, *stamp)})
	b.Queue(r.store.schema.SQL(beginAttemptSQL), j.ID, stamp).Query(collect(&rows, scanProgress))
	b.Queue(`commit`)
	if r.config.IsolationLevel == "" {
		b.Queue(`begin`)
	} else {
		b.Queue(`begin isolation level ` + string(r.config.IsolationLevel))
	}
	asked := time.Now()
	results := conn.Conn().SendBatch(ctx, b)
	if err := results.Close(); err != nil || len(rows) == 0 {
		return results.Tx(), nil, err
	}
	r.leases.Add(j, asked)
	return results.Tx(), &rows[0], nil
}

func scanProgress(row pgx.CollectableRow) (p progress, err error) {
	err = row.Scan(&p.Attempts, &p.Conflicts, &p.Waited)
	return p, err
}

// handle runs the handler, and writes the messages that it returns.
func (r *Runner) handle(ctx context.Context, h *handler, msg *message.Message) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	produced, err := h.call(ctx, msg)
	if err != nil || len(produced) == 0 {
		return err
	}
	topic := message.PublishTopicFromCtx(ctx)
	if r.config.Outbox == nil || topic == "" {
		return failure.Permanent(failure.Config("Outbox", "a handler that returns messages needs it, and a topic to publish to"))
	}
	for _, out := range produced {
		out.SetContext(ctx)
	}
	return r.config.Outbox.Publish(topic, produced...)
}

// commit completes the intent. Work that is done commits even during a shutdown.
func (r *Runner) commit(ctx context.Context, tx pgx.Tx) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), max(r.config.Grace, sidepool.Timeout))
	defer cancel()
	err := tx.Commit(ctx)
	switch {
	case failure.Code(err) == staleCode:
		return ErrStale
	case errors.Is(err, context.DeadlineExceeded):
		return failure.Outage(err)
	}
	return err
}

func rollBack(tx pgx.Tx) {
	ctx, cancel := context.WithTimeout(context.Background(), sidepool.Timeout)
	defer cancel()
	// After a commit this does nothing, and if it fails pgx closes the connection.
	_ = tx.Rollback(ctx)
}
