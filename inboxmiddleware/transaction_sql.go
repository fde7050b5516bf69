package inboxmiddleware

import (
	"cmp"
	"context"
	"database/sql"
	"errors"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/handlertx"
	"github.com/pgmill/pgmill/internal/txctx"
)

// sqlTransaction is a transaction on database/sql. It holds one message's mark.
type sqlTransaction struct {
	conn      *sql.Conn
	inContext txctx.Tx
}

func (t *sqlTransaction) mark(ctx context.Context, c *consumer, ids []string) (repeats []string, err error) {
	tx := &t.inContext
	if tx.SQL, err = t.conn.BeginTx(ctx, &sql.TxOptions{Isolation: sqlIsolation[c.isolation]}); err != nil {
		return nil, err
	}
	if !c.sameDatabase.Load() {
		if err := tx.Require(ctx, c.inbox.pool); err != nil {
			return nil, err
		}
		c.sameDatabase.Store(true)
	}
	tx.Pool, tx.Owned = c.inbox.pool, true
	marked, err := tx.Exec(ctx, c.inbox.markOne, c.name, ids[0])
	if marked == 0 {
		repeats = ids
	}
	return repeats, err
}

func (t *sqlTransaction) Shared() *txctx.Tx { return &t.inContext }

// Usable cannot tell, as database/sql hides the state. Commit finds out.
func (t *sqlTransaction) Usable() error { return nil }

func (t *sqlTransaction) Commit(ctx context.Context) error {
	switch err := t.inContext.SQL.Commit(); {
	case errors.Is(err, pgx.ErrTxCommitRollback):
		return handlertx.ErrAborted
	case errors.Is(err, sql.ErrTxDone):
		return cmp.Or(ctx.Err(), handlertx.ErrEnded)
	case err != nil:
		return err
	}
	t.inContext.Committed(ctx, func(ctx context.Context, query string, args ...any) error {
		_, err := t.conn.ExecContext(ctx, query, args...)
		return err
	})
	return nil
}

// Lost rolls back first, which closes any rows that would make the ping fail.
func (t *sqlTransaction) Lost(ctx context.Context) bool {
	t.rollback()
	// database/sql may then be rolling back on a goroutine of its own, and a ping
	// that failed would give the connection up under it.
	if ctx.Err() != nil {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, handlertx.RollbackTimeout)
	defer cancel()
	return t.conn.PingContext(ctx) != nil
}

func (t *sqlTransaction) Close(context.Context) {
	t.rollback()
	_ = t.conn.Close()
}

func (t *sqlTransaction) rollback() {
	if tx := t.inContext.SQL; tx != nil {
		_ = tx.Rollback()
	}
}
