package inboxmiddleware_test

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/internal/txctx"
)

const insertEffect = `insert into effects (what) values ('escaped')`

var endings = []string{
	`commit`, "-- name: X\ncommit", `/* ; */ END work`, `commit and chain`, `select 1; commit`, `begin; select 1; commit`,
	`rollback`, `abort`, `rollback and chain`, `prepare transaction 'x'`,
}

// A sender is one way for a handler to send SQL. It ignores errors, as the worst handler would.
type sender func(ctx context.Context) func(query string)

func onTx(ctx context.Context) func(string) { return func(query string) { _ = inTx(ctx, query) } }

func onConn(ctx context.Context) func(string) {
	conn := pgmill.Tx(ctx).Conn()
	return func(query string) { _, _ = conn.Exec(ctx, query) }
}

func onSavepoint(ctx context.Context) func(string) {
	savepoint, _ := pgmill.Tx(ctx).Begin(ctx)
	return func(query string) { _, _ = savepoint.Exec(ctx, query) }
}

// requireRefused runs a handler that writes before and after it sends ending.
func (f *fixture) requireRefused(mode string, via sender, ending string) {
	f.t.Helper()
	err := f.consume(mode, func(msg *message.Message) error {
		send := via(msg.Context())
		send(insertEffect)
		send(ending)
		send(insertEffect)
		return nil
	})(newMessage("m"))
	require.ErrorIs(f.t, err, inboxmiddleware.ErrTxUnusable, ending)
	require.False(f.t, failure.IsUnhandled(err), ending)
	require.Empty(f.t, f.effects(), ending)
	require.Empty(f.t, f.marked(), ending)
}

// requirePoolWrites checks that no connection was left read-only.
func (f *fixture) requirePoolWrites() {
	for _, conn := range f.pool.AcquireAllIdle(f.t.Context()) {
		_, err := conn.Exec(f.t.Context(), `delete from effects where false`)
		conn.Release()
		assert.NoError(f.t, err)
	}
}

func TestNoSQLOfAHandlerEndsItsTransactionOrEscapesIt(t *testing.T) {
	inEveryMode(t, func(t *testing.T, f *fixture, mode string) {
		senders := []sender{onTx}
		if mode == "pgx" {
			senders = append(senders, onConn, onSavepoint)
		}
		for _, via := range senders {
			for _, ending := range append(endings, `rollback; `+insertEffect, `rollback; begin; `+insertEffect+`; commit`) {
				f.requireRefused(mode, via, ending)
				f.requirePoolWrites()
			}
		}
		require.NoError(t, f.consume(mode, writeID)(newMessage("m")))
		assert.Equal(t, []string{"m"}, f.effects())
		f.requirePoolWrites()
	})
}

func TestAHandlerCannotCallCommitOrRollback(t *testing.T) {
	inEveryMode(t, func(t *testing.T, f *fixture, mode string) {
		ends := []func(context.Context) error{
			func(ctx context.Context) error { return pgmill.Tx(ctx).Commit(ctx) },
			func(ctx context.Context) error { return pgmill.Tx(ctx).Rollback(ctx) },
			func(ctx context.Context) error {
				return errors.Join(inTx(ctx, `rollback and chain`), inTx(ctx, insertEffect), inTx(ctx, `commit`))
			},
		}
		if mode == "sql" {
			ends = []func(context.Context) error{
				func(ctx context.Context) error { return pgmill.SQLTx(ctx).Commit() },
				func(ctx context.Context) error { return pgmill.SQLTx(ctx).Rollback() },
			}
		}
		for _, end := range ends {
			err := f.consume(mode, func(msg *message.Message) error {
				return errors.Join(writeID(msg), end(msg.Context()))
			})(newMessage("m"))
			assert.ErrorIs(t, err, inboxmiddleware.ErrTxUnusable)
			f.requireNothingApplied()
			f.requirePoolWrites()
		}
	})
}

func TestScriptsAndSavepointsThatEndNothingWork(t *testing.T) {
	inEveryMode(t, func(t *testing.T, f *fixture, mode string) {
		require.NoError(t, f.consume(mode, func(msg *message.Message) error {
			ctx := msg.Context()
			return errors.Join(inTx(ctx, `savepoint s; `+insertEffect), inTx(ctx, `rollback to s`),
				inTx(ctx, `set constraints all immediate; insert into effects (what) values ('commit')`))
		})(newMessage("m")))
		assert.Equal(t, []string{"commit"}, f.effects())
	})
}

func TestATransactionKeptPastItsHandlerRefusesUse(t *testing.T) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{})
	var kept, savepoint pgx.Tx
	require.NoError(t, f.consume("pgx", func(msg *message.Message) (err error) {
		kept = pgmill.Tx(msg.Context())
		savepoint, err = kept.Begin(msg.Context())
		return err
	})(newMessage("m")))
	for _, tx := range []pgx.Tx{kept, savepoint} {
		_, err := tx.Exec(t.Context(), insertEffect)
		assert.ErrorIs(t, err, pgx.ErrTxClosed)
	}
}

func TestBehindAPoolerAHandlerCannotCommitAndLeavesNoSetting(t *testing.T) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{})
	bouncer, err := testenv.StartPgBouncer(t.Context(), f.url)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, bouncer.Close()) })
	f.open(bouncer.URL(), inboxmiddleware.Config{}, queryMode(pgx.QueryExecModeExec))
	for _, ending := range endings {
		f.requireRefused("pgx", onTx, ending)
		f.requireRefused("pgx", onSavepoint, ending)
	}
	err = f.consume("sql", func(msg *message.Message) error {
		var readOnly string
		require.NoError(t, txctx.From(msg.Context()).QueryRow(msg.Context(), `show default_transaction_read_only`).Scan(&readOnly))
		assert.Equal(t, "off", readOnly)
		return errors.Join(writeID(msg), inTx(msg.Context(), `commit`))
	})(newMessage("m"))
	assert.ErrorIs(t, err, inboxmiddleware.ErrTxUnusable)
	assert.True(t, pgmill.IsPermanent(err), "nothing there stops its later writes, so it does not run again")
	f.requireNothingApplied()
}

func TestASessionsOwnDefaultOfReadWriteIsKept(t *testing.T) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{})
	f.open(f.url, inboxmiddleware.Config{}, func(c *pgxpool.Config) {
		c.ConnConfig.RuntimeParams["default_transaction_read_only"] = "on"
		c.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error {
			_, err := conn.Exec(ctx, `set default_transaction_read_only = off`)
			return err
		}
	})
	require.NoError(t, f.consume("pgx", writeID)(newMessage("m")))
	f.requirePoolWrites()
}

// tracing wraps pgx's driver, and hides its connection.
type tracing struct{ driver.Connector }

type tracedConn interface {
	driver.Conn
	driver.ConnBeginTx
	driver.ExecerContext
	driver.QueryerContext
	driver.NamedValueChecker
}

func (c tracing) Connect(ctx context.Context) (driver.Conn, error) {
	conn, err := c.Connector.Connect(ctx)
	if err != nil {
		return nil, err
	}
	return struct{ tracedConn }{conn.(tracedConn)}, nil
}

func TestADriverThatWrapsPgxsWorks(t *testing.T) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{})
	db := sql.OpenDB(tracing{stdlib.GetConnector(*f.pool.Config().ConnConfig)})
	defer db.Close()
	require.NoError(t, chain(writeID, f.Middleware("test", inboxmiddleware.WithSQL(db)))(newMessage("m")))
	assert.Equal(t, []string{"m"}, f.effects())
}
