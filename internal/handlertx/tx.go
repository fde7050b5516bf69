package handlertx

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/txctx"
)

// The package comment explains these.
const (
	sealSQL   = `declare pgmill_handler cursor with hold for select {{schema}}.refuse_commit()`
	sealedSQL = `move 0 in pgmill_handler`
	unsealSQL = `close pgmill_handler`

	fenceSQL   = `set default_transaction_read_only = on`
	unfenceSQL = `reset default_transaction_read_only`
	// A pooler invents a process id. A reset would undo a default that the user has set.
	canFenceSQL = `select pg_backend_pid() = $1::bigint and source <> 'session' from pg_settings where name = 'default_transaction_read_only'`

	announceSQL = `select pg_backend_pid(), current_setting('role'), pg_advisory_xact_lock_shared($1::int, $2::int)`
)

const (
	defaultLease = 30 * time.Second
	maxLease     = time.Hour
	// rollbackTimeout bounds the cleaning up after a handler.
	rollbackTimeout = 5 * time.Second
)

// Postgres's transaction statuses.
const idle, aborted = 'I', 'E'

// Options says how a transaction begins.
type Options struct {
	// Isolation is the database's default if empty.
	Isolation pgx.TxIsoLevel
	// Lease is how long the transaction outlasts the last sign of life from its
	// process. The default is 30 s.
	Lease time.Duration
	// Before commits ahead of the transaction, at read committed, and First runs
	// inside it. Neither costs a round trip.
	Before, First []*pgx.QueuedQuery
	// Shared says that several handlers run in the transaction, so that one's
	// write must not wait for another's statement.
	Shared bool
}

// Tx is a handler's transaction. It holds a connection until Close.
type Tx struct {
	db      *DB
	ctx     context.Context // Of Acquire.
	slots   []chan struct{}
	conn    *pgx.Conn
	sqlConn *sql.Conn // Around conn, or nil.

	shared            *txctx.Tx // What the handler finds in its context.
	began             time.Time
	role              string // As it was before the handler ran.
	fenced, committed bool

	mu       sync.Mutex    // Guards the fields below.
	pooled   *pgxpool.Conn // Around conn, unless sqlConn is or it has left the pool.
	released bool
	watch    watch
}

// Begin begins the transaction, in one round trip with pgx and two with
// database/sql. The error is failure.Unhandled, unless it is about the values sent.
func (t *Tx) Begin(ctx context.Context, o Options) error {
	t.began = time.Now()
	err := t.begin(ctx, o)
	code := pgerr.Code(err)
	switch {
	case err == nil || pgerrcode.IsDataException(code) || errors.Is(err, txctx.ErrOtherDatabase):
		return err
	case code == pgerrcode.ReadOnlySQLTransaction:
		// A session stays so after the database has stopped being read-only.
		_ = t.locked(func() error { t.hangUp(); return nil })
		return outage(sidepool.Heal(t.db.pool, err))
	case ctx.Err() == nil && (pgerr.IsOutage(err) || t.Lost()):
		return outage(err)
	}
	return failure.Unhandled(err)
}

func (t *Tx) begin(ctx context.Context, o Options) error {
	if err := t.locked(func() (err error) { t.fenced, err = canFence(ctx, t.conn); return err }); err != nil {
		return err
	}
	opening := o.Isolation
	if len(o.Before) > 0 {
		opening = pgx.ReadCommitted
	}
	b := &pgx.Batch{QueuedQueries: make([]*pgx.QueuedQuery, 0, 6+len(o.Before)+len(o.First))}
	if t.sqlConn == nil {
		b.BeginTx(pgx.TxOptions{IsoLevel: opening})
	} else if err := t.beginSQL(ctx, opening); err != nil {
		return err
	}

	// The fence has to commit, or the handler's rollback would take it away.
	b.QueuedQueries = append(b.QueuedQueries, o.Before...)
	if t.fenced {
		b.Queue(fenceSQL)
	}
	switch {
	case opening != o.Isolation:
		b.Queue(`end`)
		b.Queue(beginWriting(o.Isolation))
	case t.fenced || len(o.Before) > 0:
		b.Queue(`end and chain`)
	}

	var pid int32
	lease := min(cmp.Or(o.Lease, defaultLease), maxLease)
	b.Queue(announceSQL, t.db.class, int32(lease.Milliseconds())).QueryRow(sidepool.Into(&pid, &t.role, nil))
	b.QueuedQueries = append(b.QueuedQueries, o.First...)
	b.Queue(t.db.seal)
	return t.locked(func() error {
		results := t.conn.SendBatch(ctx, b)
		if err := results.Close(); err != nil {
			return err
		}
		if t.sqlConn == nil {
			t.shared = txctx.Lend(t.ctx, results.Tx(), t.db.pool, &txctx.Loan{Refusal: ErrEnded, Proof: sealedSQL, Direct: o.Shared})
		}
		t.startWatch(pid, lease)
		return nil
	})
}

func beginWriting(level pgx.TxIsoLevel) string {
	if level == "" {
		return `begin read write`
	}
	return `begin read write, isolation level ` + string(level)
}

// canFence reports whether the session's default may be made read-only for a while.
func canFence(ctx context.Context, conn *pgx.Conn) (bool, error) {
	const key = "pgmill.canFence"
	can, known := conn.PgConn().CustomData()[key].(bool)
	if !known {
		if err := conn.QueryRow(ctx, canFenceSQL, int64(conn.PgConn().PID())).Scan(&can); err != nil {
			return false, err
		}
		conn.PgConn().CustomData()[key] = can
	}
	return can, nil
}

// usable returns an error if the handler has left the transaction unable to commit.
func (t *Tx) usable() error {
	if err := t.shared.Spoiled(); err != nil {
		return err
	}
	return t.locked(func() error {
		switch conn := t.conn.PgConn(); {
		case conn.IsClosed():
			return ErrClosed
		case conn.IsBusy():
			return errBusy
		case conn.TxStatus() == idle:
			return ErrEnded
		case conn.TxStatus() == aborted:
			return ErrAborted
		}
		return nil
	})
}

// Commit commits and runs the after-commit hooks. last is empty, or SQL without
// parameters that goes with the commit, under the role that the transaction began with.
func (t *Tx) Commit(ctx context.Context, last string) error {
	err := t.locked(func() error { return t.finish(ctx, last) })
	if err == nil && t.sqlConn != nil {
		err = t.within(ctx, t.shared.SQL.Commit)
	}
	if pgerr.Code(err) == pgerrcode.InvalidCursorName || errors.Is(err, sql.ErrTxDone) {
		return ErrEnded
	} else if err != nil {
		return err
	}
	t.committed = true
	t.shared.Committed(ctx, func(ctx context.Context, query string, args ...any) error {
		return t.locked(func() error { return txctx.ExecOn(t.conn)(ctx, query, args...) })
	})
	return nil
}

// finish sends the end of the transaction, but leaves COMMIT to database/sql.
func (t *Tx) finish(ctx context.Context, last string) error {
	ending := append(make([]string, 0, 6), unsealSQL)
	if last != "" {
		// The handler's deferred triggers run under the role that it has set.
		ending = append(ending, `set constraints all immediate`, `set local role `+pgx.Identifier{t.role}.Sanitize(), last)
	}
	if t.fenced {
		ending = append(ending, unfenceSQL)
	}
	if t.sqlConn == nil {
		ending = append(ending, `commit`)
	}
	b := &pgx.Batch{QueuedQueries: t.shared.Reclaim()}
	// A batch is parsed ahead, which would be under the handler's role.
	if b.Len() > 0 && last == "" {
		for _, statement := range ending {
			b.Queue(statement)
		}
		return t.conn.SendBatch(ctx, b).Close()
	}
	if b.Len() > 0 {
		if err := t.conn.SendBatch(ctx, b).Close(); err != nil {
			return err
		}
	}
	_, err := t.conn.Exec(ctx, strings.Join(ending, ";\n"))
	return err
}

// Lost reports whether the connection has died.
func (t *Tx) Lost() bool {
	return t.locked(func() error {
		if t.conn.IsClosed() {
			return ErrClosed
		}
		return nil
	}) != nil
}

// Judge returns the error of a handler or of its commit, as failure.Unhandled if
// the database is to blame. A dead connection alone does not show that: pgx closes
// one whose query runs out of time, and a handler can kill its own.
func (t *Tx) Judge(ctx context.Context, err error) error {
	switch err = failure.Safe(err); {
	case errors.Is(err, ErrEnded) && !t.fenced:
		// Its later writes may have escaped, and another attempt would repeat them.
		return failure.Permanent(err)
	case err != nil && ctx.Err() == nil && t.Lost():
		if trouble := t.db.trouble(t.began); trouble != nil {
			return outage(fmt.Errorf("%w (while: %s)", err, trouble.Error()))
		}
	}
	return err
}

// Close rolls back unless it has committed, and gives up the connection.
func (t *Tx) Close(ctx context.Context) {
	defer t.release()
	if t.committed {
		return
	}
	// The connection is worth keeping even if the message's context has ended.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), rollbackTimeout)
	defer cancel()
	if t.shared != nil {
		t.shared.Reclaim()
		if t.shared.SQL != nil {
			_ = t.within(ctx, t.shared.SQL.Rollback)
		}
	}
	_ = t.locked(func() error {
		var ending []string
		if t.conn.PgConn().TxStatus() != idle {
			ending = append(ending, `rollback`)
		}
		if t.fenced {
			ending = append(ending, unfenceSQL)
		}
		if len(ending) > 0 {
			if _, err := t.conn.Exec(ctx, strings.Join(ending, ";")); err != nil {
				t.hangUp()
			}
		}
		return nil
	})
}

// hangUp closes the connection, so that no pool hands it out again.
func (t *Tx) hangUp() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	_ = t.conn.Close(ctx)
}
