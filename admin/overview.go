package admin

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/pgmill/pgmill/internal/entries"
	"github.com/pgmill/pgmill/internal/intents"
	"github.com/pgmill/pgmill/internal/pgmq"
)

// Overview says how everything stands.
type Overview struct {
	// At is when it was taken, by the database's clock.
	At time.Time
	// Schemas are those of pgmill's that it covers.
	Schemas []string
	// Places has every queue and destination, and each command that has entries.
	Places []Place
	// Problems has what needs an operator, the worst first.
	Problems []Problem
	// Estimated says that there was no time to count everything.
	Estimated bool
}

// Place counts the entries of one queue, destination or command.
type Place struct {
	Store Store
	// Name is the Place of its entries. It is empty for outbox rows that have no
	// destination, and for the log's unrouted rows.
	Schema, Name, Service string
	Counts                map[State]int64
	// Oldest is how long the oldest entry of its backlog has been due. OldestReady
	// looks only at the ready and blocked ones.
	Oldest, OldestReady time.Duration
	// Awaited counts the blocked entries that wait for each handler.
	Awaited map[string]int64
	Paused  bool
	// Unserved says that no running instance takes its entries. It is false for a
	// pgmq queue whose reader is not known.
	Unserved bool
	// Estimated says that its counts are. Unreadable says that they lack a table.
	Estimated, Unreadable bool
}

// Backlog counts the entries that are on their way: all but those that are
// scheduled or set aside.
func (p Place) Backlog() int64 {
	return p.Counts[Ready] + p.Counts[Running] + p.Counts[Retrying] + p.Counts[Blocked]
}

// Filter returns the filter for the place's entries in some states, or in all.
func (p Place) Filter(states ...State) Filter {
	return Filter{Store: p.Store, Schema: p.Schema, Place: p.Name, States: states}
}

// Overview counts the entries that match by place, and names the problems. With
// the zero Filter it covers everything.
func (a *Admin) Overview(ctx context.Context, f Filter) (Overview, error) {
	set, err := a.open(ctx, f)
	if err != nil {
		return Overview{}, err
	}
	tally, err := set.Count(ctx, f)
	if err != nil {
		return Overview{}, err
	}
	all := knownPlaces(set, f)
	for _, b := range tally.Buckets {
		all.at(b.Store, b.Schema, b.Place, b.Service).add(b, tally.At)
	}
	o := Overview{At: tally.At, Estimated: tally.Estimated}
	for _, in := range set.Schemas {
		o.Schemas = append(o.Schemas, in.String())
	}
	unserved, err := findUnserved(ctx, set, f.Store, &tally.Errors)
	for _, p := range all {
		p.Paused, p.Unserved = set.PlacePaused(p.Store, p.Schema, p.Name), unserved(*p)
		p.Unreadable = slices.ContainsFunc(tally.Errors, func(err error) bool { return entries.Hides(err, p.Store, p.Schema, p.Name) })
		o.Places = append(o.Places, *p)
	}
	slices.SortFunc(o.Places, func(a, b Place) int {
		return cmp.Or(entries.CompareStores(a.Store, b.Store), cmp.Compare(a.Name, b.Name), cmp.Compare(a.Schema, b.Schema))
	})
	o.Problems = problemsOf(set, o.Places, tally.Errors)
	return o, err
}

type placeKey struct {
	store        Store
	schema, name string
}

type places map[placeKey]*Place

// at returns a place, which it adds if need be. One that has entries of several
// services belongs to none.
func (all places) at(store Store, schemaName, name, service string) *Place {
	key := placeKey{store, schemaName, name}
	if all[key] == nil {
		all[key] = &Place{Store: store, Schema: schemaName, Name: name, Service: service, Counts: map[State]int64{}, Awaited: map[string]int64{}}
	} else if service != "" && all[key].Service != service {
		all[key].Service = ""
	}
	return all[key]
}

// knownPlaces returns the places that are shown even when they are empty.
func knownPlaces(set *entries.Set, f Filter) places {
	all := places{}
	add := func(store Store, schemaName, name, service string) {
		if cmp.Or(f.Store, store) == store && cmp.Or(f.Schema, schemaName) == schemaName &&
			cmp.Or(f.Place, name) == name && cmp.Or(f.Service, service) == service {
			all.at(store, schemaName, name, service)
		}
	}
	for _, d := range set.Destinations {
		add(Outbox, d.Schema, d.Slot, d.Service)
	}
	for _, s := range set.Services {
		if s.PGMQQueue == "" {
			add(Queue, s.Schema, s.Name, s.Name)
		}
	}
	for _, q := range set.Queues {
		if q.Queue != pgmq.Unrouted {
			add(Queue, "", q.String(), q.Service)
		}
	}
	return all
}

func (p *Place) add(b entries.Bucket, now time.Time) {
	p.Counts[b.State] += b.N
	p.Estimated = p.Estimated || b.Estimated
	if b.State == Ready || b.State == Blocked {
		p.OldestReady = max(p.OldestReady, now.Sub(b.Due))
	}
	// A queue does not keep the time at which a running message became due.
	if b.State == Ready || b.State == Blocked || b.State == Retrying || b.State == Running && b.Store != Queue {
		p.Oldest = max(p.Oldest, now.Sub(b.Due))
	}
	if b.State == Blocked {
		for _, handler := range b.Awaits.List() {
			p.Awaited[handler] += b.N
		}
	}
}

// findUnserved returns the function that says whether a place has no running instance.
func findUnserved(ctx context.Context, set *entries.Set, store Store, errs *[]error) (func(Place) bool, error) {
	type named struct{ Schema, Name string }
	before := len(*errs)
	var running, handled []named
	var err error
	if store != Outbox && store != Intents {
		running, err = entries.FromEach[named](ctx, set, errs, `select distinct {{name}}, service from {{schema}}.replicas where `+isAlive)
	}
	if err == nil && cmp.Or(store, Intents) == Intents {
		handled, err = entries.FromEach[named](ctx, set, errs, `select distinct {{name}}, topic
			from {{schema}}.intent_handlers as known where `+intents.Handled("known.topic"))
	}
	known := len(*errs) == before
	return func(p Place) bool {
		switch p.Store {
		case Intents:
			return known && !slices.Contains(handled, named{p.Schema, p.Name})
		case Outbox:
			return !slices.ContainsFunc(set.Destinations, func(d entries.Destination) bool {
				return d.Schema == p.Schema && d.Slot == p.Name && d.Served
			})
		}
		is := func(name string) bool { return name == p.Service }
		recorded := p.Schema != "" && p.Name != "" || slices.ContainsFunc(set.Services, func(s entries.Service) bool { return is(s.Name) })
		return known && recorded && !slices.ContainsFunc(running, func(r named) bool { return is(r.Name) })
	}, err
}
