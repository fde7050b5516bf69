package sidepool

import (
	"context"
	"crypto/rand"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
)

const listenTimeout = 2 * time.Second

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

// CanListen reports whether conn has a session to itself. Behind a transaction
// pooler it has not: LISTEN would succeed there, hear nothing, and stay behind
// in a session that others use.
func (p *Pool) CanListen(ctx context.Context, conn *pgx.Conn) bool {
	ctx, cancel := context.WithTimeout(ctx, listenTimeout)
	defer cancel()
	pid := backend(ctx, conn)
	if pid == 0 || pid == conn.PgConn().PID() {
		return pid != 0
	}
	// A pooler makes up its own process id, whatever its mode.
	other, err := p.Acquire(ctx)
	if err != nil {
		return false
	}
	defer other.Release()
	// This nearly always shows that sessions are shared, and leaves nothing behind.
	for range 3 {
		if backend(ctx, conn) != pid || backend(ctx, other.Conn()) == pid {
			return false
		}
	}
	return hears(ctx, conn, other.Conn())
}

// backend returns the process id of the session that answers on conn, or zero.
func backend(ctx context.Context, conn *pgx.Conn) (pid uint32) {
	_ = conn.QueryRow(ctx, `select pg_backend_pid()`, pgx.QueryExecModeExec).Scan(&pid)
	return pid
}

// hears reports whether conn, while idle, gets a notification that other sends.
func hears(ctx context.Context, conn, other *pgx.Conn) bool {
	channel := "pgmill_" + strings.ToLower(rand.Text())
	_, err := conn.Exec(ctx, `listen `+channel)
	if err == nil {
		_, err = other.Exec(ctx, `notify `+channel)
	}
	if err == nil {
		_, err = conn.WaitForNotification(ctx)
	}
	if err == nil {
		_, err = conn.Exec(ctx, `unlisten `+channel)
	}
	return err == nil
}
