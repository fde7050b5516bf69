// Package sqlroad is the transport over plain Postgres tables.
//
// watermill-sql's publisher appends to one log in that library's layout. Its
// subscriber is not used: it handles one message at a time inside an open
// transaction, so a slow or failing one would hold up every key. Instead the
// replica that holds a service's lease reads the log ahead, dispatches by key,
// and saves how far it has come together with the offsets it still owes.
package sqlroad

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/prune"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/telemetry"
	"github.com/pgmill/pgmill/internal/wire"
	"github.com/pgmill/pgmill/transport/internal/aside"
	"github.com/pgmill/pgmill/transport/internal/dispatch"
)

const system = "pgmill.sql"

// Config configures the sql transport. A zero field means its default.
type Config struct {
	// Schema holds the transport's tables, and is the same for all services
	// that talk to each other. Default "pgmill".
	Schema string
	// Lease is how long a replica that died keeps the others waiting. Default 30 s.
	Lease time.Duration
	// Retention is how long a message stays that every subscribed service is
	// done with. Default 7 days.
	Retention time.Duration
	// MaxMessageBytes limits payload and metadata together. Default 16 MiB.
	MaxMessageBytes int
}

// WithDefaults fills in the zero fields, and refuses those that cannot work.
func (c Config) WithDefaults() (Config, error) {
	err := errors.Join(
		failure.Default("sql.lease", &c.Lease, 30*time.Second),
		failure.Default("sql.retention", &c.Retention, 7*24*time.Hour),
		failure.Default("sql.maxMessageBytes", &c.MaxMessageBytes, wire.DefaultMaxBytes),
	)
	if _, invalid := schema.Parse(c.Schema); invalid != nil {
		err = errors.Join(err, fmt.Errorf("sql: %w", invalid))
	}
	if c.Lease > 0 && c.Lease < time.Second {
		err = errors.Join(err, failure.Config("sql.lease", "%v is less than a second", c.Lease))
	}
	return c, err
}

// Road is one service's use of the log.
type Road struct {
	service   string
	config    Config
	consumer  dispatch.Config
	schema    schema.Schema
	pool      *pgxpool.Pool
	side      *sidepool.Pool
	publisher *publisher
	logger    watermill.LoggerAdapter
}

// Open checks the schema. consumer has its defaults filled in.
func Open(ctx context.Context, pool *pgxpool.Pool, service string, config Config, consumer dispatch.Config, logger watermill.LoggerAdapter) (*Road, error) {
	config, err := config.WithDefaults()
	if err != nil {
		return nil, err
	}
	s, err := schema.Parse(config.Schema)
	if err != nil {
		return nil, err
	}
	if err := s.Check(ctx, pool); err != nil {
		return nil, err
	}
	r := &Road{service: service, config: config, consumer: consumer, schema: s, pool: pool, side: sidepool.Open(pool), logger: logger}
	if r.publisher, err = newPublisher(r); err != nil {
		r.side.Close()
		return nil, err
	}
	return r, nil
}

func (r *Road) table() string { return r.schema.SQL(`{{schema}}.sql_messages`) }

// Publisher returns the road's publisher.
func (r *Road) Publisher() message.Publisher { return r.publisher }

// Consume subscribes the service to topics, and passes their messages to handle
// until ctx ends. wait returns when the last handler has.
func (r *Road) Consume(ctx context.Context, topics []string, handle dispatch.Handler) (wait func(), err error) {
	for _, topic := range topics {
		if err := checkTopic(topic); err != nil {
			return nil, err
		}
	}
	b := sidepool.NewBatch()
	b.Queue(r.schema.SQL(subscribeSQL), r.service, topics)
	if err := r.side.Send(ctx, b); err != nil {
		return nil, fmt.Errorf("pgmill: subscribe service %q: %w", r.service, err)
	}
	place := telemetry.At(system, r.service)
	c := &consumer{Road: r, topics: topics, place: place, dispatcher: dispatch.New(r.consumer, handle, place, r.logger)}
	var running sync.WaitGroup
	running.Go(func() { c.run(ctx) })
	running.Go(func() { prune.Loop(ctx, r.config.Retention, r.logger, r.prune) })
	return running.Wait, nil
}

func (r *Road) prune(ctx context.Context) (int64, error) {
	return prune.Rows(ctx, r.side, r.table(), "created_at", r.schema.SQL(consumedFilter), r.config.Retention)
}

// DeadLetters returns the service's dead letters.
func (r *Road) DeadLetters() aside.Shelf { return shelf{r, deadLetterQueries} }

// Unrouted returns the messages of topics that no service has subscribed to.
func (r *Road) Unrouted() aside.Shelf { return shelf{r, unroutedQueries} }

// Close releases the road's connections. It is called once, after Consume has ended.
func (r *Road) Close() error {
	defer r.side.Close()
	return r.publisher.Close()
}

const maxTopic = 255

func checkTopic(topic string) error {
	if topic == "" || len(topic) > maxTopic || !wire.IsText(topic) {
		return failure.Permanent(failure.Config("topic", "%.200q must be text of 1 to %d bytes", topic, maxTopic))
	}
	return nil
}
