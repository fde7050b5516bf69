package pgmill

import (
	"context"
	"database/sql"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/txctx"
)

// InTx runs fn in a transaction, which commits if fn returns nil and rolls back
// if it fails or panics. Messages published under the context that fn receives
// commit with it, and their readers are woken right after the commit.
//
// To save round trips, small outbox messages are sent with the next statement or
// with the commit. If Postgres refuses one, InTx returns that error.
//
// If ctx already carries a pgx transaction in the same database, fn runs in a
// savepoint of it, and its work commits with the outer transaction. Any other
// transaction in ctx is an error: use [WithoutTx] to start an independent one.
func InTx(ctx context.Context, pool *pgxpool.Pool, fn func(ctx context.Context, tx pgx.Tx) error) error {
	if outer := txctx.From(ctx); outer != nil {
		return outer.Nest(ctx, pool, fn)
	}
	return txctx.Run(ctx, pool, pgx.TxOptions{}, fn)
}

// WithTx returns a context that makes pgmill's publishers write in tx. The
// caller commits. pgmill cannot see that commit, so readers find the messages
// by polling, within 100 ms.
func WithTx(ctx context.Context, tx pgx.Tx) context.Context {
	if current := txctx.From(ctx); current != nil && current.Pgx == tx {
		return ctx
	}
	return txctx.With(ctx, &txctx.Tx{Pgx: tx})
}

// WithSQLTx is [WithTx] for a database/sql transaction on pgx's stdlib driver.
func WithSQLTx(ctx context.Context, tx *sql.Tx) context.Context {
	if current := txctx.From(ctx); current != nil && current.SQL == tx {
		return ctx
	}
	return txctx.With(ctx, &txctx.Tx{SQL: tx})
}

// WithoutTx returns a context that carries no transaction. What is published
// under it stands whether or not the surrounding transaction commits.
func WithoutTx(ctx context.Context) context.Context {
	return txctx.With(ctx, nil)
}

// Tx returns the pgx transaction in ctx, or nil. Inside an inbox handler it is
// the transaction that holds the inbox mark.
func Tx(ctx context.Context) pgx.Tx {
	if tx := txctx.From(ctx); tx != nil {
		return tx.Pgx
	}
	return nil
}

// SQLTx returns the database/sql transaction in ctx, or nil.
func SQLTx(ctx context.Context) *sql.Tx {
	if tx := txctx.From(ctx); tx != nil {
		return tx.SQL
	}
	return nil
}
