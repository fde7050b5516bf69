package sidepool

import (
	"context"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// Settings prepares a transaction for pgmill's statements, until it ends.
//
// A queue's statistics are nearly always wrong, since it is empty when analysed
// and full when it matters. So the planner is left nothing but index lookups.
// tcp_user_timeout frees the locks of a client that stopped reading a result.
// With row_security off, a statement fails where a policy might hide rows from it.
const Settings = `select ` + settings + `, set_config('lock_timeout', '` + lockTimeout + `', true), set_config('row_security', 'off', true)`

const (
	settings = `set_config('enable_seqscan', 'off', true) || set_config('enable_bitmapscan', 'off', true) ||
		set_config('plan_cache_mode', 'force_generic_plan', true) || set_config('jit', 'off', true) ||
		set_config('tcp_user_timeout', '10s', true)`
	lockTimeout = "5s"

	openingSQL = `select ` + ServerColumns + `, ` + settings + ` || set_config('lock_timeout', $1::text, true) ||
		set_config('row_security', $2::text, true)`
)

// Impatient follows the Settings in a transaction that has something better to do
// than wait for a lock. It then fails with pgerrcode.LockNotAvailable.
const Impatient = `select set_config('lock_timeout', '20ms', true)`

type lockTimeoutKey struct{}

// WithLockTimeout returns a context under which Send waits at most d for each lock.
func WithLockTimeout(ctx context.Context, d time.Duration) context.Context {
	return context.WithValue(ctx, lockTimeoutKey{}, strconv.FormatInt(d.Milliseconds(), 10))
}

// NewBatch starts a transaction for Send, with the Settings.
func NewBatch() *pgx.Batch {
	b := &pgx.Batch{}
	b.Queue(`begin isolation level read committed`)
	b.Queue(openingSQL, lockTimeout, "off")
	return b
}

// Send runs and commits a batch from NewBatch in one round trip.
func (p *Pool) Send(ctx context.Context, b *pgx.Batch) error {
	ctx, cancel := context.WithTimeout(ctx, Timeout)
	defer cancel()
	var server Server
	opening := b.QueuedQueries[1]
	opening.QueryRow(Into(&server.Started, &server.ReadOnly, nil))
	if timeout := ctx.Value(lockTimeoutKey{}); timeout != nil {
		opening.Arguments[0] = timeout
	}
	if ctx.Value(policiesKey{}) != nil {
		opening.Arguments[1] = "on"
	}
	b.Queue(`commit`)
	return p.use(ctx, func(conn *pgx.Conn) error {
		err := conn.SendBatch(ctx, b).Close()
		if server.Started != 0 && p.Saw(server) != nil {
			retire(ctx, conn)
		}
		return err
	})
}

// Into returns a callback that scans a queued query's row.
func Into(dest ...any) func(pgx.Row) error {
	return func(row pgx.Row) error { return row.Scan(dest...) }
}

// Affected returns a callback that adds a queued statement's row count to total.
func Affected(total *int64) func(pgconn.CommandTag) error {
	return func(tag pgconn.CommandTag) error {
		*total += tag.RowsAffected()
		return nil
	}
}
