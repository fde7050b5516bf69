package transport

import (
	"cmp"
	"errors"
	"time"

	"github.com/pgmill/pgmill/internal/consumer"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/wire"
)

// ConsumerConfig says how a service consumes, on every transport. A zero field
// means its default.
type ConsumerConfig struct {
	// Schema holds the record of the service's handlers and, unless the transport
	// is pgmq, its queue. The default is the outbox's.
	Schema string
	// Concurrency is how many messages a replica handles at once. The default is 1.
	Concurrency int
	// KeyHeader is the metadata whose value orders messages. The default is "aggregateId".
	KeyHeader string
	// Unordered gives up order per key.
	Unordered bool
	// MaxDeliveries is how many failures make a dead letter. The default is 10.
	MaxDeliveries int
	// RetryDelay is the wait after a first failure, doubled for each further one up
	// to MaxRetryDelay. The defaults are 750 ms and 5 minutes.
	RetryDelay, MaxRetryDelay time.Duration
	// Lease is how long the messages of a replica that has died wait for another.
	// The default is 30 s.
	Lease time.Duration
	// CloseTimeout is how long running handlers get to finish at shutdown before
	// their context is cancelled. The default is 10 s.
	CloseTimeout time.Duration
	// RetireAfter is how long messages wait for a handler that no replica runs any
	// more. Then they are dead letters, and later ones do without it. The default
	// is 1 minute.
	RetireAfter time.Duration
	// Retired names handlers that were removed on purpose. No message waits for them.
	Retired []string
}

const minRetireAfter = 100 * time.Millisecond

// consumer returns the Consumer section, with what other sections imply.
func (c Config) consumer() ConsumerConfig {
	s := c.Consumer
	s.Schema = cmp.Or(s.Schema, c.Outbox.Schema, c.Forwarder.Schema, c.Inbox.Schema)
	switch c.name() {
	case PGMQQueue, PGMQTopics:
		own := c.PGMQ.Subscriber
		s.Concurrency, s.KeyHeader, s.Unordered = cmp.Or(own.Concurrency, s.Concurrency), cmp.Or(own.KeyHeader, s.KeyHeader), own.Unordered || s.Unordered
		s.Lease, s.RetireAfter = cmp.Or(own.Lease, s.Lease), cmp.Or(s.RetireAfter, own.UnbindAfter)
	case SQL:
		s.Schema, s.Lease = cmp.Or(s.Schema, c.SQL.Schema), cmp.Or(c.SQL.Lease, s.Lease)
	case Local:
		f := c.Forwarder
		s.KeyHeader, s.MaxDeliveries = cmp.Or(s.KeyHeader, f.KeyHeader), cmp.Or(s.MaxDeliveries, f.MaxAttempts)
	}
	s.KeyHeader, s.RetireAfter = cmp.Or(s.KeyHeader, wire.AggregateID), cmp.Or(s.RetireAfter, time.Minute)
	return s
}

func (c ConsumerConfig) settings() consumer.Settings {
	return consumer.Settings{
		Concurrency: c.Concurrency, KeyHeader: c.KeyHeader, Unordered: c.Unordered, Lease: c.Lease, CloseTimeout: c.CloseTimeout,
		Retry: retry.Policy{Attempts: c.MaxDeliveries, Delay: c.RetryDelay, MaxDelay: c.MaxRetryDelay},
	}
}

// orderedBy returns the header that orders messages, or "" if none does.
func (c ConsumerConfig) orderedBy() string {
	if c.Unordered {
		return ""
	}
	return c.KeyHeader
}

func (c ConsumerConfig) validate() error {
	if c.RetireAfter != 0 && c.RetireAfter < minRetireAfter {
		return failure.Config("RetireAfter", "%v is below the least, %v", c.RetireAfter, minRetireAfter)
	}
	_, err := schema.Parse(c.Schema)
	settings := c.settings()
	return errors.Join(err, settings.Fill())
}

// queueName returns the name under which the service consumes, or "" if it cannot.
func (c Config) queueName() string {
	switch c.name() {
	case Local:
		return cmp.Or(c.Service, Local)
	case PGMQQueue, PGMQTopics:
		_, subscriber := c.pgmq()
		return cmp.Or(c.Service, subscriber.Queue)
	}
	return c.Service
}
