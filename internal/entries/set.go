package entries

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/wire"
)

// Scope says which tables a Set has.
type Scope struct {
	// Schemas are migrated. AllSchemas stands for all that the database has.
	Schemas    []schema.Schema
	AllSchemas bool
	// PGMQ adds pgmq's queues, if there are any.
	PGMQ bool
	// Store, if set, leaves out the others. Bare then leaves out services and pauses too.
	Store Store
	Bare  bool
	// KeyHeader holds the key where no service or destination says otherwise.
	KeyHeader string
	// Budget is how long a page or a count may read for. Zero means for ever.
	Budget time.Duration
}

// Set is the tables that a database had when it was opened, with the records
// that say who reads them. It is meant for one call, or a few in a row.
type Set struct {
	Schemas      []schema.Schema
	Services     []Service
	Destinations []Destination
	Queues       []PGMQQueue
	Pauses       []Pause

	pool    *pgxpool.Pool
	scope   Scope
	opened  time.Time
	tables  []*table
	missing []partError
}

// Open finds the tables in a scope. It fails only if the database does not answer.
// Any other error is reported by each call that it affects.
func Open(ctx context.Context, pool *pgxpool.Pool, scope Scope) (*Set, error) {
	scope.KeyHeader = cmp.Or(scope.KeyHeader, wire.AggregateID)
	s := &Set{Schemas: scope.Schemas, pool: pool, scope: scope, opened: time.Now()}
	var general error
	if scope.AllSchemas {
		general = s.findSchemas(ctx)
	}
	open := func(store Store, in schema.Schema, what string, add func(context.Context, schema.Schema) error) {
		if general != nil || scope.Store != "" && store != scope.Store && (store != "" || scope.Bare) {
			return
		}
		if err := add(ctx, in); isGeneral(ctx, err) {
			general = err
		} else if err != nil {
			s.missing = append(s.missing, partError{store, in.String(), "", fmt.Errorf("%s: %w", in.String()+what, err)})
		}
	}
	for _, in := range s.Schemas {
		open("", in, ".pauses", s.addPauses)
		if scope.Store != Outbox {
			open("", in, ".services", s.addServices)
		}
		open(Outbox, in, ".destinations", s.addOutbox)
		open(Log, in, ".sql_messages", s.addLog)
		open(Queue, in, ".queue", s.addPlainQueue)
		open(Intents, in, ".intents", s.addIntents)
	}
	if scope.PGMQ {
		open(Queue, schema.Schema{}, "pgmq", s.addPGMQ)
	}
	slices.SortFunc(s.tables, func(a, b *table) int { return cmp.Compare(a.order(), b.order()) })
	return s, general
}

// FindSchemas returns the names of a database's schemas that have pgmill's tables.
func FindSchemas(ctx context.Context, pool *pgxpool.Pool) ([]string, error) {
	rows, _ := pool.Query(ctx, `select schemaname::text from pg_catalog.pg_tables
		where tablename in ('migrations', 'outbox', 'outbox_sent') group by 1 having count(*) = 3 order by 1`)
	return pgx.CollectRows(rows, pgx.RowTo[string])
}

func (s *Set) findSchemas(ctx context.Context) error {
	names, err := FindSchemas(ctx, s.pool)
	for _, name := range names {
		in, err := schema.Parse(name)
		if err == nil {
			err = s.look(ctx, func(tx pgx.Tx) error { return in.Check(ctx, tx) })
		}
		switch {
		case isGeneral(ctx, err):
			return err
		case err != nil:
			s.missing = append(s.missing, partError{schema: name, error: fmt.Errorf("schema %s: %w", name, err)})
		default:
			s.Schemas = append(s.Schemas, in)
		}
	}
	return err
}

// Errors returns one for each part of the database that could not be opened.
func (s *Set) Errors() []error { return s.errorsFor(Filter{}) }

func (s *Set) errorsFor(f Filter) (errs []error) {
	for _, m := range s.missing {
		if (m.store == "" || f.Store == "" || m.store == f.Store) && (f.Schema == "" || f.Schema == m.schema) {
			errs = append(errs, m)
		}
	}
	return errs
}

// newBudget starts a call's time. That of the first includes opening the set.
func (s *Set) newBudget() *budget {
	if s.scope.Budget == 0 {
		return &budget{}
	}
	began := cmp.Or(s.opened, time.Now())
	s.opened = time.Time{}
	return &budget{deadline: began.Add(s.scope.Budget)}
}

func (s *Set) scans(f Filter, b *budget, tellBlocked bool) (scans []*scan, err error) {
	for _, t := range s.tables {
		if f.mayMatch(t) {
			scans = append(scans, newScan(t, f, b, tellBlocked))
		}
	}
	return scans, f.check()
}

// inTurns calls step for each unfinished scan in turn, until all are done or the
// time is up. Each gets at least one turn.
func (s *Set) inTurns(ctx context.Context, scans []*scan, errs *[]error, step func(*scan) error) error {
	for first, more := true, true; more; first = false {
		more = false
		for _, sc := range scans {
			if sc.done || !first && sc.budget.spent() {
				continue
			}
			if err := s.endsAll(ctx, sc, step(sc), errs); err != nil {
				return err
			}
			more = true
		}
	}
	return nil
}

// endsAll returns the error of a scan if no other could go on either. Otherwise it
// ends that scan alone, and adds its error to errs.
func (s *Set) endsAll(ctx context.Context, sc *scan, err error, errs *[]error) error {
	if err == nil {
		return nil
	}
	if isGeneral(ctx, err) {
		return sc.failed(ctx, err)
	}
	sc.done, *errs = true, append(*errs, sc.failed(ctx, err))
	return nil
}
