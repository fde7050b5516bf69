package admin

import (
	"context"
	"time"
)

// Group is the entries that have failed in the same way.
type Group struct {
	// ID chooses its entries, as the Group of a [Filter].
	ID                     string
	Store                  Store
	Schema, Place, Service string
	// State is Retrying, Parked, Dead or Kept.
	State          State
	Topic, Handler string
	// Pattern is the first line of their reason, with # in place of ids and numbers.
	Pattern string
	Count   int64
	// First and Last bound their At.
	First, Last time.Time
	// Example is the ref of one of them.
	Example string
}

// Filter returns the quickest filter for the group's entries.
func (g Group) Filter() Filter {
	return Filter{Group: g.ID, States: []State{g.State}, Store: g.Store, Schema: g.Schema, Place: g.Place}
}

// Failures is failed entries in groups.
type Failures struct {
	// Groups has the largest first.
	Groups []Group
	// Estimated says that the counts are, and that small groups may be missing.
	Estimated bool
	// Errors has one for each table that could not be read.
	Errors []error
}

// Failures groups the failed entries that match by place, state, topic, handler
// and kind of error.
func (a *Admin) Failures(ctx context.Context, f Filter) (Failures, error) {
	set, err := a.open(ctx, f)
	if err != nil {
		return Failures{}, err
	}
	tally, err := set.Failures(ctx, f)
	failures := Failures{Estimated: tally.Estimated, Errors: tally.Errors}
	for _, b := range tally.Buckets {
		failures.Groups = append(failures.Groups, Group{
			ID: b.Group, Store: b.Store, Schema: b.Schema, Place: b.Place, Service: b.Service, State: b.State,
			Topic: b.Topic, Handler: b.Handler, Pattern: b.Pattern, Count: b.N, First: b.First, Last: b.Last, Example: b.Example,
		})
	}
	return failures, err
}
