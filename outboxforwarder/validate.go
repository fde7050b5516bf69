package outboxforwarder

import (
	"errors"

	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/wire"
)

// Validate returns the error that [NewPublisher] would for these settings,
// without a database.
func (c PublisherConfig) Validate() error {
	_, err := schema.Parse(c.Schema)
	return errors.Join(err, checkService(c.Service), wire.Limit(&c.MaxMessageBytes))
}

// Validate returns the error that [NewForwarder] would for these settings,
// without a database. It leaves out Destinations, which code adds later.
func (c Config) Validate() error {
	c.Destinations = []Destination{{Name: "-", Publisher: Func(nil)}}
	_, err := schema.Parse(c.Schema)
	return errors.Join(err, c.prepare())
}
