package inboxmiddleware

import (
	"database/sql"
	"errors"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/wire"
)

// Config configures an [Inbox]. A zero field means its default.
type Config struct {
	// Schema holds the inbox table. The default is pgmill.
	Schema string
	// Service keeps these marks apart from those of other services in the schema.
	// The default is the service or consumer group that pgmill delivers a message
	// to. A mark without one counts for every service.
	Service string
	// Isolation is the level of handlers' transactions. The default is the
	// database's, normally read committed.
	Isolation pgx.TxIsoLevel
	// Outbox takes the messages that a handler returns. It must write in the
	// transaction of a message's context, as the outbox's publisher does.
	// Without it, returning a message is an error.
	Outbox message.Publisher
	// Retention is how long marks are kept. A copy that arrives later is
	// applied again. The default is for ever.
	Retention time.Duration
	// GroupSize is the most messages that share a transaction in a [Grouped]
	// consumer. The default is 128.
	GroupSize int
	// GroupTransactions is how many transactions a [Grouped] consumer has open
	// at once. The default is 2.
	GroupTransactions int
}

func (c *Config) setDefaults() error {
	return errors.Join(
		checkService(c.Service),
		checkIsolation(c.Isolation),
		failure.Default("Retention", &c.Retention, 0),
		failure.Default("GroupSize", &c.GroupSize, 128),
		failure.Default("GroupTransactions", &c.GroupTransactions, 2),
	)
}

func checkService(name string) error {
	if len(name) > maxName || !wire.IsText(name) {
		return failure.Config("Service", "%.64q must be at most %d bytes of text", name, maxName)
	}
	return nil
}

func checkIsolation(level pgx.TxIsoLevel) error {
	if !slices.Contains([]pgx.TxIsoLevel{"", pgx.ReadCommitted, pgx.RepeatableRead, pgx.Serializable}, level) {
		return failure.Config("Isolation", "%.64q is not %q, %q or %q", level, pgx.ReadCommitted, pgx.RepeatableRead, pgx.Serializable)
	}
	return nil
}

// Option changes how one consumer's transactions run.
type Option func(*options)

type options struct {
	isolation pgx.TxIsoLevel
	grouped   bool
	useSQL    bool
	db        *sql.DB
}

func (o *options) check() error {
	switch {
	case o.useSQL && o.db == nil:
		return failure.Config("WithSQL", "the *sql.DB is nil")
	case o.useSQL && o.grouped:
		return failure.Config("Grouped", "it cannot be used with WithSQL; use Inbox.Batch")
	}
	return checkIsolation(o.isolation)
}

// WithIsolation overrides Config.Isolation.
func WithIsolation(level pgx.TxIsoLevel) Option {
	return func(o *options) { o.isolation = level }
}

// WithSQL gives the handler a database/sql transaction, which pgmill.SQLTx
// returns. db must use pgx's stdlib driver and reach the inbox's database.
func WithSQL(db *sql.DB) Option {
	return func(o *options) { o.useSQL, o.db = true, db }
}

// Grouped lets concurrent messages share a transaction, which is faster for
// short handlers. Nothing is acked before the commit, and one message's
// failure does not fail the others.
//
// A handler may run several times for one delivery, and its neighbours wait for
// it. So it must be quick and have no effect outside the transaction. It must
// not wait for another handler, use the transaction after it has returned, or
// change settings with SET LOCAL.
func Grouped() Option {
	return func(o *options) { o.grouped = true }
}
