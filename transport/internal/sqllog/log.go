// Package sqllog is the transport over a plain Postgres table.
//
// watermill-sql's publisher appends to one log in that library's layout. A
// service copies its topics from there to its queue, and moves its positions, in
// one statement. Nothing is kept in memory, so any replica can do the next copy,
// and a database that goes back in time takes the positions with it.
package sqllog

import (
	"context"
	"strings"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/wire"
	"github.com/pgmill/pgmill/transport/internal/aside"
	"github.com/pgmill/pgmill/transport/internal/intake"
)

const system = "pgmill.sql"

// Log is one service's use of the log.
type Log struct {
	in        *intake.Intake
	config    Config
	schema    schema.Schema
	pool      *pgxpool.Pool
	publisher *publisher
}

// Open checks the log's schema, and moves the dead letters beside it to the queue's archive.
func Open(ctx context.Context, pool *pgxpool.Pool, in *intake.Intake, config Config) (*Log, error) {
	config, err := config.WithDefaults()
	if err != nil {
		return nil, err
	}
	l := &Log{in: in, config: config, pool: pool}
	if l.schema, err = schema.Parse(config.Schema); err != nil {
		return nil, err
	}
	if err := l.schema.Check(ctx, pool); err != nil {
		return nil, err
	}
	if in.Service != "" {
		// A role that only publishes may lack the rights, and Receive does this again.
		_ = l.moveDeadLetters(ctx)
	}
	l.publisher, err = newPublisher(l)
	return l, err
}

func (l *Log) sql(query string) string {
	return l.schema.SQL(strings.ReplaceAll(query, "{{queue}}", l.in.Schema.SQL("{{schema}}")))
}

func (l *Log) table() string { return l.sql(`{{schema}}.sql_messages`) }

// locked starts a transaction that has the service's positions to itself.
func (l *Log) locked() *pgx.Batch {
	b := sidepool.NewBatch()
	b.Queue(l.sql(lockSQL), l.in.Service)
	return b
}

// Publisher returns the log's publisher.
func (l *Log) Publisher() message.Publisher { return l.publisher }

// Unsubscribe stops copying topics at their present end, so that the service
// no longer keeps later messages from being pruned.
func (l *Log) Unsubscribe(ctx context.Context, topics []string) error {
	b := l.locked()
	b.Queue(l.sql(unsubscribeSQL), l.in.Service, topics)
	return l.in.DB.Send(ctx, b)
}

// Ping has nothing to ask, since the log is in the queue's database.
func (l *Log) Ping(context.Context) error { return nil }

// Unrouted returns the messages that no service wants yet. They need no
// resending, since the first service to subscribe copies them.
func (l *Log) Unrouted() aside.Shelf {
	return aside.Table{
		Pool: l.pool, From: l.sql(unroutedRows), ID: `"offset"`,
		Columns: `uuid, topic, created_at, coalesce(metadata::text, ''), payload, ''`,
	}
}

// Close waits for the calls to Publish that are in flight.
func (l *Log) Close() error { return l.publisher.Close() }

const maxTopic = 255

func checkTopic(topic string) error {
	if topic == "" || len(topic) > maxTopic || !wire.IsText(topic) {
		return failure.Permanent(failure.Config("topic", "%.200q must be text of 1 to %d bytes", topic, maxTopic))
	}
	return nil
}
