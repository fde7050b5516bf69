package sidepool

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgconn/ctxwatch"
	"github.com/jackc/pgx/v5/pgxpool"
)

const (
	idleTime    = 3 * time.Second
	dialTimeout = 10 * time.Second
)

// Like returns a pool of the given size that connects as origin does, with the
// same hooks, when it is first used.
func Like(origin *pgxpool.Pool, size int) (*pgxpool.Pool, error) {
	c := origin.Config()
	c.MaxConns, c.MaxConnIdleTime = int32(size), min(c.MaxConnIdleTime, time.Minute)
	return newPool(c)
}

// newSide is Like for pgmill's own statements.
func newSide(origin *pgxpool.Pool) (*pgxpool.Pool, error) {
	c := origin.Config()
	c.MaxConns, c.MaxConnIdleTime, c.HealthCheckPeriod = maxConns, idleTime, time.Second
	if o := c.New2Options; o != nil {
		o.Connection.OnNotification, o.Connection.BuildContextWatcherHandler = nil, byDeadline
		if o.ConnectTimeout == nil {
			o.ConnectTimeout = new(dialTimeout)
		}
		return newPool(c)
	}
	c.ConnConfig.OnNotification, c.ConnConfig.BuildContextWatcherHandler = nil, byDeadline
	if c.ConnConfig.ConnectTimeout == 0 {
		c.ConnConfig.ConnectTimeout = dialTimeout
	}
	return newPool(c)
}

func byDeadline(conn *pgconn.PgConn) ctxwatch.Handler {
	return &pgconn.DeadlineContextWatcherHandler{Conn: conn.Conn()}
}

// newPool calls the constructor that made c, since pgx accepts it in no other.
func newPool(c *pgxpool.Config) (*pgxpool.Pool, error) {
	c.MinConns, c.MinIdleConns = 0, 0
	o := c.New2Options
	if o == nil {
		return pgxpool.NewWithConfig(context.Background(), c)
	}
	o.MaxConns, o.MinConns, o.MinIdleConns = c.MaxConns, &c.MinConns, &c.MinIdleConns
	o.MaxConnIdleTime, o.HealthCheckPeriod = &c.MaxConnIdleTime, c.HealthCheckPeriod
	return pgxpool.New2(context.Background(), c.ConnString(), *o)
}
