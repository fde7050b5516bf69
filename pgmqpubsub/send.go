package pgmqpubsub

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/pgmq"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/txctx"
)

// sendTimeout bounds a send outside a transaction, the wait for a connection included.
const sendTimeout = 30 * time.Second

// plan is the statements for some calls, merged by queue.
type plan struct {
	guards  []pgmq.Statement
	inserts []pgmq.Statement
	parts   []part
}

func newPlan(calls ...*call) (pl plan) {
	for _, c := range calls {
		for _, part := range c.parts {
			pl.parts = addRows(pl.parts, part.target, part.rows...)
		}
		if c.guard != nil && !slices.ContainsFunc(pl.guards, c.guard.Assert.Equal) {
			pl.guards = append(pl.guards, c.guard.Assert)
		}
	}
	for _, part := range pl.parts {
		pl.inserts = part.target.sender.Append(pl.inserts, part.rows)
	}
	return pl
}

// sendIn writes a call in the caller's transaction, in which its guard has been asked.
func (p *Publisher) sendIn(ctx context.Context, tx *txctx.Tx, c *call) error {
	pl := newPlan(c)
	for _, s := range pl.inserts {
		if _, err := tx.Exec(ctx, s.SQL, s.Args...); err != nil {
			return err
		}
	}
	for _, part := range pl.parts {
		part.target.hinter.AfterCommit(tx)
	}
	return nil
}

// flush sends gathered calls in one transaction.
func (p *Publisher) flush(ctx context.Context, calls []*call) error {
	pl := newPlan(calls...)
	bounded, cancel := context.WithTimeout(ctx, sendTimeout)
	defer cancel()
	conn, err := p.pool.Acquire(bounded)
	if err == nil {
		defer conn.Release()
		if err = pl.run(bounded, conn); err == nil {
			for _, part := range pl.parts {
				part.target.hinter.Committed(ctx, txctx.ExecOn(conn))
			}
			return nil
		}
	}
	if ctx.Err() == nil && (conn == nil || conn.Conn().IsClosed()) {
		return failure.Outage(err)
	}
	return sidepool.Heal(p.pool, err)
}

// run relies on a batch being one implicit transaction, and one round trip.
func (pl plan) run(ctx context.Context, conn *pgxpool.Conn) error {
	if len(pl.guards) == 0 && len(pl.inserts) == 1 {
		_, err := conn.Exec(ctx, pl.inserts[0].SQL, pl.inserts[0].Args...)
		return err
	}
	b := &pgx.Batch{}
	for _, s := range slices.Concat(pl.guards, pl.inserts) {
		b.Queue(s.SQL, s.Args...)
	}
	results := conn.SendBatch(ctx, b)
	for range pl.guards {
		if _, err := results.Exec(); pgerr.Code(err) == pgerrcode.InvalidTextRepresentation {
			_ = results.Close() // It returns the same error.
			return errStale
		}
	}
	return results.Close()
}
