package intentstore

import (
	"errors"

	"github.com/pgmill/pgmill/internal/schema"
)

// Validate reports the settings that cannot work, without a database.
func (c Config) Validate() error {
	_, err := schema.Parse(c.Schema)
	// The pool's size only chooses a default.
	return errors.Join(err, c.setDefaults(1))
}
