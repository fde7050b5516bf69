package entries

import (
	"context"
	"slices"
	"time"

	"github.com/pgmill/pgmill/internal/destinations"
	"github.com/pgmill/pgmill/internal/schema"
)

// PauseKind is a kind of thing that can be paused.
type PauseKind string

// The kinds, as the table of pauses names them.
const (
	PauseQueue       PauseKind = "queue"
	PauseDestination PauseKind = "destination"
	PauseCommand     PauseKind = "command"
	PauseSchedule    PauseKind = "schedule"
)

// Pause is something that an operator has paused.
type Pause struct {
	Schema string
	Kind   PauseKind
	Name   string
	// At and By say when and by whom.
	At time.Time
	By string
}

func (s *Set) addPauses(ctx context.Context, in schema.Schema) error {
	pauses, err := Select[Pause](ctx, s, named(in, `select {{name}}, kind, name, paused_at, paused_by
		from {{schema}}.pauses order by kind, name`))
	s.Pauses = append(s.Pauses, pauses...)
	return err
}

// IsPaused reports whether something is paused in a schema or, without one, in any.
func (s *Set) IsPaused(schemaName string, kind PauseKind, names ...string) bool {
	return slices.ContainsFunc(s.Pauses, func(p Pause) bool {
		return (schemaName == "" || p.Schema == schemaName) && p.Kind == kind && slices.Contains(names, p.Name)
	})
}

// PlacePaused reports whether an entry's place is paused.
func (s *Set) PlacePaused(store Store, schemaName, place string) bool {
	switch store {
	case Intents:
		return s.IsPaused(schemaName, PauseCommand, place)
	case Outbox:
		return slices.ContainsFunc(s.Destinations, func(d Destination) bool {
			return d.Schema == schemaName && d.Slot == place && s.DestinationPaused(d)
		})
	}
	return s.IsPaused(schemaName, PauseQueue, place)
}

// DestinationPaused reports whether d is paused, alone or with its namesakes.
func (s *Set) DestinationPaused(d Destination) bool {
	return s.IsPaused(d.Schema, PauseDestination, d.Name, destinations.Label(d.Service, d.Name))
}
