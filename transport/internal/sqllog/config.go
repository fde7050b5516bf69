package sqllog

import (
	"errors"
	"fmt"
	"time"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/wire"
)

// Config configures the sql transport. A zero field means its default.
type Config struct {
	// Schema holds the log, and is the same for all services that talk to each
	// other. Default "pgmill".
	Schema string
	// Lease wins over Consumer.Lease on this transport.
	Lease time.Duration
	// Retention is how long a message stays that every subscribed service has
	// copied. Default 7 days.
	Retention time.Duration
	// MaxMessageBytes limits payload and metadata together. Default 16 MiB, at most 64 MiB.
	MaxMessageBytes int
}

// WithDefaults fills in the zero fields, and refuses those that cannot work.
func (c Config) WithDefaults() (Config, error) {
	err := failure.Default("sql.retention", &c.Retention, 7*24*time.Hour)
	if c.Lease != 0 && c.Lease < time.Second {
		err = errors.Join(err, failure.Config("sql.lease", "%v is less than a second", c.Lease))
	}
	if invalid := wire.Limit(&c.MaxMessageBytes); invalid != nil {
		err = errors.Join(err, fmt.Errorf("sql.maxMessageBytes: %w", invalid))
	}
	if _, invalid := schema.Parse(c.Schema); invalid != nil {
		err = errors.Join(err, fmt.Errorf("sql: %w", invalid))
	}
	return c, err
}
