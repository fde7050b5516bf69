package entries

import (
	"context"
	"errors"
	"strconv"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/txctx"
	"github.com/pgmill/pgmill/internal/wake"
)

// batchRows bounds the rows that a change locks at once.
const batchRows = 1000

// Result says how far a change has got.
type Result struct {
	Changed int64
	// Skipped entries matched but stay as they were. They began to run, were changed
	// or locked by someone else, or still have no route.
	Skipped int64
}

var errUnsure = errors.New("too many keys are held back to tell ready entries from blocked ones; choose both states, or one key")

// Apply carries out a verb on the entries that match and that it applies to. If
// progress is set, it gets the result so far after each batch. When ctx ends, the
// batch in hand is finished, so that the result is true.
func (s *Set) Apply(ctx context.Context, v Verb, f Filter, progress func(Result)) (Result, error) {
	if v.States() == nil {
		return Result{}, failure.Config("Verb", "%.64q is not one of %q", v, []Verb{Retry, RunNow, Cancel, Discard})
	}
	return s.apply(ctx, v, f.For(v), progress)
}

// Resend copies the delivered rows that an outbox has kept to its end, in order.
func (s *Set) Resend(ctx context.Context, f Filter) (Result, error) {
	f.Store, f.States = Outbox, []State{Done}
	return s.Originals().apply(ctx, resend, f, nil)
}

func (s *Set) apply(ctx context.Context, v Verb, f Filter, progress func(Result)) (total Result, err error) {
	f.NewestFirst = false
	scans, err := s.scans(f, &budget{}, f.wants(Ready) != f.wants(Blocked))
	if err != nil {
		return total, err
	}
	errs := s.errorsFor(f)
	for _, sc := range scans {
		before := total
		for c := (change{scan: sc, verb: v}); !sc.done && ctx.Err() == nil; {
			var r Result
			whole := context.WithoutCancel(ctx)
			err := s.transact(whole, writeSQL, func(tx pgx.Tx) (err error) {
				r, err = c.next(whole, tx)
				return err
			})
			// Deleting needs no order, so a row that stays locked need not hold up the rest.
			if v.Deletes() && !c.skipLocked && pgerr.Code(err) == pgerrcode.LockNotAvailable {
				c.skipLocked = true
				continue
			}
			if err := s.endsAll(ctx, sc, err, &errs); err != nil {
				return total, err
			}
			if err != nil || r == (Result{}) {
				continue
			}
			total = Result{total.Changed + r.Changed, total.Skipped + r.Skipped}
			if progress != nil {
				progress(total)
			}
		}
		if total.Changed > before.Changed && sc.wakes != "" {
			wake.NewHinter(s.pool, sc.wakes).Changed(ctx, txctx.ExecOn(s.pool))
		}
		if !sc.done {
			return total, ctx.Err()
		}
	}
	return total, errors.Join(errs...)
}

// change is a verb at work on one table.
type change struct {
	*scan
	verb       Verb
	skipLocked bool
}

// next changes the next batch.
func (c change) next(ctx context.Context, tx pgx.Tx) (r Result, err error) {
	all := ` from ` + c.name + ` as t where ` + c.rowsOf(Filter{}, nil)
	// What is stored from here on is left alone, so a retry that fails again ends.
	if c.stop == "" {
		if err := c.checkPolicies(ctx, tx); err != nil {
			return r, err
		}
		err := tx.QueryRow(ctx, `select coalesce((select `+c.position()+all+c.orderBy(byRow, true)+` limit 1), '')`).Scan(&c.stop)
		if c.done = err == nil && c.stop == ""; c.done || err != nil {
			return r, err
		}
	}
	err = c.step(ctx, tx, func() (stopped string, err error) {
		if c.unsure {
			return "", errUnsure
		}
		p := c.params()
		found, err := c.choose(ctx, tx, c.window(p), p, ` fetch first `+strconv.Itoa(batchRows)+` rows with ties`)
		if len(found.ids) >= batchRows {
			stopped = found.positions[len(found.ids)-1]
		}
		chosen, act := found, c.actions[c.verb]
		if err == nil && len(found.ids) > 0 && act != nil && c.verb != c.locksItself {
			chosen, err = c.lock(ctx, tx, all, found.ids)
		}
		if err == nil && len(chosen.ids) > 0 && act != nil {
			r.Changed, err = act(ctx, tx, chosen)
		}
		r.Skipped = max(int64(len(found.ids))-r.Changed, 0)
		return stopped, err
	})
	return r, err
}

// lock locks rows, and returns their entries that still match.
func (c change) lock(ctx context.Context, tx pgx.Tx, all string, ids []string) (batch, error) {
	p := &params{}
	query := `select t.` + c.id.name + `::text` + all + ` and ` + c.withIDs(ids, p) + ` order by t.` + c.id.name + ` for update`
	if c.skipLocked {
		query += ` skip locked`
	}
	rows, _ := tx.Query(ctx, query, *p...)
	locked, err := pgx.CollectRows(rows, pgx.RowTo[string])
	if err != nil {
		return batch{}, err
	}
	// Only a new statement is sure to see the rows as they are now.
	p = c.params()
	return c.choose(ctx, tx, `select *`+all+` and `+c.withIDs(locked, p), p, ``)
}

// choose returns the entries of some rows that match the filter, in order.
func (s *scan) choose(ctx context.Context, tx pgx.Tx, rows string, p *params, limit string) (b batch, err error) {
	var id, place, position string
	result, _ := tx.Query(ctx, `select id, place, position`+s.matching(rows, p)+s.orderBy(byEntry, false)+limit, *p...)
	_, err = pgx.ForEachRow(result, []any{&id, &place, &position}, func() error {
		b = batch{append(b.ids, id), append(b.places, place), append(b.positions, position)}
		return nil
	})
	return b, err
}
