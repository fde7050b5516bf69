// Package txctx carries a pgx or database/sql transaction in a context, and
// gives both the few methods that pgmill's writers need.
package txctx

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/pgerr"
)

// ErrNoTx means that a call which needs a transaction found none.
var ErrNoTx = errors.New("pgmill: no transaction in the context")

// Tx is a transaction. Exactly one of Pgx and SQL is set.
type Tx struct {
	Pgx pgx.Tx
	SQL *sql.Tx
	// Pool is a pool known to be on the transaction's database, or nil.
	Pool *pgxpool.Pool
	// Owned says that pgmill commits the transaction and then calls Committed.
	Owned bool

	mu       sync.Mutex // Guards the fields below.
	hooks    []hook
	database string
}

// Exec runs a statement after the commit, outside any transaction, on the
// connection that committed.
type Exec func(ctx context.Context, sql string, args ...any) error

type hook struct {
	key any
	run func(context.Context, Exec)
}

type key struct{}

// With returns a context that carries tx, or no transaction if tx is nil.
func With(ctx context.Context, tx *Tx) context.Context {
	if tx != nil && tx.Pgx == nil && tx.SQL == nil {
		tx = nil
	}
	return context.WithValue(ctx, key{}, tx)
}

// From returns the transaction in ctx, or nil.
func From(ctx context.Context) *Tx {
	tx, _ := ctx.Value(key{}).(*Tx)
	return tx
}

// Same reports whether a and b, which may be nil, are one transaction.
func Same(a, b *Tx) bool {
	return a == b || a != nil && b != nil && a.Pgx == b.Pgx && a.SQL == b.SQL
}

// Exec runs a statement and returns the number of rows it affected.
func (t *Tx) Exec(ctx context.Context, query string, args ...any) (int64, error) {
	if t.Pgx != nil {
		tag, err := t.Pgx.Exec(ctx, query, args...)
		return tag.RowsAffected(), err
	}
	result, err := t.SQL.ExecContext(ctx, query, args...)
	if err != nil {
		return 0, err
	}
	return result.RowsAffected()
}

// QueryRow runs a query for one row. Scan into scalars only, which both drivers
// support. With either, an empty result matches sql.ErrNoRows.
func (t *Tx) QueryRow(ctx context.Context, query string, args ...any) pgx.Row {
	if t.Pgx != nil {
		return t.Pgx.QueryRow(ctx, query, args...)
	}
	return t.SQL.QueryRowContext(ctx, query, args...)
}

// AfterCommit arranges for run to be called after the commit, once for each
// non-nil key. It reports false if pgmill will not see the commit. A hook is a
// hint: it is lost in a crash, and it runs even if the savepoint in which it
// was added rolled back. It holds a connection, so it must not wait for one.
func (t *Tx) AfterCommit(key any, run func(context.Context, Exec)) bool {
	if !t.Owned {
		return false
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if key == nil || !slices.ContainsFunc(t.hooks, func(h hook) bool { return h.key == key }) {
		t.hooks = append(t.hooks, hook{key, run})
	}
	return true
}

// Committed runs the hooks.
func (t *Tx) Committed(ctx context.Context, exec Exec) {
	t.mu.Lock()
	hooks := t.hooks
	t.hooks = nil
	t.mu.Unlock()
	for _, h := range hooks {
		h.run(ctx, exec)
	}
}

// ExecOn returns the Exec of a connection or a pool.
func ExecOn(conn interface {
	Exec(context.Context, string, ...any) (pgconn.CommandTag, error)
}) Exec {
	return func(ctx context.Context, query string, args ...any) error {
		_, err := conn.Exec(ctx, query, args...)
		return err
	}
}

// Run runs fn in a new transaction of pool, which is also in fn's context.
func Run(ctx context.Context, pool *pgxpool.Pool, opts pgx.TxOptions, fn func(context.Context, pgx.Tx) error) error {
	tx := &pipelined{ctx: ctx, pool: pool, options: opts, Tx: closed}
	err := tx.acquire()
	if err != nil {
		return err
	}
	defer func() { tx.pooled.Release() }()
	defer tx.Rollback(ctx) //nolint:errcheck // It follows a commit, an error or a panic.
	t := &Tx{Pgx: tx, Pool: pool, Owned: true}
	if err = fn(With(ctx, t), tx); err == nil {
		err = tx.Commit(ctx)
	}
	if err == nil {
		t.Committed(ctx, ExecOn(tx.pooled))
	}
	err = tx.explain(err)
	// A session stays read-only after the database has stopped being so.
	if pgerr.Code(failure.Safe(err)) == pgerrcode.ReadOnlySQLTransaction {
		_ = tx.conn.Close(ctx)
	}
	return err
}

// Nest runs fn in a savepoint of t, which must be on pool's database.
func (t *Tx) Nest(ctx context.Context, pool *pgxpool.Pool, fn func(context.Context, pgx.Tx) error) error {
	if t.Pgx == nil {
		return fmt.Errorf("%w: it carries a database/sql transaction, in which a pgx one cannot nest; use pgmill.SQLTx, or pgmill.WithoutTx for an independent transaction", ErrNoTx)
	}
	if err := t.Require(ctx, pool); err != nil {
		return err
	}
	return pgx.BeginFunc(ctx, t.Pgx, func(savepoint pgx.Tx) error { return fn(ctx, savepoint) })
}
