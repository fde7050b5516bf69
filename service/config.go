package service

import (
	"cmp"
	"database/sql"
	"log/slog"
	"reflect"
	"slices"

	"github.com/ThreeDotsLabs/watermill"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/envelopemarshal"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/transport"
)

// Option changes how [New] sets a service up.
type Option func(*options) error

type options struct {
	schema     string
	logger     watermill.LoggerAdapter
	routerLogs watermill.LoggerAdapter
	db         *sql.DB
	session    Session
	noMigrate  bool
}

// WithSchema gives the service's tables a schema of their own, in place of
// "pgmill". The log of the sql transport stays where it is, since services reach
// each other through it.
func WithSchema(name string) Option {
	return func(o *options) error {
		o.schema = name
		return nil
	}
}

// WithLogger replaces slog's default logger.
func WithLogger(logger *slog.Logger) Option {
	return func(o *options) error {
		o.logger = watermill.NewSlogLogger(logger)
		// A router says several lines about each handler that starts or stops.
		o.routerLogs = watermill.NewSlogLoggerWithLevelMapping(logger, map[slog.Level]slog.Level{slog.LevelInfo: slog.LevelDebug})
		return nil
	}
}

// WithSQL gives every handler a database/sql transaction, which pgmill.SQLTx
// returns. db must use pgx's stdlib driver and reach the pool's database.
func WithSQL(db *sql.DB) Option {
	return func(o *options) error {
		if o.db = db; db == nil {
			return failure.Config("WithSQL", "the *sql.DB is nil")
		}
		return nil
	}
}

// WithoutMigrations makes [New] fail with pgmill.ErrNotMigrated where it would
// have created or upgraded pgmill's tables.
func WithoutMigrations() Option {
	return func(o *options) error {
		o.noMigrate = true
		return nil
	}
}

func newOptions(given []Option) (o options, err error) {
	for _, apply := range slices.Concat([]Option{WithLogger(nil)}, given) {
		if apply == nil {
			return o, failure.Config("Option", "it is nil")
		}
		if err := apply(&o); err != nil {
			return o, err
		}
	}
	return o, nil
}

// withVariables fills the zero fields of config from the PGMILL_* variables.
func withVariables(config transport.Config) (transport.Config, error) {
	variables, err := transport.Load("")
	fillZeros(reflect.ValueOf(&config).Elem(), reflect.ValueOf(variables))
	return config, err
}

func fillZeros(section, from reflect.Value) {
	for field, value := range section.Fields() {
		switch other := from.FieldByIndex(field.Index); {
		case !field.IsExported():
		case value.IsZero():
			value.Set(other)
		case value.Kind() == reflect.Struct:
			fillZeros(value, other)
		}
	}
}

// fillSchemas gives a schema to each plugin that names none.
func fillSchemas(c *transport.Config, name string) {
	c.Outbox.Schema = cmp.Or(c.Outbox.Schema, c.Forwarder.Schema, name)
	c.Consumer.Schema = cmp.Or(c.Consumer.Schema, c.Outbox.Schema)
	c.Inbox.Schema, c.Intents.Schema = cmp.Or(c.Inbox.Schema, name), cmp.Or(c.Intents.Schema, name)
}

// newestVersion is how many versions of a topic an AMQP subscriber links to, so
// that it gets all it can read from publishers that are not pgmill.
func newestVersion(contracts *envelopemarshal.Marshaler) (newest int) {
	const mostLinked = 100
	for _, versions := range contracts.Versions() {
		newest = max(newest, slices.Max(versions))
	}
	return min(newest, mostLinked)
}

func schemasOf(c *transport.Config) []string {
	used := []string{c.Outbox.Schema, c.Consumer.Schema, c.Inbox.Schema, c.Intents.Schema}
	if c.Transport == transport.SQL {
		used = append(used, cmp.Or(c.SQL.Schema, pgmill.DefaultSchema))
	}
	slices.Sort(used)
	return slices.Compact(used)
}
