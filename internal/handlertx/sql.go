package handlertx

import (
	"context"
	"database/sql"
	"errors"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/txctx"
)

var sqlIsolation = map[pgx.TxIsoLevel]sql.IsolationLevel{
	pgx.ReadCommitted:  sql.LevelReadCommitted,
	pgx.RepeatableRead: sql.LevelRepeatableRead,
	pgx.Serializable:   sql.LevelSerializable,
}

// acquireSQL also finds the pgx connection underneath, on which pgmill sends its
// own statements just as it does for a pgx handler.
func (t *Tx) acquireSQL(ctx context.Context) (err error) {
	db := t.db
	if t.sqlConn, err = db.sql.Conn(ctx); err != nil {
		return err
	}
	if !db.ownConnections.Load() && db.pool.Stat().AcquiredConns() == 0 {
		db.ownConnections.Store(true)
	}
	_ = t.sqlConn.Raw(func(driverConn any) error {
		if c, ok := driverConn.(interface{ Conn() *pgx.Conn }); ok {
			t.conn = c.Conn()
		}
		return nil
	})
	if t.conn != nil {
		return nil
	}
	if _, err = t.sqlConn.ExecContext(ctx, `select`, connFinder{&t.conn}); t.conn == nil {
		return errors.Join(failure.Config("*sql.DB", "it must use pgx's stdlib driver"), err)
	}
	return err
}

// connFinder gets past a driver that wraps pgx's, as one for tracing does.
type connFinder struct{ found **pgx.Conn }

func (f connFinder) RewriteQuery(_ context.Context, conn *pgx.Conn, query string, _ []any) (string, []any, error) {
	*f.found = conn
	return query, nil, nil
}

// beginSQL gives database/sql a context that never ends. Otherwise it would roll
// back, and give up the connection, on a goroutine of its own.
func (t *Tx) beginSQL(ctx context.Context, level pgx.TxIsoLevel) error {
	return t.within(ctx, func() error {
		tx, err := t.sqlConn.BeginTx(context.WithoutCancel(ctx), &sql.TxOptions{Isolation: sqlIsolation[level]})
		if err != nil {
			return err
		}
		t.shared = &txctx.Tx{SQL: tx, Owned: true}
		if !t.db.sameDatabase.Load() {
			if err := t.shared.Require(ctx, t.db.pool); err != nil {
				return err
			}
			t.db.sameDatabase.Store(true)
		}
		t.shared.Pool = t.db.pool
		return nil
	})
}

// within bounds a call that takes no context, by closing the socket when ctx ends.
func (t *Tx) within(ctx context.Context, call func() error) error {
	socket := t.conn.PgConn().Conn()
	stop := context.AfterFunc(ctx, func() { _ = socket.Close() })
	err := call()
	if !stop() {
		_ = t.locked(func() error { t.hangUp(); return nil })
	}
	if err != nil {
		return explained(ctx.Err(), err)
	}
	return nil
}

// locked calls use while database/sql, which has goroutines of its own, keeps off
// the connection.
func (t *Tx) locked(use func() error) (err error) {
	if t.sqlConn == nil {
		return use()
	}
	if t.sqlConn.Raw(func(any) error { err = use(); return nil }) != nil {
		return ErrClosed
	}
	return err
}
