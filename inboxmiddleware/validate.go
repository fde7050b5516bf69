package inboxmiddleware

import (
	"errors"

	"github.com/pgmill/pgmill/internal/schema"
)

// Validate returns the error that [NewInbox] would for these settings, without
// a database.
func (c Config) Validate() error {
	_, err := schema.Parse(c.Schema)
	return errors.Join(err, c.setDefaults())
}
