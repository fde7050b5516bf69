package intentstore

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/entries"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/wire"
)

const defaultListLimit = 100

// Filter chooses the intents that match all of its fields. The zero Filter
// matches every intent.
type Filter struct {
	State       State
	Topic       string
	AggregateID string
	// IDs matches any intent if nil, and none if empty.
	IDs []string
	// Limit (100 by default) and Offset page through [Store.List]. Other calls ignore them.
	Limit, Offset int
}

// args returns the arguments of matchesFilter.
func (f Filter) args() ([]any, error) {
	if states := []State{Pending, Queued, HandedOver, Running, Retrying, Kept}; f.State != "" && !slices.Contains(states, f.State) {
		return nil, failure.Config("State", "%.64q is not one of %q", f.State, states)
	}
	for _, text := range append([]string{f.Topic, f.AggregateID}, f.IDs...) {
		if !wire.IsText(text) {
			return nil, failure.Config("Filter", "%.64q is not UTF-8 without NUL", text)
		}
	}
	if f.Limit < 0 || f.Offset < 0 {
		return nil, failure.Config("Filter", "Limit and Offset must not be negative")
	}
	return []any{string(f.State), f.Topic, f.AggregateID, f.IDs}, nil
}

// List returns a page of intents, oldest first, then by id.
func (s *Store) List(ctx context.Context, f Filter) ([]Intent, error) {
	args, err := f.args()
	if err != nil {
		return nil, err
	}
	return s.read(ctx, listSQL, append(args, cmp.Or(f.Limit, defaultListLimit), f.Offset)...)
}

// Get returns one intent, or [ErrNotFound].
func (s *Store) Get(ctx context.Context, id string) (Intent, error) {
	found, err := s.List(ctx, Filter{IDs: []string{id}})
	if err != nil {
		return Intent{}, err
	}
	if len(found) == 0 {
		return Intent{}, fmt.Errorf("%w: %.64q", ErrNotFound, id)
	}
	return found[0], nil
}

// Counts sums up a set of intents.
type Counts struct {
	// Open is the number that are still being resumed, and Kept the rest.
	Open, Kept int
	// OldestOpen is the age of the oldest open intent.
	OldestOpen time.Duration
	ByState    map[State]int
}

// Count sums up the intents that match f.
func (s *Store) Count(ctx context.Context, f Filter) (Counts, error) {
	args, err := f.args()
	if err != nil {
		return Counts{}, err
	}
	type group struct {
		State State
		N     int
		Age   float64
	}
	var groups []group
	b := scanBatch()
	b.Queue(s.sql(countSQL), args...).Query(collect(&groups, pgx.RowToStructByPos[group]))
	if err := s.side.Send(ctx, b); err != nil {
		return Counts{}, fmt.Errorf("intentstore: count intents: %w", err)
	}
	counts := Counts{ByState: map[State]int{}}
	for _, g := range groups {
		counts.ByState[g.State] = g.N
		if g.State != Kept {
			counts.Open += g.N
			counts.OldestOpen = max(counts.OldestOpen, seconds(g.Age))
		}
	}
	counts.Kept = counts.ByState[Kept]
	return counts, nil
}

func seconds(s float64) time.Duration { return time.Duration(s * float64(time.Second)) }

// Return has a kept intent resumed, with its full bounds. It goes ahead of the
// commands of its aggregate that have not begun. If no kept intent has the id,
// the error is [ErrNotFound].
func (s *Store) Return(ctx context.Context, id string) error { return onKept(ctx, id, s.ReturnAll) }

// ReturnAll returns every kept intent that matches f, and says how many there were.
func (s *Store) ReturnAll(ctx context.Context, f Filter) (int, error) {
	return s.apply(ctx, entries.Retry, f)
}

// Discard deletes a kept intent for good. If no kept intent has the id, the
// error is [ErrNotFound].
func (s *Store) Discard(ctx context.Context, id string) error { return onKept(ctx, id, s.DiscardAll) }

// DiscardAll deletes every kept intent that matches f, and says how many there were.
func (s *Store) DiscardAll(ctx context.Context, f Filter) (int, error) {
	return s.apply(ctx, entries.Discard, f)
}

func (s *Store) apply(ctx context.Context, v entries.Verb, f Filter) (int, error) {
	if _, err := f.args(); err != nil || cmp.Or(f.State, Kept) != Kept || f.IDs != nil && len(f.IDs) == 0 {
		return 0, err
	}
	chosen := entries.Filter{States: []entries.State{entries.Kept}, Place: f.Topic, Key: f.AggregateID}
	for _, id := range f.IDs {
		chosen.Refs = append(chosen.Refs, entries.IntentRef(s.schema, id))
	}
	set, err := entries.Open(ctx, s.pool, entries.Scope{Schemas: []schema.Schema{s.schema}, Store: entries.Intents, Bare: true})
	if err != nil {
		return 0, err
	}
	result, err := set.Apply(ctx, v, chosen, nil)
	return int(result.Changed), err
}

func onKept(ctx context.Context, id string, act func(context.Context, Filter) (int, error)) error {
	n, err := act(ctx, Filter{IDs: []string{id}})
	if err == nil && n == 0 {
		return fmt.Errorf("%w among the kept ones: %.64q", ErrNotFound, id)
	}
	return err
}
