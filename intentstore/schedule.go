package intentstore

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/sidepool"
)

// One resumer at a time decides whose turn it is. A pass need not wait for the
// disk: if a crash undoes it, its claims fail their fence and are made again.
const lockScheduleSQL = `
	select pg_advisory_xact_lock(hashtextextended('pgmill.intents.{{schema}}', 0)), set_config('synchronous_commit', 'off', true)`

// turnOf is the id of the command whose turn it is in the aggregate of row a.
const turnOf = `(
	select t.id from {{schema}}.intents t
	where t.aggregate_id = a.aggregate_id and not t.heavy and t.kept_at is null
	order by t.has_turn desc, t.seq limit 1)`

const promoteSQL = `
	update {{schema}}.intents set due_at = now()
	where id = any (array(select ` + turnOf + ` from unnest($1::text[]) as a (aggregate_id))) and due_at is null`

// stalledSQL finds aggregates whose next command is still queued, as when a
// process died between a completion and promoteSQL. It reads one row of each.
const stalledSQL = `
	with recursive waiting (aggregate_id) as (
		select ''::text collate "C"
		union all
		select (select min(aggregate_id) from {{schema}}.intents
			where aggregate_id > w.aggregate_id and due_at is null and kept_at is null)
		from waiting w where w.aggregate_id is not null
	)
	select aggregate_id from waiting a
	where (select due_at is null from {{schema}}.intents where id = ` + turnOf + `)`

const (
	ownTopics = `topics (topic) as (select unnest($2::text[]))`
	allTopics = `topics (topic) as (
		select ''::text collate "C" where $2::text[] is null
		union all
		select (select min(topic) from {{schema}}.intents where heavy = $1::boolean and topic > t.topic and due_at is not null)
		from topics t where t.topic is not null)`

	grace = `make_interval(secs => $5::float8)`
	isDue = `i.due_at <= now() and (i.state in ('pending', 'retrying')
		or ` + lastHandOver + ` <= now() - ` + grace + ` and i.id <> all ($6::text[])
			and not (i.state = 'running' and $10::boolean))`

	// An attempt is used if its handler began, unless the database went down under it.
	usedAttempt = `(i.state = 'retrying' or i.state = 'running' and i.handed_over_at > pg_postmaster_start_time())`
	withLapse   = `case when i.state = 'running' and ` + usedAttempt + ` then i.lapsed || i.claimed_at else i.lapsed end`
	// A hand-over that nobody took is repeated under the same stamp. Under a new
	// one, nothing would ever run behind a transport that lags by more than the grace.
	isRepeat = `(i.state in ('pending', 'handed_over') and i.claimed_at is not null)`
)

// advanceSQL follows ownTopics or allTopics. It looks at the $4 longest-due rows
// of a lane, queues those whose turn it is not, keeps those past a bound, and
// claims up to $3 of the rest. Queued rows leave the index that it reads, so a
// backlog behind one aggregate is looked at once.
const advanceSQL = `,
	due as (
		select i.id, i.due_at, i.aggregate_id, i.heavy, i.has_turn,
			` + usedAttempt + ` and (i.attempts >= $7::bigint or i.conflicts >= $8::bigint) or i.passes >= $9::bigint as spent
		from (
			select d.id from topics cross join lateral (
				select i.id, i.due_at from {{schema}}.intents i
				where i.heavy = $1::boolean and i.topic = topics.topic and ` + isDue + `
				order by i.due_at limit $4::bigint) d
			order by d.due_at limit $4::bigint) d
		cross join lateral (select * from {{schema}}.intents where id = d.id limit 1 for update skip locked) i
		where ` + isDue + `
	), judged as materialized (
		select id, due_at, spent, aggregate_id is not null and not heavy and not has_turn and id <> ` + turnOf + ` as blocked
		from due a
	), queued as (
		update {{schema}}.intents set due_at = null
		where id = any (array(select id from judged where blocked and not spent))
		returning id
	), kept as (
		update {{schema}}.intents i
		set state = 'kept', kept_at = now(), due_at = null, has_turn = false, lapsed = ` + withLapse + `,
			last_failure = case when i.state = 'running' then 'its lease ran out while the handler was running'
				else coalesce(i.last_failure, 'it was stopped every time that it ran') end
		where id = any (array(select id from judged where spent))
		returning i.*
	), claimed as (
		update {{schema}}.intents i
		set (claimed_at, handed_over_at) = (
				select case when ` + isRepeat + ` then i.claimed_at else stamp end, stamp
				from (select ` + nextStamp + ` as stamp offset 0) s),
			state = 'handed_over', has_turn = true, attempts = i.attempts + ` + usedAttempt + `::int, lapsed = ` + withLapse + `,
			-- Repeats thin out, so that they do not swamp a transport that is behind.
			due_at = now() + case when i.state = 'handed_over'
				then least(greatest(now() - i.claimed_at, ` + grace + `), 10 * ` + grace + `) else ` + grace + ` end
		where id = any (array(select id from judged where not blocked and not spent order by due_at limit $3::bigint))
		returning i.*
	)
	select ` + intentColumns + ` from (select * from claimed union all select * from kept) i
	union all
	(select id, '', '', '', '', false, now(), 'queued', 0, 0, null, null, '', null from queued limit 1)`

// maxPasses is how many hand-overs in a row may come to nothing.
const maxPasses = 100

// A pass is one round trip of a resumer.
type pass struct {
	// topics is nil for all topics.
	topics []string
	// freed lists aggregates whose turn has ended.
	freed []string
	// running lists intents that this process has yet to settle.
	running []string
	// patient leaves alone the running intents whose lease has run out.
	patient bool
	// light and heavy are how many claims each lane has room for.
	light, heavy int
	// lookAhead is how many more light rows to look at, for those to be queued.
	lookAhead int
}

// advance makes a pass. It returns the intents that it claimed or kept and, if
// it queued any, an empty one in that state.
func (s *Store) advance(ctx context.Context, c *Config, p pass) (moved []Intent, err error) {
	b := sidepool.NewBatch()
	b.Queue(s.sql(lockScheduleSQL))
	if len(p.freed) > 0 {
		b.Queue(s.sql(promoteSQL), p.freed)
	}
	query := `with ` + ownTopics + advanceSQL
	if p.topics == nil {
		query = `with recursive ` + allTopics + advanceSQL
	}
	lane := func(heavy bool, room, lookAt int) {
		if room > 0 {
			b.Queue(s.sql(query), heavy, p.topics, room, lookAt,
				c.Grace.Seconds(), p.running, c.MaxAttempts, c.MaxConflicts, maxPasses, p.patient).Query(collect(&moved, scanIntent))
		}
	}
	lane(false, p.light, p.light+p.lookAhead)
	lane(true, p.heavy, p.heavy)
	err = s.side.Send(ctx, b)
	return moved, err
}

// stalled returns the aggregates that wait for a promotion which nobody has made.
func (s *Store) stalled(ctx context.Context) (aggregates []string, err error) {
	b := sidepool.NewBatch()
	b.Queue(s.sql(stalledSQL)).Query(collect(&aggregates, pgx.RowTo[string]))
	err = s.side.Send(ctx, b)
	return aggregates, err
}
