package pgmqpubsub

import (
	"context"
	"errors"
	"fmt"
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

// send chooses a call's queues and writes it, and starts over if they have changed.
func (p *Publisher) send(ctx context.Context, tx *txctx.Tx, c *call, size int) (err error) {
	for dropped, stale := false, false; ; {
		if p.config.Topics {
			err = p.chooseQueues(ctx, tx, c)
		} else {
			err = p.ensureQueues(ctx, c)
		}
		if err == nil && tx != nil {
			err = p.sendIn(ctx, tx, c)
		} else if err == nil {
			err = p.calls.Do(ctx, c, size)
		}
		switch {
		case errors.Is(err, errStale):
			p.forget(c.view)
			if stale && tx == nil {
				// The bindings keep changing, which cannot hold up a transaction: see ask.
				return txctx.Run(ctx, p.pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(ctx context.Context, _ pgx.Tx) error {
					return p.send(ctx, txctx.From(ctx), c, size)
				})
			}
			stale = true
		case pgerr.Code(err) == pgerrcode.UndefinedTable:
			// A queue was dropped since it was last used.
			p.forget(c.view)
			for _, part := range c.parts {
				part.target.exists.Store(false)
			}
			if tx != nil || dropped {
				return fmt.Errorf("%w: %w", ErrQueueMissing, err)
			}
			dropped = true
		default:
			return err
		}
	}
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
