package testenv

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"strings"
	"sync"
	"syscall"

	"github.com/jackc/pgx/v5/pgconn"
)

const pgBouncerConfig = `[databases]
pooled = %s

[pgbouncer]
listen_addr = 127.0.0.1
listen_port = %d
unix_socket_dir =
auth_type = any
pool_mode = %s
server_login_retry = 1
max_client_conn = 400
server_tls_sslmode = %s
ignore_startup_parameters = extra_float_digits
`

var pgBouncerProgram = program{
	name:   "pgbouncer",
	places: []string{"pgbouncer", "/usr/sbin/pgbouncer", "/opt/homebrew/bin/pgbouncer", "/usr/local/bin/pgbouncer"},
	apt:    "pgbouncer",
	brew:   "pgbouncer",
}

// PgBouncer is a pooler in front of one database.
type PgBouncer struct {
	url   string
	close func() error
}

// StartPgBouncer starts a pooler in transaction mode for the database, on a free loopback port.
func StartPgBouncer(ctx context.Context, database string) (*PgBouncer, error) {
	return startPgBouncer(ctx, database, "transaction")
}

// StartSessionPgBouncer is [StartPgBouncer] in session mode.
func StartSessionPgBouncer(ctx context.Context, database string) (*PgBouncer, error) {
	return startPgBouncer(ctx, database, "session")
}

func startPgBouncer(ctx context.Context, database, mode string) (*PgBouncer, error) {
	target, err := pgconn.ParseConfig(database)
	if err != nil {
		return nil, err
	}
	user, err := unprivileged()
	if err != nil {
		return nil, err
	}
	program, err := pgBouncerProgram.path(ctx, user)
	if err != nil {
		return nil, err
	}
	port, err := freePort()
	if err != nil {
		return nil, err
	}
	dir, err := newWorkdir("pgbouncer", user)
	if err != nil {
		return nil, err
	}
	config := fmt.Sprintf(pgBouncerConfig, pgBouncerTarget(target), port, mode, tlsMode(target))
	if err := dir.write("pgbouncer.ini", config); err != nil {
		return nil, errors.Join(err, dir.remove())
	}
	pooled := "postgres://" + url.User(target.User).String() + "@" + loopback(port) + "/pooled?sslmode=disable"
	server, err := dir.serve(ctx, tethered("KILL", program, "pgbouncer.ini"), syscall.SIGKILL,
		func(ctx context.Context) error { return execSQL(ctx, pooled, "SELECT") })
	if err != nil {
		return nil, errors.Join(fmt.Errorf("start PgBouncer: %w", err), dir.remove())
	}
	return &PgBouncer{url: pooled, close: sync.OnceValue(func() error {
		server.stop(syscall.SIGKILL)
		return dir.remove()
	})}, nil
}

// URL returns the database's address through the pooler. It leaves pgx's query mode alone:
// before PgBouncer 1.21, clients must choose one that keeps no prepared statements.
func (b *PgBouncer) URL() string { return b.url }

// Close stops the pooler. It may be called more than once.
func (b *PgBouncer) Close() error { return b.close() }

func pgBouncerTarget(c *pgconn.Config) string {
	quote := func(value string) string { return "'" + strings.ReplaceAll(value, "'", "''") + "'" }
	target := fmt.Sprintf("host=%s port=%d dbname=%s user=%s", quote(c.Host), c.Port, quote(c.Database), quote(c.User))
	if c.Password != "" {
		target += " password=" + quote(c.Password)
	}
	return target
}

func tlsMode(c *pgconn.Config) string {
	if requiresTLS(c) {
		return "require"
	}
	return "prefer"
}

func requiresTLS(c *pgconn.Config) bool {
	for _, fallback := range c.Fallbacks {
		if fallback.TLSConfig == nil {
			return false
		}
	}
	return c.TLSConfig != nil
}
