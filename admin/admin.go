package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/entries"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/wire"
)

// Errors of this package, to be matched with errors.Is.
var (
	// ErrNotFound means that the database has nothing of the name or ref that was given.
	ErrNotFound = errors.New("admin: not found")
	// ErrUnreadable means that one table is locked, broken or hidden from the role.
	// The call went on with the others.
	ErrUnreadable = entries.ErrUnreadable
)

// Config says what an Admin covers. A zero field means its default.
type Config struct {
	// Schemas are pgmill's schemas to cover. The default is all that the database has.
	// pgmq's queues are covered in any case.
	Schemas []string
	// KeyHeader is the header with a message's key, for queues whose reader has not
	// recorded its own. The default is "aggregateId".
	KeyHeader string
	// Budget is how long a page or a count reads before it settles for a part or an
	// estimate. The default is half a second. Small tables are always read whole.
	Budget time.Duration
}

// Admin is the operator's view of one database. It is safe for concurrent use, and
// holds nothing that needs closing. Each call uses one connection of the pool at a time.
type Admin struct {
	pool    *pgxpool.Pool
	config  Config
	schemas []schema.Schema
}

// New returns the Admin of pool's database, after checking that the schemas which
// config names are migrated.
func New(ctx context.Context, pool *pgxpool.Pool, config Config) (*Admin, error) {
	if pool == nil {
		return nil, failure.Config("pool", "is nil")
	}
	if !wire.IsText(config.KeyHeader) {
		return nil, failure.Config("KeyHeader", "%.80q is not valid text", config.KeyHeader)
	}
	if err := failure.Default("Budget", &config.Budget, 500*time.Millisecond); err != nil {
		return nil, err
	}
	a := &Admin{pool: pool, config: config}
	for _, name := range config.Schemas {
		in, err := schema.Parse(name)
		if err == nil {
			err = in.Check(ctx, pool)
		}
		if err != nil {
			return nil, err
		}
		if !slices.Contains(a.schemas, in) {
			a.schemas = append(a.schemas, in)
		}
	}
	return a, nil
}

// open finds what the database has now, as far as a filter can match it.
func (a *Admin) open(ctx context.Context, f Filter) (*entries.Set, error) {
	return entries.Open(ctx, a.pool, entries.Scope{
		Schemas: a.schemas, AllSchemas: a.schemas == nil, PGMQ: f.Schema == "", Store: f.Store,
		KeyHeader: a.config.KeyHeader, Budget: a.config.Budget,
	})
}

// List returns a page of the entries that match.
func (a *Admin) List(ctx context.Context, f Filter) (Page, error) {
	set, err := a.open(ctx, f)
	if err != nil {
		return Page{}, err
	}
	return set.List(ctx, f)
}

// All yields every entry that matches, however long that takes, and holds only a
// few in memory. It ignores the filter's Limit. After yielding the error of a table
// that cannot be read, it goes on with the next.
func (a *Admin) All(ctx context.Context, f Filter) iter.Seq2[Entry, error] {
	return func(yield func(Entry, error) bool) {
		if set, err := a.open(ctx, f); err != nil {
			yield(Entry{}, err)
		} else {
			set.All(ctx, f)(yield)
		}
	}
}

// Get returns an entry with its message, or [ErrNotFound].
func (a *Admin) Get(ctx context.Context, ref string) (Entry, error) {
	set, err := a.open(ctx, Filter{})
	if err != nil {
		return Entry{}, err
	}
	page, err := set.Find(ctx, Filter{Refs: []string{ref}, States: States(), WithMessage: true})
	if len(page.Entries) > 0 {
		return page.Entries[0], nil
	}
	return Entry{}, cmp.Or(err, errors.Join(page.Errors...), fmt.Errorf("%w: no entry has the ref %.100q", ErrNotFound, ref))
}

// Count is the number of entries that match a filter.
type Count struct {
	Total   int64
	ByState map[State]int64
	// Estimated says that there was no time to count them all.
	Estimated bool
	// At is when the count began, by the database's clock. As the AsOf of the filter,
	// it keeps [Admin.Apply] to what was there to be counted.
	At time.Time
	// Errors has one for each table that could not be counted.
	Errors []error
}

// Count counts the entries that match. To learn how many a verb would touch,
// count f.For(verb).
func (a *Admin) Count(ctx context.Context, f Filter) (Count, error) {
	set, err := a.open(ctx, f)
	if err != nil {
		return Count{}, err
	}
	tally, err := set.Count(ctx, f)
	c := Count{ByState: map[State]int64{}, Estimated: tally.Estimated, At: tally.At, Errors: tally.Errors}
	for _, b := range tally.Buckets {
		c.Total += b.N
		c.ByState[b.State] += b.N
	}
	return c, err
}

// Apply carries out a verb on all the entries that match and that it applies to.
// The zero Filter matches them all.
//
// It works in batches of up to a thousand rows, oldest first, which keeps each key's order.
// progress may be nil, and otherwise gets the result so far after each batch. When
// ctx ends, the batch in hand is finished. The result is true even with an error.
func (a *Admin) Apply(ctx context.Context, v Verb, f Filter, progress func(Result)) (Result, error) {
	set, err := a.open(ctx, f)
	if err != nil {
		return Result{}, err
	}
	return set.Apply(ctx, v, f, progress)
}
