package pgmq

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/sidepool"
)

// LongPoll waits inside Postgres until the queue has a readable message. The
// read is rolled back, so a client that has died leases nothing.
func (q Queue) LongPoll(ctx context.Context, conn *pgx.Conn, timeout, interval time.Duration) error {
	bound := timeout + sidepool.Timeout
	ctx, cancel := context.WithTimeout(ctx, bound)
	defer cancel()
	b := &pgx.Batch{}
	b.Queue(`begin isolation level read committed`)
	b.Queue(`select set_config('statement_timeout', least($1::bigint, 2147483647)::text, true)`, bound.Milliseconds())
	b.Queue(`select count(*) from pgmq.read_with_poll($1::text, 1, 1, $2::int, $3::int)`,
		q.name, int64((timeout+time.Second-1)/time.Second), max(interval.Milliseconds(), 1))
	b.Queue(`rollback`)
	return conn.SendBatch(ctx, b).Close()
}
