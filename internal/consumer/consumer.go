package consumer

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/feed"
	"github.com/pgmill/pgmill/internal/queue"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/telemetry"
	"github.com/pgmill/pgmill/internal/wake"
	"github.com/pgmill/pgmill/internal/wire"
)

const (
	// horizon is how much work is claimed ahead for each handler.
	horizon = 25 * time.Millisecond
	// maxBatch is the most messages that a batch handler gets at once.
	maxBatch = 500
)

// Settings are the choices that a user has. A zero field means its default.
type Settings struct {
	Concurrency             int
	KeyHeader               string
	Unordered               bool
	Prefetch, PrefetchBytes int
	Lease, CloseTimeout     time.Duration
	Retry                   retry.Policy
}

// Fill gives the zero fields their defaults, and refuses those that cannot work.
func (s *Settings) Fill() error {
	s.KeyHeader = cmp.Or(s.KeyHeader, wire.AggregateID)
	err := errors.Join(
		failure.Default("Concurrency", &s.Concurrency, 1),
		failure.Default("Prefetch", &s.Prefetch, 2000),
		failure.Default("PrefetchBytes", &s.PrefetchBytes, 32<<20),
		failure.Default("Lease", &s.Lease, 30*time.Second),
		failure.Default("CloseTimeout", &s.CloseTimeout, 10*time.Second),
		s.Retry.Fill("MaxDeliveries", "RetryDelay", "MaxRetryDelay"),
	)
	return cmp.Or(err, feed.Check(s.Concurrency, s.Lease, s.KeyHeader))
}

// Config says what a Consumer reads and how.
type Config struct {
	Settings
	DB    *sidepool.Pool
	Queue queue.Queue
	// Archive keeps acked messages.
	Archive bool
	// Topic is set when every message in the queue has it.
	Topic string
	// Group names the service or consumer group that the queue belongs to, if any.
	Group string
	// Screen, if set, returns why a message is a dead letter without being delivered.
	Screen func(*message.Message) error
	// Repair, if set, may mend the cause of a failed fetch.
	Repair func(ctx context.Context, err error)
	// Service is set when the handlers are a service's, and so are on record.
	Service *Service

	// System is the messaging system's name in traces and metrics.
	System string
	Logger watermill.LoggerAdapter
}

// Consumer reads one queue. It is used for one Run or Once.
type Consumer struct {
	Config
	sql    statements
	batch  int
	place  *telemetry.Place
	feed   *feed.Feed[claim]
	outage retry.Outage // Of pgmill's own database or transport, as handlers met it.
	broker broker
}

// New returns a consumer that has not started.
func New(ctx context.Context, config Config) (*Consumer, error) {
	if err := config.Fill(); err != nil {
		return nil, err
	}
	if config.Service != nil {
		config.Group = config.Service.Name
	}
	paused, err := config.paused(ctx)
	if err != nil {
		return nil, err
	}
	c := &Consumer{Config: config, batch: 1, sql: prepare(config, paused), place: telemetry.At(config.System, config.Queue.Name)}
	c.outage = retry.Outage{Logger: c.Logger, What: "handle messages"}
	fc := feed.Config[claim]{
		DB: c.DB, Table: c.sql.table, Load: c.load, Settle: c.settle, Repair: c.Repair,
		Fields:  func(cl *claim, dest []any) []any { return cl.stored.Fields(dest) },
		Workers: c.Concurrency, MaxRows: c.Prefetch, MaxBytes: c.PrefetchBytes,
		Horizon: horizon, Lease: c.Lease, CloseTimeout: c.CloseTimeout, Logger: c.Logger,
	}
	if s := c.Service; s != nil {
		fc.WithClaim = c.queueOthers
		if len(s.Batched) > 0 {
			fc.Together, c.batch = c.batches, maxBatch
		}
	}
	c.feed = feed.New(fc)
	return c, nil
}

// paused returns the condition that an operator has paused the queue. A plain
// subscriber needs no schema of pgmill's, and can be paused if the default one is there.
func (c Config) paused(ctx context.Context) (string, error) {
	name := queue.Literal(c.Queue.Name)
	if c.Service != nil {
		return c.Service.Schema.Paused("queue", name), nil
	}
	var readable bool
	b := sidepool.NewBatch()
	b.Queue(`select exists (
		select from pg_catalog.pg_class join pg_catalog.pg_namespace as n on n.oid = relnamespace
		where nspname = $1::text and relname = 'pauses'
			and has_schema_privilege(n.oid, 'usage') and has_table_privilege(pg_class.oid, 'select'))`, schema.Default,
	).QueryRow(sidepool.Into(&readable))
	if err := c.DB.Send(ctx, b); err != nil || !readable {
		return "", err
	}
	s, err := schema.Parse(schema.Default)
	return s.Paused("queue", name), err
}

// Watch returns the usual waker for Run, which the caller closes.
func (c *Consumer) Watch(pool *pgxpool.Pool) *wake.Watcher {
	return wake.Watch(pool, c.sql.table.Name, c.sql.table.ID)
}

// Run delivers until ctx ends and every message in hand is settled.
func (c *Consumer) Run(ctx context.Context, waker feed.Waker, deliver Deliver) {
	c.feed.Run(ctx, waker, c.batch, func(w *feed.Work[claim]) { c.work(w, deliver) })
}

// Once is Run for the messages of one claim. It does not wait for any.
func (c *Consumer) Once(ctx context.Context, deliver Deliver) error {
	return c.feed.Once(ctx, c.batch, func(w *feed.Work[claim]) { c.work(w, deliver) })
}
