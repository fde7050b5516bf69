package pgmq

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/queue"
	"github.com/pgmill/pgmill/internal/sidepool"
)

// Installation is what a database has of pgmq.
type Installation struct {
	Database string
	// Version is empty for a SQL-only install, which records none.
	Version                    string
	Installed, Headers, Topics bool
}

// Inspect looks for pgmq's functions, which both kinds of install have.
func Inspect(ctx context.Context, db *sidepool.Pool) (Installation, error) {
	var in Installation
	b := sidepool.NewBatch()
	b.Queue(`select current_database()::text,
		coalesce((select extversion from pg_catalog.pg_extension where extname = 'pgmq'), ''),
		to_regprocedure('pgmq.create(text)') is not null,
		to_regprocedure('pgmq.send(text, jsonb, jsonb)') is not null,
		to_regprocedure('pgmq.send_batch_topic(text, jsonb[], jsonb[], timestamptz)') is not null`,
	).QueryRow(sidepool.Into(&in.Database, &in.Version, &in.Installed, &in.Headers, &in.Topics))
	err := db.Send(ctx, b)
	return in, err
}

// Shape is what a queue's table looks like.
type Shape struct {
	Exists bool
	// LastRead says that it has the last_read_at column of newer versions.
	LastRead bool
}

const (
	existsSQL = `exists (select from pg_catalog.pg_tables where schemaname = 'pgmq' and tablename = 'q_' || $1::text)`
	shapeSQL  = `select ` + existsSQL + `, exists (
		select from pg_catalog.pg_attribute where attrelid = to_regclass($2::text) and attname = 'last_read_at')`
)

// Look returns the queue's shape, and takes no lock on it.
func (q Queue) Look(ctx context.Context, db *sidepool.Pool) (Shape, error) {
	var s Shape
	b := sidepool.NewBatch()
	b.Queue(shapeSQL, q.name, q.Table()).QueryRow(sidepool.Into(&s.Exists, &s.LastRead))
	err := db.Send(ctx, b)
	return s, err
}

// Create makes the queue unless it exists.
//
// pgmq.create must never run on an existing queue: it would wait for every open
// transaction that sent to it, the caller's own included. The lock is the one
// that newer versions of pgmq take themselves.
func (q Queue) Create(ctx context.Context, db *sidepool.Pool) error {
	b := sidepool.NewBatch()
	b.Queue(`select pg_advisory_xact_lock(hashtext('pgmq.queue_' || $1::text))`, q.name)
	b.Queue(`do $$ begin
		if not exists (select from pg_catalog.pg_tables where schemaname = 'pgmq' and tablename = 'q_` + q.name + `') then
			perform pgmq.create('` + q.name + `');
			create index if not exists "pgmill_dead_` + q.name + `" on ` + q.archive() + ` (msg_id) where ` + queue.IsDead + `;
		end if;
	end $$`)
	return db.Send(ctx, b)
}

// Bind binds the queue to the patterns, or renews their bound_at. That time is
// how instances tell each other which bindings are in use.
//
// With unbindAfter above zero it also removes the exact names that nobody has
// renewed for so long, and returns them.
func (q Queue) Bind(ctx context.Context, db *sidepool.Pool, patterns []string, unbindAfter time.Duration) (unbound []string, err error) {
	b := sidepool.NewBatch()
	b.Queue(`select pg_advisory_xact_lock(hashtext('pgmill.bind'), hashtext($1::text))`, q.name)
	// A sender's snapshot has either the old row or the new one.
	b.Queue(`delete from pgmq.topic_bindings where queue_name = $1::text and pattern = any($2::text[])`, q.name, patterns)
	b.Queue(`select pgmq.bind_topic(pattern, $1::text) from unnest($2::text[]) as pattern`, q.name, patterns)
	if unbindAfter > 0 {
		b.Queue(`delete from pgmq.topic_bindings
			where queue_name = $1::text and pattern !~ '[*#]' and bound_at < now() - $2::bigint * interval '1 microsecond'
			returning pattern`, q.name, unbindAfter.Microseconds(),
		).Query(func(rows pgx.Rows) (err error) {
			unbound, err = pgx.CollectRows(rows, pgx.RowTo[string])
			return err
		})
	}
	err = db.Send(ctx, b)
	return unbound, err
}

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
