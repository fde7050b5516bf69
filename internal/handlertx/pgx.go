package handlertx

import (
	"context"
	"fmt"
	"regexp"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/txctx"
)

// The ways in which a handler can leave its transaction unusable.
var (
	ErrAborted = fmt.Errorf("%w: a statement failed and its error was not returned; to carry on after one, run it in pgmill.InTx", ErrUnusable)
	ErrEnded   = fmt.Errorf("%w: only pgmill may begin it, commit it or roll it back", ErrUnusable)
	ErrClosed  = fmt.Errorf("%w: its connection is closed", ErrUnusable)
	errBusy    = fmt.Errorf("%w: rows or batch results were not closed", ErrUnusable)
)

// RollbackTimeout bounds the cleaning up after a handler.
const RollbackTimeout = 5 * time.Second

// Postgres's transaction statuses.
const (
	idle    = 'I'
	aborted = 'E'
)

// Pgx is a [Tx] on a pooled connection, which it holds until Close.
type Pgx struct {
	Conn      *pgxpool.Conn
	guard     guard
	inContext txctx.Tx
}

// Begin sends b, which starts with BeginTx. The connection is on pool's database.
func (t *Pgx) Begin(ctx context.Context, pool *pgxpool.Pool, b *pgx.Batch) pgx.BatchResults {
	results := t.Conn.SendBatch(ctx, b)
	t.guard.Tx, t.guard.conn = results.Tx(), t.Conn.Conn().PgConn()
	t.inContext = txctx.Tx{Pgx: &t.guard, Pool: pool, Owned: true}
	return results
}

// Shared implements [Tx].
func (t *Pgx) Shared() *txctx.Tx { return &t.inContext }

// Usable implements [Tx].
func (t *Pgx) Usable() error {
	switch conn := t.guard.conn; {
	case conn.IsClosed():
		return ErrClosed
	case conn.IsBusy():
		return errBusy
	case t.Ended():
		return ErrEnded
	case conn.TxStatus() == aborted:
		return ErrAborted
	}
	return nil
}

// Ended reports, before Commit, whether the handler ended the transaction or tried to.
func (t *Pgx) Ended() bool { return t.guard.misused.Load() || t.guard.conn.TxStatus() == idle }

// Lost reports whether the connection has died.
func (t *Pgx) Lost(context.Context) bool { return t.Conn.Conn().IsClosed() }

// Commit commits and runs the after-commit hooks.
func (t *Pgx) Commit(ctx context.Context) error {
	if err := t.guard.Tx.Commit(ctx); err != nil {
		return err
	}
	t.inContext.Committed(ctx, txctx.ExecOn(t.Conn))
	return nil
}

// Close rolls back unless it has committed, and gives up the connection.
func (t *Pgx) Close(ctx context.Context) {
	defer t.Conn.Release()
	if t.guard.Tx == nil || t.guard.conn.TxStatus() == idle {
		return
	}
	// The connection is worth keeping even if the message's context has ended.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), RollbackTimeout)
	defer cancel()
	_ = t.guard.Tx.Rollback(ctx)
}

// guard is the pgx.Tx that handlers get. One that could commit it could make the
// writes of a failure last.
type guard struct {
	pgx.Tx
	conn    *pgconn.PgConn
	misused atomic.Bool
}

func (g *guard) Commit(ctx context.Context) error { return g.Rollback(ctx) }

func (g *guard) Rollback(context.Context) error {
	g.misused.Store(true)
	return ErrEnded
}

// live closes a transaction that was ended in SQL. pgx would carry on, and each
// later statement would commit by itself.
func (g *guard) live(ctx context.Context) pgx.Tx {
	if g.conn.TxStatus() == idle {
		_ = g.Tx.Rollback(ctx)
	}
	return g.Tx
}

// commits matches a COMMIT, and a script that has a transaction of its own.
var commits = regexp.MustCompile(`(?i)^\s*(begin|start|commit|end)(\s|;|$)`)

func (g *guard) Exec(ctx context.Context, sql string, args ...any) (pgconn.CommandTag, error) {
	if len(args) == 0 && commits.MatchString(sql) {
		return pgconn.CommandTag{}, g.Commit(ctx)
	}
	return g.live(ctx).Exec(ctx, sql, args...)
}

func (g *guard) Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error) {
	return g.live(ctx).Query(ctx, sql, args...)
}

func (g *guard) QueryRow(ctx context.Context, sql string, args ...any) pgx.Row {
	return g.live(ctx).QueryRow(ctx, sql, args...)
}

func (g *guard) SendBatch(ctx context.Context, b *pgx.Batch) pgx.BatchResults {
	return g.live(ctx).SendBatch(ctx, b)
}

func (g *guard) CopyFrom(ctx context.Context, table pgx.Identifier, columns []string, rows pgx.CopyFromSource) (int64, error) {
	return g.live(ctx).CopyFrom(ctx, table, columns, rows)
}
