package handlertx

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/txctx"
)

// Pgx is a transaction that its caller begins. New code uses [DB.Acquire].
type Pgx struct {
	Conn  *pgxpool.Conn
	tx    Tx
	plain pgx.Tx
}

type runnable interface{ self() *Tx }

func (t *Tx) self() *Tx  { return t }
func (t *Pgx) self() *Tx { return &t.tx }

// Begin sends b, which starts with BeginTx.
func (t *Pgx) Begin(ctx context.Context, pool *pgxpool.Pool, b *pgx.Batch) pgx.BatchResults {
	results := t.Conn.SendBatch(ctx, b)
	t.plain, t.tx.conn = results.Tx(), t.Conn.Conn()
	t.tx.shared = txctx.Lend(ctx, t.plain, pool, &txctx.Loan{Refusal: ErrEnded, Proof: `select`, Direct: true})
	return results
}

// Ended reports whether the handler ended the transaction or tried to.
func (t *Pgx) Ended() bool { return errors.Is(t.tx.usable(), ErrEnded) }

// Lost reports whether the connection has died.
func (t *Pgx) Lost(context.Context) bool { return t.Conn.Conn().IsClosed() }

// Commit commits and runs the after-commit hooks.
func (t *Pgx) Commit(ctx context.Context) error {
	if err := t.plain.Commit(ctx); err != nil {
		return err
	}
	t.tx.shared.Committed(ctx, txctx.ExecOn(t.Conn))
	return nil
}

// Close rolls back unless it has committed, and gives up the connection.
func (t *Pgx) Close(ctx context.Context) {
	t.tx.conn, t.tx.pooled = t.Conn.Conn(), t.Conn
	t.tx.Close(ctx)
}
