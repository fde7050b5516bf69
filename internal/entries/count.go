package entries

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pgmill/pgmill/internal/queue"
)

const (
	// samplePages of a table stand for the part that there was no time to count.
	samplePages = 250
	// maxBuckets bounds the memory of a count.
	maxBuckets = 10_000
)

// Class is what the entries of a Bucket have in common.
type Class struct {
	Store                  Store
	Schema, Place, Service string
	State                  State
	Awaits                 queue.Names
	// These are set only by Failures.
	Group, Topic, Handler, Pattern string
}

// Bucket counts the entries of a class.
type Bucket struct {
	Class
	N int64
	// First and Last bound their At. Due is since when the earliest has been due.
	First, Last, Due time.Time
	// Example is the ref of one of them.
	Example string
	// Estimated says that N is, and that the times are of some entries only.
	Estimated bool
}

// Tally is a count by class.
type Tally struct {
	// At is when it began, by the database's clock.
	At      time.Time
	Buckets []Bucket
	// Estimated says that some buckets are, or that small ones may be missing.
	Estimated bool
	// Errors has one for each table that could not be read.
	Errors []error
}

// Of returns how many entries are in some states, and how long the oldest has been due.
func (t Tally) Of(states ...State) (n int64, oldest time.Duration) {
	for _, b := range t.Buckets {
		if slices.Contains(states, b.State) {
			n, oldest = n+b.N, max(oldest, t.At.Sub(b.Due))
		}
	}
	return n, oldest
}

// patternSQL is the first line of a reason, with # for each address and each word that has a digit.
const patternSQL = `regexp_replace(split_part(left(reason, 300), E'\n', 1) collate "C",
	E'[\\w.+-]+@[\\w.-]+|[\\w-]*\\d[\\w-]*([.:][\\w-]*\\d[\\w-]*)*', '#', 'g')`

func groupID(t *table, pattern string) string {
	return `left(encode(sha256(convert_to(jsonb_build_array(` + queue.Literal(string(t.store)+"/"+t.schema) +
		`::text, place, state, topic, handler, ` + pattern + `)::text, 'UTF8')), 'hex'), 24)`
}

// Count counts the entries that match, by place and state.
func (s *Set) Count(ctx context.Context, f Filter) (Tally, error) { return s.tally(ctx, f, false) }

// Sum is Count for a caller that cannot use a part.
func (s *Set) Sum(ctx context.Context, f Filter) (Tally, error) {
	t, err := s.Count(ctx, f)
	return t, errors.Join(append(t.Errors, err)...)
}

// Failures counts the failed entries that match, by place, state, topic, handler
// and the pattern of their reason.
func (s *Set) Failures(ctx context.Context, f Filter) (Tally, error) {
	return s.tally(ctx, f.within([]State{Retrying, Parked, Dead, Kept}), true)
}

// counter adds up the windows of one call.
type counter struct {
	failures bool
	buckets  map[Class]Bucket
	overflow bool
}

func (s *Set) tally(ctx context.Context, f Filter, failures bool) (Tally, error) {
	f.NewestFirst = false
	at, err := s.Now(ctx)
	if err != nil {
		return Tally{}, err
	}
	if f.OlderThan != 0 {
		f.AsOf = cmp.Or(f.AsOf, at) // A change that follows measures ages from the same moment.
	}
	scans, err := s.scans(f, s.newBudget(), true)
	if err != nil {
		return Tally{}, err
	}
	t, c := Tally{At: at, Errors: s.errorsFor(f)}, &counter{failures: failures, buckets: map[Class]Bucket{}}
	err = s.inTurns(ctx, scans, &t.Errors, func(sc *scan) error {
		return s.look(ctx, func(tx pgx.Tx) error {
			return sc.step(ctx, tx, func() (string, error) {
				p := sc.params()
				return "", c.add(ctx, tx, sc, sc.window(p), p, 1)
			})
		})
	})
	if err != nil {
		return Tally{}, err
	}
	for _, sc := range scans {
		if !sc.done {
			err := s.look(ctx, func(tx pgx.Tx) error { return c.estimate(ctx, tx, sc) })
			if err := s.endsAll(ctx, sc, err, &t.Errors); err != nil {
				return Tally{}, err
			}
		}
		t.Estimated = t.Estimated || sc.unsure
	}
	t.Estimated = t.Estimated || c.overflow
	t.Buckets = slices.SortedFunc(maps.Values(c.buckets), func(a, b Bucket) int {
		return cmp.Or(cmp.Compare(b.N, a.N), cmp.Compare(a.Example, b.Example))
	})
	return t, nil
}

// estimate counts a sample of the rows that the scan has not come to.
func (c *counter) estimate(ctx context.Context, tx pgx.Tx, sc *scan) error {
	var pages float64
	const sizeSQL = `select (pg_relation_size($1::text::regclass) + coalesce((select sum(pg_relation_size(relid))
		from pg_partition_tree($1::text::regclass) where level > 0), 0))::float8 / current_setting('block_size')::int`
	if err := tx.QueryRow(ctx, sizeSQL, sc.name).Scan(&pages); err != nil {
		return err
	}
	scale, p := max(pages/samplePages, 1), sc.params()
	if sc.unsure = sc.unsure || scale > 1 || sc.ahead != nil; sc.unsure {
		for class, b := range c.buckets {
			if class.Store == sc.store && class.Schema == sc.schema && (sc.onlyPlace == "" || class.Place == sc.onlyPlace) &&
				slices.Contains(sc.states, class.State) {
				b.Estimated = true
				c.buckets[class] = b
			}
		}
	}
	return c.add(ctx, tx, sc, `select * from `+sc.name+` as t tablesample system (`+p.add(100/scale, "float8")+`) where `+sc.between("", p), p, scale)
}

// add counts the entries of some rows, each of which stands for scale rows.
func (c *counter) add(ctx context.Context, tx pgx.Tx, sc *scan, rows string, p *params, scale float64) error {
	group, kind := `''`, `''::text as topic, ''::text as handler, ''::text as pattern`
	if c.failures {
		group, kind = groupID(sc.table, "pattern"), `topic, handler, `+patternSQL+` as pattern`
	}
	result, _ := tx.Query(ctx, `select `+group+`, * from (
		select place, service, state, awaits, `+kind+`, count(*), min(at), max(at),
			min(since), min(tail collate "C")`+
		sc.matching(rows, p)+` group by 1, 2, 3, 4, 5, 6, 7) as bucket`, *p...)
	b := Bucket{Class: Class{Store: sc.store, Schema: sc.schema}}
	var first, last, due pgtype.Timestamptz
	dest := []any{&b.Group, &b.Place, &b.Service, &b.State, &b.Awaits, &b.Topic, &b.Handler, &b.Pattern, &b.N, &first, &last, &due, &b.Example}
	_, err := pgx.ForEachRow(result, dest, func() error {
		sum, known := c.buckets[b.Class]
		if !known && len(c.buckets) >= maxBuckets {
			c.overflow = true
			return nil
		}
		if !known {
			sum = Bucket{Class: b.Class, First: Time(first), Due: Time(due), Example: sc.prefix + b.Example}
		}
		sum.N += int64(math.Round(float64(b.N) * scale))
		sum.Estimated = sum.Estimated || sc.unsure
		sum.First = slices.MinFunc([]time.Time{sum.First, Time(first)}, time.Time.Compare)
		sum.Last = slices.MaxFunc([]time.Time{sum.Last, Time(last)}, time.Time.Compare)
		sum.Due = slices.MinFunc([]time.Time{sum.Due, Time(due)}, time.Time.Compare)
		c.buckets[b.Class] = sum
		return nil
	})
	return err
}

// Rows counts the rows that have an entry which matches.
func (s *Set) Rows(ctx context.Context, f Filter) (total int64, err error) {
	scans, err := s.scans(f, &budget{}, false)
	errs := s.errorsFor(f)
	if err == nil {
		err = s.inTurns(ctx, scans, &errs, func(sc *scan) error {
			return s.look(ctx, func(tx pgx.Tx) error {
				return sc.step(ctx, tx, func() (string, error) {
					var n int64
					p := sc.params()
					err := tx.QueryRow(ctx, `select count(distinct row)`+sc.matching(sc.window(p), p), *p...).Scan(&n)
					total += n
					return "", err
				})
			})
		})
	}
	return total, errors.Join(append(errs, err)...)
}
