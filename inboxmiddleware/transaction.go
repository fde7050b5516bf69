package inboxmiddleware

import (
	"cmp"
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/txctx"
)

// workspace is a transaction as far as running one handler goes.
type workspace interface {
	// shared is what the handler finds in its context.
	shared() *txctx.Tx
	// usable returns an error if the handler has left it unable to commit.
	usable() error
	// lost reports, after a failure, whether the connection has died.
	lost(ctx context.Context) bool
}

// transaction holds a connection and the marks of one or more messages.
type transaction interface {
	workspace
	// mark begins the transaction, and returns the ids that were marked already.
	mark(ctx context.Context, c *consumer, ids []string) (repeats []string, err error)
	// commit commits and runs the after-commit hooks.
	commit(ctx context.Context) error
	// close rolls back unless it has committed, and gives up the connection.
	close(ctx context.Context)
}

const (
	serializationFailure = "40001"
	deadlockDetected     = "40P01"

	markAttempts    = 10
	rollbackTimeout = 5 * time.Second
)

// begin returns an open transaction that holds the marks of ids, but for repeats.
func (c *consumer) begin(ctx context.Context, ids []string) (tx transaction, repeats []string, err error) {
	for range markAttempts {
		if tx, err = c.connect(ctx); err != nil {
			if ctx.Err() == nil {
				err = failure.Outage(err)
			}
			return nil, nil, fmt.Errorf("inboxmiddleware: get a connection: %w", err)
		}
		if repeats, err = tx.mark(ctx, c, ids); err == nil {
			return tx, repeats, nil
		}
		err = blame(ctx, tx, err)
		tx.close(ctx)
		// Above read committed, this is what waiting for a copy that then commits
		// looks like. A new snapshot sees its mark.
		if failure.Code(err) != serializationFailure {
			break
		}
	}
	return nil, nil, fmt.Errorf("inboxmiddleware: write the mark: %w", err)
}

func (c *consumer) connect(ctx context.Context) (transaction, error) {
	if c.useSQL {
		conn, err := c.db.Conn(ctx)
		return &sqlTransaction{conn: conn}, err
	}
	conn, err := c.inbox.pool.Acquire(ctx)
	return &pgxTransaction{conn: conn}, err
}

type pgxTransaction struct {
	conn      *pgxpool.Conn
	guard     guard
	inContext txctx.Tx
}

// guard is the pgx.Tx that handlers get. One that could commit it could record
// its own failure, or its group's unhandled messages, as applied.
type guard struct {
	pgx.Tx
	misused atomic.Bool
}

func (g *guard) Commit(ctx context.Context) error { return g.Rollback(ctx) }

func (g *guard) Rollback(context.Context) error {
	g.misused.Store(true)
	return errEnded
}

func (t *pgxTransaction) mark(ctx context.Context, c *consumer, ids []string) (repeats []string, err error) {
	b := pgx.Batch{QueuedQueries: make([]*pgx.QueuedQuery, 0, 2)}
	b.BeginTx(pgx.TxOptions{IsoLevel: c.isolation})
	if len(ids) == 1 {
		b.Queue(c.inbox.markOne, c.name, ids[0])
	} else {
		b.Queue(c.inbox.markMany, c.name, ids)
	}
	results := t.conn.SendBatch(ctx, &b)
	t.guard.Tx = results.Tx()
	t.inContext = txctx.Tx{Pgx: &t.guard, Pool: c.inbox.pool, Owned: true}

	// Close returns the first error of the batch.
	_, _ = results.Exec()
	if len(ids) > 1 {
		rows, _ := results.Query()
		repeats, err = pgx.CollectRows(rows, pgx.RowTo[string])
	} else if tag, _ := results.Exec(); tag.RowsAffected() == 0 {
		repeats = ids
	}
	return repeats, cmp.Or(results.Close(), err)
}

func (t *pgxTransaction) shared() *txctx.Tx { return &t.inContext }

func (t *pgxTransaction) usable() error {
	switch conn := t.conn.Conn().PgConn(); {
	case conn.IsClosed():
		return errClosed
	case conn.IsBusy():
		return errBusy
	case t.guard.misused.Load() || conn.TxStatus() == 'I':
		return errEnded
	case conn.TxStatus() == 'E':
		return errAborted
	}
	return nil
}

func (t *pgxTransaction) commit(ctx context.Context) error {
	if err := t.guard.Tx.Commit(ctx); err != nil {
		return err
	}
	t.inContext.Committed(ctx, txctx.ExecOn(t.conn))
	return nil
}

func (t *pgxTransaction) lost(context.Context) bool { return t.conn.Conn().IsClosed() }

func (t *pgxTransaction) close(ctx context.Context) {
	defer t.conn.Release()
	if t.conn.Conn().PgConn().TxStatus() == 'I' {
		return
	}
	// The connection is worth keeping even if the message's context has ended.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), rollbackTimeout)
	defer cancel()
	_ = t.guard.Tx.Rollback(ctx)
}
