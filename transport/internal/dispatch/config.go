package dispatch

import (
	"cmp"
	"errors"
	"time"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/wire"
)

// Config says how a service consumes. A zero field means its default.
type Config struct {
	// Concurrency is how many messages are handled at once. Default 1.
	Concurrency int
	// KeyHeader is the metadata whose value orders messages. Default aggregateId.
	KeyHeader string
	// Unordered gives up order per key.
	Unordered bool
	// MaxDeliveries is how many failures make a dead letter. Default 10.
	MaxDeliveries int
	// RetryDelay is the wait after a first failure, doubled for each further
	// one up to MaxRetryDelay. Defaults 750 ms and 5 minutes.
	RetryDelay    time.Duration
	MaxRetryDelay time.Duration
	// CloseTimeout is how long running handlers get to finish at shutdown
	// before their context is cancelled. Default 10 s.
	CloseTimeout time.Duration
}

// WithDefaults fills in the zero fields, and refuses negative ones.
func (c Config) WithDefaults() (Config, error) {
	c.KeyHeader = cmp.Or(c.KeyHeader, wire.AggregateID)
	err := errors.Join(
		failure.Default("consumer.concurrency", &c.Concurrency, 1),
		failure.Default("consumer.maxDeliveries", &c.MaxDeliveries, retry.DefaultAttempts),
		failure.Default("consumer.retryDelay", &c.RetryDelay, retry.DefaultInitial),
		failure.Default("consumer.maxRetryDelay", &c.MaxRetryDelay, max(c.RetryDelay, retry.DefaultMax)),
		failure.Default("consumer.closeTimeout", &c.CloseTimeout, 10*time.Second),
	)
	return c, err
}
