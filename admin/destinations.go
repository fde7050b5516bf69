package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/pgmill/pgmill/internal/destinations"
	"github.com/pgmill/pgmill/internal/entries"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/sidepool"
)

// ErrServed means that a destination or a queue cannot be retired, because a running instance has it.
var ErrServed = destinations.ErrServed

// Destination is somewhere that an outbox's rows must go.
type Destination struct {
	// Service is empty for a destination that gets the rows of every service.
	Schema, Service, Name string
	// Place is the Place of its entries. Destinations that send to one address share it.
	Place string
	// Served says that a running forwarder has it. SeenAt is when one last did.
	Served bool
	SeenAt time.Time
	Paused bool
}

// FullName tells it from other services' destinations of its name, as in "billing/default".
func (d Destination) FullName() string {
	if d.Service == "" {
		return d.Name
	}
	return destinations.Label(d.Service, d.Name)
}

func destinationsOf(set *entries.Set) (all []Destination) {
	for _, d := range set.Destinations {
		all = append(all, Destination{d.Schema, d.Service, d.Name, d.Slot, d.Served, d.SeenAt, set.DestinationPaused(d)})
	}
	return all
}

// Destinations returns the destinations of every outbox. If a part of the database
// cannot be read, it returns what it found in the rest with the error.
func (a *Admin) Destinations(ctx context.Context) ([]Destination, error) {
	set, err := a.open(ctx, Filter{Store: Outbox})
	if err != nil {
		return nil, err
	}
	return destinationsOf(set), errors.Join(set.Errors()...)
}

// RemoveDestination takes a destination away, by its Schema, Service and Name. The
// rows that wait for it never reach it, and the remaining forwarders delete them.
// It returns [ErrServed] or [ErrNotFound] if it changes nothing.
func (a *Admin) RemoveDestination(ctx context.Context, d Destination) error {
	in, err := schema.Parse(d.Schema)
	if err != nil {
		return err
	}
	if a.schemas == nil || slices.Contains(a.schemas, in) {
		if err = destinations.Remove(ctx, a.pool, in, d.Service, d.Name); !errors.Is(err, destinations.ErrUnknown) {
			return sidepool.Heal(a.pool, err)
		}
	}
	return fmt.Errorf("%w: schema %s has no destination %.100q", ErrNotFound, in, d.FullName())
}
