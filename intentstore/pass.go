package intentstore

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/intents"
	"github.com/pgmill/pgmill/internal/sidepool"
)

// One resumer at a time decides whose turn it is. A pass need not wait for the
// disk: if a crash undoes it, its claims fail their fence and are made again.
const lockPassSQL = `
	select pg_advisory_xact_lock(hashtextextended('pgmill.intents.{{schema}}', 0)), set_config('synchronous_commit', 'off', true)`

// turnOf is the id of the command whose turn it is in the aggregate of row a.
var turnOf = intents.TurnOf("a.aggregate_id", "a.service")

// lockedAs follows a row that has an intent's id, and joins that intent as i unless
// someone has locked it, for a pass waits for no row. The limit keeps the planner
// from reading all of a partial index that it believes to be empty.
func lockedAs(id string) string {
	return `cross join lateral (select * from {{schema}}.intents where id = ` + id + ` limit 1 for update skip locked) i`
}

// promoteSQL makes the next command of each aggregate due: the first of all, and the
// first for service $2. A row that it skips is found by stalledSQL.
var promoteSQL = `
	update {{schema}}.intents set due_at = now() where id = any (array(
		select i.id from (
			select ` + turnOf + ` from (
				select * from unnest($1::text[]) as aggregate_id, (select '' union select $2::text) as line (service)) a
			offset 0) as next (id) ` + lockedAs("next.id") + `
		where i.due_at is null and i.kept_at is null))`

// stalledSQL finds aggregates whose next command for service $1 is still queued, as when a
// process died between a completion and promoteSQL. It reads one row of each.
var stalledSQL = `
	with recursive waiting (aggregate_id) as (
		select ''::text collate "C"
		union all
		select (select aggregate_id from {{schema}}.intents
			where aggregate_id > w.aggregate_id and due_at is null and kept_at is null order by aggregate_id limit 1)
		from waiting w where w.aggregate_id is not null
	)
	select aggregate_id from (select aggregate_id, $1::text as service from waiting) a
	where (select due_at is null from {{schema}}.intents where id = ` + turnOf + `)`

// The statements that use these take the grace as $1, pass.running as $2 and
// pass.patient as $3.
const (
	grace = `make_interval(secs => $1::float8)`
	isDue = `i.due_at <= now() and (i.state in ('pending', 'retrying')
		or ` + lastHandOver + ` <= now() - ` + grace + ` and i.id <> all ($2::text[])
			and not (i.state = 'running' and $3::boolean))`
)

// startedSQL starts the period of slots whose handlers are known to have begun.
const startedSQL = `
	update {{schema}}.intent_slots set started_at = least(started_at, clock_timestamp())
	where ctid = any (array(
		select (select ctid from {{schema}}.intent_slots where id = h.id and claimed_at = h.stamp::timestamptz for update skip locked)
		from unnest($1::text[], $2::text[]) as h (id, stamp)))`

// endSlotsSQL ends the slots of claims that are over or have lapsed. A lapsed one
// goes to the front of its topic, so that it is the one to get its slot back.
var endSlotsSQL = `
	with ended as (
		update {{schema}}.intent_slots set ended = true, started_at = least(started_at, clock_timestamp())
		where ctid = any (array(
			select s.ctid from {{schema}}.intent_slots s
			where not s.ended and (
				select true from {{schema}}.intents i
				where i.id = s.id and i.claimed_at = s.claimed_at and i.state in ('handed_over', 'running') and (` + isDue + `) is not true
			) is null
			for update skip locked))
		returning id
	)
	update {{schema}}.intents set due_at = least(due_at, recorded_at) where id = any (array(
		select i.id from ended ` + lockedAs("ended.id") + ` where i.state in ('handed_over', 'running') and ` + isDue + `))`

// makeHeavySQL marks the commands of topics $4 that service $5 may run. They were
// dispatched by a process that does not know them to be heavy.
const makeHeavySQL = `
	update {{schema}}.intents set heavy = true where id = any (array(
		select i.id from {{schema}}.intents i
		where not i.heavy and i.topic = any ($4::text[]) and i.service in ('', $5::text) and ` + isDue + `
		limit 1000 for update skip locked))
	returning coalesce(aggregate_id, '')`

const (
	ownTopics = `with topics (topic) as (select unnest($5::text[]) collate "C")`
	allTopics = `with recursive topics (topic) as (
		select ''::text collate "C" where $5::text[] is null
		union all
		select (select topic from {{schema}}.intents where heavy = $4::boolean and topic > t.topic and due_at is not null order by topic limit 1)
		from topics t where t.topic is not null)`

	// An attempt is used if its handler began, unless the database went down under it.
	usedAttempt = `(i.state = 'retrying' or i.state = 'running' and i.handed_over_at > pg_postmaster_start_time())`
	withLapse   = `case when i.state = 'running' and ` + usedAttempt + ` then i.lapsed || i.claimed_at else i.lapsed end`
	// A hand-over that nobody took is repeated under the same stamp. Under a new
	// one, nothing would ever run behind a transport that lags by more than the grace.
	isRepeat = `(i.state in ('pending', 'handed_over') and i.claimed_at is not null)`
)

// advanceSQL follows ownTopics or allTopics. It looks at the longest-due rows of
// lane $4: the $6 that there is room for and $7 more. It queues those whose turn
// it is not, keeps those past a bound, and claims what the room and each topic's
// limits allow. Queued rows leave the index that it reads, so a backlog behind
// one aggregate is looked at once.
func (s *Store) advanceSQL() string {
	return `,
	open as materialized (
		select t.topic, line.service, ` + intents.Allowance("t.topic") + ` as allowance
		from topics t, (select '' union select $11::text) as line (service)
		where (select true from {{schema}}.intents i
				where i.heavy = $4::boolean and i.topic = t.topic and i.service = line.service and i.due_at <= now() limit 1)
			and not ` + s.schema.Paused("command", "t.topic") + `
	), candidates as materialized (
		select d.id, open.allowance from open cross join lateral (
			select i.id, i.due_at from {{schema}}.intents i
			where i.heavy = $4::boolean and i.topic = open.topic and i.service = open.service and ` + isDue + `
			order by i.due_at limit case when open.allowance <= 0 then 0 else least(open.allowance, $6::bigint) + $7::bigint end) d
		order by d.due_at limit $6::bigint + $7::bigint
	), due as materialized (
		select i.id, i.topic, i.due_at, i.aggregate_id, i.service, i.heavy, i.has_turn, c.allowance,
			i.passes >= $10::bigint or ` + usedAttempt + ` and (i.conflicts >= $9::bigint
				or i.attempts >= coalesce((select max(h.max_attempts) from ` + intents.Policies("i.topic") + `), $8::bigint)) as spent
		from candidates c ` + lockedAs("c.id") + `
		where ` + isDue + `
	), judged as materialized (
		select id, topic, due_at, allowance, spent,
			aggregate_id is not null and not heavy and not has_turn and id <> ` + turnOf + ` as blocked
		from due a
	), chosen as materialized (
		select id, allowance from (
			select *, row_number() over (partition by topic order by due_at) as place from judged where not blocked and not spent) j
		where allowance is null or place <= allowance
		order by due_at limit $6::bigint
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
		where id = any (array(select id from chosen))
		returning i.*
	), slots as (
		insert into {{schema}}.intent_slots (id, claimed_at, topic)
		select id, claimed_at, topic from claimed where id = any (array(select id from chosen where allowance is not null))
		on conflict (id, claimed_at) do update set ended = false, started_at = default
	)
	select ` + intentColumns + `, i.passes::bigint, 0::bigint, 0::bigint from (select * from claimed union all select * from kept) i
	union all
	select '', '', '', '', '', false, now(), '', 0, 0, null, null, '', null, 0,
		(select count(*) from queued), (select count(*) from candidates) - (select count(*) from due)`
}

// maxPasses is how many hand-overs in a row may come to nothing.
const maxPasses = 100

// A pass is one round trip of a resumer.
type pass struct {
	// topics is nil for all topics.
	topics []string
	// heavyTopics are those of them that the light lane leaves alone.
	heavyTopics []string
	// freed lists aggregates whose turn has ended.
	freed []string
	// started lists hand-overs under a rate whose handlers have begun.
	started []HandOver
	// running lists intents that this process has yet to settle.
	running []string
	// patient leaves alone the running intents whose lease has run out.
	patient bool
	// light and heavy are how many claims each lane has room for.
	light, heavy int
	// lookAhead is how many more rows to look at, for those that are blocked or locked.
	lookAhead int
	// polling asks whether any timer is due, and marks the commands of heavyTopics.
	polling bool
}

// A passResult is what a pass did and saw.
type passResult struct {
	claimed, kept []Intent
	// unwanted lists the claims that have just passed unwantedPasses.
	unwanted []Intent
	// freed lists the aggregates of the commands that it has made heavy.
	freed []string
	// queued counts the rows that were moved aside, and locked those that were skipped.
	queued, locked int
	timersDue      bool
}

// advance makes a pass.
func (s *Store) advance(ctx context.Context, c *Config, p pass) (result passResult, err error) {
	b := sidepool.NewBatch()
	b.Queue(s.sql(lockPassSQL))
	if len(p.freed) > 0 {
		b.Queue(s.sql(promoteSQL), p.freed, c.Service)
	}
	if len(p.started) > 0 {
		ids, stamps := columns(p.started)
		b.Queue(s.sql(startedSQL), ids, stamps)
	}
	leases := []any{c.Grace.Seconds(), p.running, p.patient}
	if p.light+p.heavy > 0 {
		b.Queue(s.sql(endSlotsSQL), leases...)
	}
	if p.polling && len(p.heavyTopics) > 0 {
		b.Queue(s.sql(makeHeavySQL), slices.Concat(leases, []any{p.heavyTopics, c.Service})...).Query(collect(&result.freed, pgx.RowTo[string]))
	}
	topics := ownTopics
	if p.topics == nil {
		topics = allTopics
	}
	query := s.rendered.Get(topics, func() string { return s.schema.SQL(topics + s.advanceSQL()) })
	lane := func(heavy bool, room int, of []string) {
		if room > 0 {
			args := slices.Concat(leases, []any{heavy, of, room, p.lookAhead, c.MaxAttempts, c.MaxConflicts, maxPasses, c.Service})
			b.Queue(query, args...).Query(result.read)
		}
	}
	lane(false, p.light, slices.DeleteFunc(slices.Clone(p.topics), func(topic string) bool { return slices.Contains(p.heavyTopics, topic) }))
	lane(true, p.heavy, p.topics)
	if p.polling {
		b.Queue(s.sql(timersDueSQL)).QueryRow(sidepool.Into(&result.timersDue))
	}
	err = s.send(ctx, b)
	return result, err
}

// read takes in the rows of advanceSQL.
func (r *passResult) read(rows pgx.Rows) error {
	for rows.Next() {
		var passes, queued, locked int
		i, err := scanIntentAnd(rows, &passes, &queued, &locked)
		if err != nil {
			return err
		}
		r.queued, r.locked = r.queued+queued, r.locked+locked
		switch i.State {
		case Kept:
			r.kept = append(r.kept, i)
		case HandedOver:
			r.claimed = append(r.claimed, i)
			if passes == unwantedPasses && i.LastFailure == errNoHandler.Error() {
				r.unwanted = append(r.unwanted, i)
			}
		default:
		}
	}
	return rows.Err()
}

// stalled returns the aggregates that wait for a promotion which nobody has made.
func (s *Store) stalled(ctx context.Context, service string) (aggregates []string, err error) {
	b := sidepool.NewBatch()
	b.Queue(s.sql(stalledSQL), service).Query(collect(&aggregates, pgx.RowTo[string]))
	err = s.send(ctx, b)
	return aggregates, err
}
