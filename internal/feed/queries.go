package feed

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/backlog"
	"github.com/pgmill/pgmill/internal/sidepool"
)

// sighting is the result of a scan or a look.
type sighting struct {
	now       int64
	ids       []int64       // Of all rows, in order.
	rows      []backlog.Row // The pending ones, but for distant ones.
	distant   bool          // Some are delayed beyond farAhead.
	writers   []string
	saturated bool // Another feed is, if that was asked.
}

// sight runs a scan or a look. It also fills in status, unless that is nil.
func (f *Feed[T]) sight(ctx context.Context, status *status, mayYield bool, query string, args ...any) (sighting, error) {
	var s sighting
	var ids, keys, dues []int64
	var holds []bool
	var sizes []int32
	b := sidepool.NewBatch()
	b.Queue(query, args...).QueryRow(sidepool.Into(&s.now, &s.ids, &s.distant, &ids, &keys, &dues, &holds, &sizes, &s.writers))
	if status != nil {
		f.queueStatus(b, status)
	}
	if mayYield {
		f.queueIsSaturated(b, &s.saturated)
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

func (r *fetcher[T]) queryScan(ctx context.Context, limit int, mayYield bool) (s sighting, status status, err error) {
	from, to := []int64{}, []int64{}
	for _, span := range r.cursor.Due() {
		from, to = append(from, span.From), append(to, span.To)
	}
	s, err = r.sight(ctx, &status, mayYield && r.behind, r.sql.scan, r.cursor.High, limit, from, to, r.cursor.Open() || r.behind)
	return s, status, err
}

// queryLook finds those of the rows that still exist.
func (f *Feed[T]) queryLook(ctx context.Context, rows []backlog.Row, mayYield bool) (sighting, error) {
	return f.sight(ctx, nil, mayYield, f.sql.look, idsOf(rows))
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

// queryCreated returns Table.Created for those of the ids that exist.
func (f *Feed[T]) queryCreated(ctx context.Context, ids []int64) (map[int64]int64, error) {
	created := make(map[int64]int64, len(ids))
	b := sidepool.NewBatch()
	b.Queue(f.sql.created, ids).Query(func(rows pgx.Rows) error {
		var id, at int64
		_, err := pgx.ForEachRow(rows, []any{&id, &at}, func() error {
			created[id] = at
			return nil
		})
		return err
	})
	return created, f.DB.Send(ctx, b)
}

// queryLocked returns, in order, those of the ids whose rows someone has locked.
func (f *Feed[T]) queryLocked(ctx context.Context, ids []int64) (locked []int64, err error) {
	b := sidepool.NewBatch()
	b.Queue(f.sql.locked, ids).QueryRow(sidepool.Into(&locked))
	err = f.DB.Send(ctx, b)
	return locked, err
}
