package feed

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/backlog"
	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/sidepool"
)

type statements struct {
	scan, look, read, claim, claimAlone, claimKeys, renew string
	// identity is the same for feeds that compete for the same rows.
	identity string
}

func prepare(t Table) statements {
	return statements{
		scan: t.expand(scanSQL), look: t.expand(lookSQL), read: t.expand(readSQL),
		claim: t.expand(claimSQL), claimAlone: t.expand(claimAloneSQL), claimKeys: t.expand(claimKeysSQL), renew: renewSQL(t),
		identity: t.Name + " " + t.Pending,
	}
}

// sighting is the result of a scan or a look.
type sighting struct {
	table   uint32
	now     int64
	ids     []int64       // Of all rows, in order.
	rows    []backlog.Row // The pending ones, but for distant ones.
	distant bool          // Some are delayed beyond farAhead.
	writers []string
	rushing bool // Another feed is in a rush, if that was asked.
}

func (f *Feed[T]) sight(ctx context.Context, wary bool, query string, args ...any) (sighting, error) {
	var s sighting
	var ids, keys, dues []int64
	var holds []bool
	var sizes []int32
	b := sidepool.NewBatch()
	b.Queue(query, args...).QueryRow(sidepool.Into(&s.table, &s.now, &s.ids, &s.distant, &ids, &keys, &dues, &holds, &sizes, &s.writers))
	if wary {
		f.queueIsRushing(b, &s.rushing)
	}
	if err := f.DB.Send(ctx, b); err != nil {
		return s, err
	}
	f.clock.set(s.now)
	s.rows = make([]backlog.Row, len(ids))
	for i, id := range ids {
		s.rows[i] = backlog.Row{ID: id, Key: keys[i], Due: dues[i], Holds: holds[i], Size: sizes[i]}
	}
	s.ids = append(s.ids, ids...)
	slices.Sort(s.ids)
	return s, nil
}

func (f *Feed[T]) queryScan(ctx context.Context, c *backlog.Cursor, limit int, behind, wary bool) (sighting, error) {
	from, to := []int64{}, []int64{}
	for _, span := range c.Due() {
		from, to = append(from, span.From), append(to, span.To)
	}
	return f.sight(ctx, wary && behind, f.sql.scan, c.High, limit, from, to, c.Open() || behind)
}

// queryLook finds those of the rows that still exist.
func (f *Feed[T]) queryLook(ctx context.Context, rows []backlog.Row, wary bool) (sighting, error) {
	return f.sight(ctx, wary, f.sql.look, idsOf(rows))
}

func (s sighting) byID() map[int64]backlog.Row {
	found := make(map[int64]backlog.Row, len(s.rows))
	for _, r := range s.rows {
		found[r.ID] = r
	}
	return found
}

func idsOf(rows []backlog.Row) []int64 {
	ids := make([]int64, len(rows))
	for i, r := range rows {
		ids[i] = r.ID
	}
	return ids
}

// queryClaim leases those of the rows that are free, and returns them by id.
func (f *Feed[T]) queryClaim(ctx context.Context, rows []backlog.Row, table uint32, contended, rushing bool) (map[int64]*Job[T], error) {
	b, query := sidepool.NewBatch(), f.sql.claim
	if rushing {
		b.Queue(announceSQL, f.sql.identity)
	}
	switch {
	case contended && slices.ContainsFunc(rows, func(r backlog.Row) bool { return r.Key < 0 }):
		b.Queue(turnSQL, f.sql.identity)
		query = f.sql.claimKeys
	case !contended && f.Atomic:
		query = f.sql.read
	case !contended && !f.Table.Shared:
		b.Queue(sidepool.Impatient)
		claimed, err := f.runClaim(ctx, b, f.sql.claimAlone, rows, table)
		if pgerr.Code(err) != pgerrcode.LockNotAvailable {
			return claimed, err
		}
		b = sidepool.NewBatch()
	}
	return f.runClaim(ctx, b, query, rows, table)
}

func (f *Feed[T]) runClaim(ctx context.Context, b *pgx.Batch, query string, rows []backlog.Row, table uint32) (map[int64]*Job[T], error) {
	claimed := make(map[int64]*Job[T], len(rows))
	leased, ids := query != f.sql.read, idsOf(rows)
	slices.Sort(ids)
	parts := [][]int64{ids}
	// That one must see all the rows of a key at once.
	if query != f.sql.claimKeys {
		parts = atRanges(ids, func(id int64) int64 { return id })
	}
	for _, part := range parts {
		queueByID(b, query, part, f.Lease.Microseconds(), int64(table)).Query(func(result pgx.Rows) error {
			var dest []any
			for result.Next() {
				j := &Job[T]{table: table, leased: leased}
				dest = f.Fields(&j.Value, append(dest[:0], &j.ID, &j.Claims))
				if err := result.Scan(dest...); err != nil {
					return err
				}
				claimed[j.ID] = j
			}
			return result.Err()
		})
	}
	apply := func(*Job[T]) {}
	if f.WithClaim != nil {
		apply = f.WithClaim(b)
	}
	if err := f.DB.Send(ctx, b); err != nil {
		return nil, err
	}
	for _, row := range rows {
		if j := claimed[row.ID]; j != nil {
			apply(j)
			j.bytes = f.Load(j)
		}
	}
	return claimed, nil
}

func (f *Feed[T]) renew(ctx context.Context, jobs []*Job[T]) (renewed, lost []*Job[T], err error) {
	f.renewing.Lock()
	defer f.renewing.Unlock()
	b := sidepool.NewBatch()
	for _, g := range Groups(slices.DeleteFunc(jobs, func(j *Job[T]) bool { return j.ending })) {
		g.Queue(b, f.sql.renew, f.Lease.Microseconds()).QueryRow(func(row pgx.Row) error {
			var extended, ours []int64
			err := row.Scan(&extended, &ours)
			slices.Sort(extended)
			slices.Sort(ours)
			for _, j := range g {
				if _, ok := slices.BinarySearch(extended, j.ID); ok {
					renewed = append(renewed, j)
				} else if _, ok := slices.BinarySearch(ours, j.ID); !ok {
					lost = append(lost, j)
				}
			}
			return err
		})
	}
	err = f.DB.Send(ctx, b)
	return renewed, lost, err
}

// clock follows the database's clock from behind, in microseconds.
type clock struct{ offset atomic.Int64 }

var started = time.Now()

func (c *clock) set(now int64) { c.offset.Store(now - time.Since(started).Microseconds()) }
func (c *clock) now() int64    { return c.offset.Load() + time.Since(started).Microseconds() }

// local converts a time of the database's, where zero means never.
func (c *clock) local(at int64) time.Time {
	if at == 0 {
		return never
	}
	return started.Add(time.Duration(at-c.offset.Load()) * time.Microsecond)
}

var never = started.Add(100 * 365 * 24 * time.Hour)
