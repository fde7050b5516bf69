package pgmq

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/prune"
	"github.com/pgmill/pgmill/internal/queue"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/wire"
)

// Queues returns every queue that pgmq knows, by name.
func Queues(ctx context.Context, pool *pgxpool.Pool) ([]Queue, error) {
	rows, _ := pool.Query(ctx, `select queue_name::text from pgmq.meta order by 1`)
	return pgx.CollectRows(rows, func(row pgx.CollectableRow) (q Queue, err error) {
		err = row.Scan(&q.name)
		return q, err
	})
}

// The states of a row in a queue and in an archive.
const (
	queuedState = `case when vt <= now() then 'ready' when read_ct = 0 then 'delayed'
		when headers->>'` + queue.SettledHeader + `' = read_ct::text then 'retrying' else 'in flight' end`
	archivedState = `case when ` + queue.IsDead + ` then 'dead letter' else 'archived' end`
)

// Counts is a queue's rows by state.
type Counts struct {
	Ready, InFlight, Retrying, Delayed, Dead int64
	OldestReady                              time.Duration
}

// Count counts the queue's rows and dead letters.
func (q Queue) Count(ctx context.Context, pool *pgxpool.Pool) (c Counts, err error) {
	var oldest float64
	err = pool.QueryRow(ctx, `select count(*) filter (where state = 'ready'), count(*) filter (where state = 'in flight'),
			count(*) filter (where state = 'retrying'), count(*) filter (where state = 'delayed'),
			(select count(*) from `+q.archive()+` where `+queue.IsDead+`),
			coalesce(date_part('epoch', now() - min(since) filter (where state = 'ready')), 0)
		from (select `+queuedState+` as state, case when read_ct = 0 then greatest(vt, enqueued_at) else enqueued_at end as since
			from `+q.Table()+`) as queued`,
	).Scan(&c.Ready, &c.InFlight, &c.Retrying, &c.Delayed, &c.Dead, &oldest)
	c.OldestReady = time.Duration(oldest * float64(time.Second))
	return c, err
}

// Filter selects rows. A zero field selects all.
type Filter struct {
	IDs                      []int64
	AfterID                  int64
	MessageID, Topic, Reason string
	Before                   time.Time
}

// where is a condition on the arguments from args, for rows whose time is at.
func (Filter) where(at string) string {
	return `($1::bigint[] is null or msg_id = any($1::bigint[])) and msg_id > $2::bigint
		and ($3::text = '' or $3::text in (headers->>'` + wire.MessageID + `', headers->>'` + queue.IDHeader + `'))
		and ($4::text = '' or $4::text in (headers->>'` + hTopic + `', headers->>'` + wire.Name + `'))
		and ($5::text = '' or strpos(headers->>'` + queue.ReasonHeader + `', $5::text) > 0)
		and ($6::timestamptz is null or ` + at + ` < $6::timestamptz)`
}

func (f Filter) args(more ...any) []any {
	var before *time.Time
	if !f.Before.IsZero() {
		before = &f.Before
	}
	return append([]any{f.IDs, f.AfterID, failure.Storable(f.MessageID), failure.Storable(f.Topic), failure.Storable(f.Reason), before}, more...)
}

// Listed is a row found by List.
type Listed struct {
	queue.Decoded
	ID    int64
	State string
	// At is when the row was enqueued or, in an archive, archived.
	At time.Time
}

// Shelf is a set of a queue's rows.
type Shelf int

// The sets of rows that can be listed.
const (
	Queued Shelf = iota
	Archived
	Dead
)

func (q Queue) shelf(s Shelf, f Filter) (table, where, state, at string) {
	switch s {
	case Queued:
		return q.Table(), f.where("enqueued_at"), queuedState, "enqueued_at"
	case Archived:
		return q.archive(), f.where("archived_at"), archivedState, "archived_at"
	default:
		return q.archive(), queue.IsDead + ` and ` + f.where("archived_at"), archivedState, "archived_at"
	}
}

// List returns up to limit rows, oldest first.
func (q Queue) List(ctx context.Context, pool *pgxpool.Pool, s Shelf, f Filter, limit int) ([]Listed, error) {
	table, where, state, at := q.shelf(s, f)
	rows, _ := pool.Query(ctx, `select msg_id, `+state+`, `+at+`, `+q.Stored(Shape{}).Columns()+` from `+table+` where `+where+`
		order by msg_id limit $7::bigint`, f.args(limit)...)
	return pgx.CollectRows(rows, func(row pgx.CollectableRow) (l Listed, err error) {
		var stored queue.Stored
		err = row.Scan(stored.Fields([]any{&l.ID, &l.State, &l.At})...)
		l.Decoded = q.Stored(Shape{}).Decode(&stored, l.ID)
		return l, err
	})
}

// Discard deletes rows and returns how many.
func (q Queue) Discard(ctx context.Context, pool *pgxpool.Pool, s Shelf, f Filter) (int64, error) {
	table, where, _, _ := q.shelf(s, f)
	tag, err := pool.Exec(ctx, `delete from `+table+` where `+where, f.args()...)
	return tag.RowsAffected(), err
}

// Replay moves dead letters to the end of their queue, in order and with a
// clean record, and returns how many.
func (q Queue) Replay(ctx context.Context, pool *pgxpool.Pool, f Filter) (int64, error) {
	table, where, _, _ := q.shelf(Dead, f)
	tag, err := pool.Exec(ctx, `with dead as (delete from `+table+` where `+where+` returning msg_id, message, headers)
		insert into `+q.Table()+` (vt, message, headers)
		select now(), message, `+queue.WithoutRecord+` - '`+queue.ReasonHeader+`' from dead order by msg_id`, f.args()...)
	return tag.RowsAffected(), err
}

// Prune deletes archived rows older than age, but no dead letters.
func (q Queue) Prune(ctx context.Context, db *sidepool.Pool, age time.Duration) (int64, error) {
	return prune.Rows(ctx, db, q.archive(), "archived_at", `not (`+queue.IsDead+`)`, age)
}
