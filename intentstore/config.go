package intentstore

import (
	"cmp"
	"database/sql"
	"errors"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/wire"
)

// Config configures a [Runner]. A zero field means its default, and a negative
// one is an error. All runners of a schema should agree on Transport, Grace and
// the bounds.
type Config struct {
	// Schema holds the tables. The default is "pgmill".
	Schema string

	// Service names the runner's service. The service package uses it to keep a
	// service's own commands from another that handles the same topic.
	Service string

	// Transport carries hand-overs, each on its command's topic. If it is nil
	// they go to the runner's own subscriptions.
	Transport message.Publisher
	// Outbox takes the messages that handlers return. It must write in the
	// transaction of a message's context, as the outbox and pgmq publishers do.
	// If it is nil, a handler that returns messages fails.
	Outbox message.Publisher

	// DB, if set, is where handlers get their transaction, which pgmill.SQLTx then
	// returns. It must use pgx's stdlib driver, and reach the pool's database.
	DB *sql.DB

	// Grace is the length of a lease: how long a hand-over may go without a sign
	// of life before it is resumed. The default is 30 s.
	Grace time.Duration
	// MaxAttempts is the number of failures at which an intent is kept. The default is 3.
	MaxAttempts int
	// MaxConflicts is the number of conflicts at which an intent is kept. The default is 100.
	MaxConflicts int
	// RetryDelay is the wait after a first failure, 750 ms by default. It doubles
	// with each one up to MaxRetryDelay, 5 min by default.
	RetryDelay, MaxRetryDelay time.Duration

	// Policies gives topics bounds, a timeout and limits of their own.
	Policies map[string]Policy

	// Concurrency is how many light commands the runner's subscriptions run at
	// once. The default leaves one connection of the pool free.
	Concurrency int
	// HeavyConcurrency is how many heavy commands run at once, each on a
	// connection beside the pool. The default is 8.
	HeavyConcurrency int
	// HeavyTopics lists topics whose commands are all heavy. See also [MarkHeavy].
	HeavyTopics []string
	// KeyHeader names the metadata that holds a command's aggregate. The default is "aggregateId".
	KeyHeader string

	// IsolationLevel is that of a handler's transaction. The default is the database's.
	IsolationLevel pgx.TxIsoLevel
	// MaxMessageBytes limits a command's payload and metadata together. The
	// default is 16 MiB, and the most is 64 MiB.
	MaxMessageBytes int
	// ResultRetention is for how long a result can be awaited. The default is an hour.
	ResultRetention time.Duration
	// CloseTimeout is how long a shutdown lets running handlers go on before it
	// cancels them. The default is 30 s.
	CloseTimeout time.Duration
}

// maxConcurrency is more connections than a Postgres server takes.
const maxConcurrency = 1 << 16

// Validate reports the settings that cannot work, without a database.
func (c Config) Validate() error {
	_, err := schema.Parse(c.Schema)
	// The pool's size only chooses a default.
	return errors.Join(err, c.setDefaults(1))
}

func (c *Config) setDefaults(poolSize int) error {
	if c.DB != nil {
		poolSize = cmp.Or(c.DB.Stats().MaxOpenConnections, poolSize)
	}
	if err := checkName("Service", cmp.Or(c.Service, "-")); err != nil {
		return err
	}
	for topic, p := range c.Policies {
		if err := checkPolicy(topic, p); err != nil {
			return err
		}
	}
	c.KeyHeader = cmp.Or(c.KeyHeader, wire.AggregateID)
	levels := []pgx.TxIsoLevel{pgx.ReadCommitted, pgx.RepeatableRead, pgx.Serializable}
	if c.IsolationLevel != "" && !slices.Contains(levels, c.IsolationLevel) {
		return failure.Config("IsolationLevel", "%.64q is not one of %q", c.IsolationLevel, levels)
	}
	if max(c.Concurrency, c.HeavyConcurrency) > maxConcurrency {
		return failure.Config("Concurrency and HeavyConcurrency", "neither may be above %d", maxConcurrency)
	}
	return errors.Join(
		failure.Default("Grace", &c.Grace, 30*time.Second),
		failure.Default("MaxAttempts", &c.MaxAttempts, 3),
		failure.Default("MaxConflicts", &c.MaxConflicts, 100),
		failure.Default("RetryDelay", &c.RetryDelay, retry.DefaultInitial),
		failure.Default("MaxRetryDelay", &c.MaxRetryDelay, max(retry.DefaultMax, c.RetryDelay)),
		failure.Default("Concurrency", &c.Concurrency, max(poolSize-1, 1)),
		failure.Default("HeavyConcurrency", &c.HeavyConcurrency, 8),
		wire.Limit(&c.MaxMessageBytes),
		failure.Default("ResultRetention", &c.ResultRetention, time.Hour),
		failure.Default("CloseTimeout", &c.CloseTimeout, 30*time.Second),
	)
}
