// Package sidepool gives pgmill's own short statements a few connections beside
// the user's pool. Handlers can hold every connection of that pool, and acks,
// lease renewals and queue creation must not wait for them.
package sidepool

import (
	"context"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgconn/ctxwatch"
	"github.com/jackc/pgx/v5/pgxpool"
)

// Timeout bounds each statement, so that a connection gone silent is given up.
const Timeout = 20 * time.Second

const (
	maxConns    = 4
	idleTime    = 3 * time.Second
	dialTimeout = 10 * time.Second
)

// Pool is the side pool that all users of one pgxpool.Pool share. It connects
// only when used and lets idle connections go.
type Pool struct {
	*pgxpool.Pool
	origin *pgxpool.Pool
	users  int // Guarded by mu.
	probe  probe
}

var (
	mu    sync.Mutex
	pools = map[*pgxpool.Pool]*Pool{}
)

// Open returns origin's side pool. Each Open is paired with one Close.
func Open(origin *pgxpool.Pool) *Pool {
	mu.Lock()
	defer mu.Unlock()
	p := pools[origin]
	if p == nil {
		// Only a size below one makes NewWithConfig fail.
		pool, _ := pgxpool.NewWithConfig(context.Background(), configure(origin.Config()))
		p = &Pool{Pool: pool, origin: origin}
		pools[origin] = p
	}
	p.users++
	return p
}

func configure(c *pgxpool.Config) *pgxpool.Config {
	c.MaxConns, c.MinConns, c.MinIdleConns = maxConns, 0, 0
	c.MaxConnIdleTime, c.HealthCheckPeriod = idleTime, time.Second
	if c.ConnConfig.ConnectTimeout == 0 {
		c.ConnConfig.ConnectTimeout = dialTimeout
	}
	c.ConnConfig.OnNotification = nil
	c.ConnConfig.BuildContextWatcherHandler = func(conn *pgconn.PgConn) ctxwatch.Handler {
		return &pgconn.DeadlineContextWatcherHandler{Conn: conn.Conn()}
	}
	return c
}

// Close gives up one use. The last one closes the connections.
func (p *Pool) Close() {
	mu.Lock()
	p.users--
	last := p.users == 0
	if last {
		delete(pools, p.origin)
	}
	mu.Unlock()
	if last {
		p.Pool.Close()
	}
}

// Dedicated opens a connection for a long wait, outside the pool's count.
func (p *Pool) Dedicated(ctx context.Context) (conn *pgx.Conn, hangUp func(), err error) {
	pooled, err := p.Acquire(ctx)
	if err != nil {
		return nil, nil, err
	}
	conn = pooled.Hijack()
	return conn, func() {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		_ = conn.Close(ctx)
	}, nil
}

// Settings prepares a transaction for pgmill's statements, until it ends.
//
// A queue's statistics are nearly always wrong, since it is empty when analysed
// and full when it matters. So the planner is left nothing but index lookups.
// tcp_user_timeout frees the locks of a client that stopped reading a result.
const Settings = `select set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true),
		set_config('plan_cache_mode', 'force_generic_plan', true), set_config('jit', 'off', true),
		set_config('lock_timeout', '5s', true), set_config('tcp_user_timeout', '10s', true)`

// Impatient follows the Settings in a transaction that has something better to do
// than wait for a lock. It then fails with pgerrcode.LockNotAvailable.
const Impatient = `select set_config('lock_timeout', '20ms', true)`

// NewBatch starts a transaction for Send, with the Settings.
func NewBatch() *pgx.Batch {
	b := &pgx.Batch{}
	b.Queue(`begin isolation level read committed`)
	b.Queue(Settings)
	return b
}

// Send runs and commits a batch from NewBatch in one round trip.
func (p *Pool) Send(ctx context.Context, b *pgx.Batch) error {
	ctx, cancel := context.WithTimeout(ctx, Timeout)
	defer cancel()
	conn, err := p.Acquire(ctx)
	if err != nil {
		return err
	}
	defer conn.Release()
	b.Queue(`commit`)
	err = conn.SendBatch(ctx, b).Close()
	switch {
	case err == nil:
	case conn.Conn().IsClosed():
		// Whatever cut this connection has probably cut the idle ones too.
		p.Reset()
	default:
		// If this fails too, Release discards the connection.
		_, _ = conn.Exec(ctx, `rollback`)
	}
	return err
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
