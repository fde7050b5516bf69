// Package sidepool gives pgmill's own short statements a few connections beside
// the user's pool. Handlers can hold every connection of that pool, and acks,
// lease renewals and queue creation must not wait for them.
//
// Since all those statements pass through it, the package also knows whether
// the database works, and replaces connections that no longer do.
package sidepool

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/retry"
)

// Timeout bounds each statement, so that a connection gone silent is given up.
const Timeout = 20 * time.Second

const (
	// Statements run usualConns at a time. One that takes longer than slow is
	// probably waiting for a lock, and no longer counts, up to maxConns in all.
	usualConns, maxConns = 4, 16
	slow                 = 250 * time.Millisecond

	// When the server refuses a connection, an open one is waited for, and then
	// preferred to asking the server again, for borrowTime.
	borrowTime, borrowPause = 2 * time.Second, 2 * time.Millisecond
)

// Pool is the side pool that all users of one pgxpool.Pool share. It connects
// only when used and lets idle connections go.
type Pool struct {
	*pgxpool.Pool
	origin  *pgxpool.Pool
	users   int           // Guarded by mu.
	turns   chan struct{} // Holds a value for each statement that counts.
	refused atomic.Pointer[time.Time]
	health  health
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
		// pgx has accepted these settings once already.
		pool, _ := newSide(origin)
		p = &Pool{Pool: pool, origin: origin, turns: make(chan struct{}, usualConns)}
		pools[origin] = p
	}
	p.users++
	return p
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

// Exec runs one statement, without the Settings.
func (p *Pool) Exec(ctx context.Context, sql string, args ...any) (tag pgconn.CommandTag, err error) {
	err = p.use(ctx, func(conn *pgx.Conn) error {
		tag, err = conn.Exec(ctx, sql, args...)
		return err
	})
	return tag, err
}

// QueryRow runs one query, without the Settings, when its row is scanned.
func (p *Pool) QueryRow(ctx context.Context, sql string, args ...any) pgx.Row {
	return rowFunc(func(dest ...any) error {
		return p.use(ctx, func(conn *pgx.Conn) error { return conn.QueryRow(ctx, sql, args...).Scan(dest...) })
	})
}

type rowFunc func(dest ...any) error

func (scan rowFunc) Scan(dest ...any) error { return scan(dest...) }

// use lends a connection to run, and learns from the result.
func (p *Pool) use(ctx context.Context, run func(*pgx.Conn) error) error {
	select {
	case p.turns <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	endTurn := func() { <-p.turns }
	overdue := time.AfterFunc(slow, endTurn)
	defer func() {
		if overdue.Stop() {
			endTurn()
		}
	}()

	conn, err := p.acquire(ctx)
	if err != nil {
		if pgerr.IsOutage(err) && ctx.Err() == nil {
			p.Failed(err)
		}
		return err
	}
	defer conn.Release()
	switch err = run(conn.Conn()); {
	case err == nil:
	case pgerr.Code(err) == pgerrcode.ReadOnlySQLTransaction:
		p.Failed(err)
		retire(ctx, conn.Conn())
	case conn.Conn().IsClosed() && ctx.Err() != nil:
		// If the network has gone silent, it has for the idle connections too.
		p.Reset()
	case conn.Conn().IsClosed() || pgerr.IsOutage(err):
		p.Failed(err)
	case conn.Conn().PgConn().TxStatus() != 'I':
		// If this fails too, Release discards the connection.
		_, _ = conn.Exec(ctx, `rollback`)
	}
	return err
}

// retire has Release close a connection, by leaving it in a transaction. That
// also makes a pooler close the session behind it.
func retire(ctx context.Context, conn *pgx.Conn) { _, _ = conn.Exec(ctx, `begin`) }

// acquire returns a connection. When the server refuses new ones, as it does at
// its limit, that is one which is open already, maybe in the user's pool.
func (p *Pool) acquire(ctx context.Context) (*pgxpool.Conn, error) {
	if at := p.refused.Load(); at != nil && time.Since(*at) < borrowTime {
		if conn := p.borrow(ctx); conn != nil {
			return conn, nil
		}
	}
	conn, err := p.Acquire(ctx)
	if err == nil || ctx.Err() != nil {
		return conn, err
	}
	if pgerr.Code(err) == pgerrcode.TooManyConnections || p.origin.Stat().IdleConns() > 0 {
		if conn := p.borrow(ctx); conn != nil {
			p.refused.Store(new(time.Now()))
			return conn, nil
		}
	}
	return nil, err
}

// borrow waits for an open connection of either pool, and returns nil if none comes free.
func (p *Pool) borrow(ctx context.Context) (conn *pgxpool.Conn) {
	ctx, cancel := context.WithTimeout(ctx, borrowTime)
	defer cancel()
	for conn == nil {
		// Acquire would dial if its pool had room and no idle connection. If it fails,
		// the server's first refusal remains the error to report.
		switch own, theirs := p.Stat(), p.origin.Stat(); {
		case own.IdleConns() > 0:
			conn, _ = p.Acquire(ctx)
		case theirs.IdleConns() > 0, theirs.TotalConns() == theirs.MaxConns() && own.AcquiredConns() == 0:
			conn, _ = p.origin.Acquire(ctx)
		case own.AcquiredConns()+theirs.AcquiredConns() == 0:
			return nil
		}
		if conn == nil && !retry.Sleep(ctx, borrowPause) {
			break
		}
	}
	return conn
}
