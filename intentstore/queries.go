package intentstore

// Parts of queries, all about a row of intents called i.
const (
	lastHandOver = `greatest(i.handed_over_at, (select r.renewed_at from {{schema}}.intent_renewals r where r.id = i.id and r.seq = i.seq))`
	// Stamps are compared, so one must move on even if the clock has not.
	nextStamp = `greatest(clock_timestamp(), ` + lastHandOver + ` + interval '1 millisecond')`
	isOpen    = `i.state in ('pending', 'handed_over', 'running')`
	stateName = `case when i.due_at is null and i.state in ('pending', 'retrying') then 'queued' else i.state end`

	intentColumns = `i.id, i.topic, i.payload, i.metadata::text, coalesce(i.aggregate_id, ''), i.heavy, i.recorded_at,
		` + stateName + `, i.attempts, i.conflicts, i.claimed_at, ` + lastHandOver + `, coalesce(i.last_failure, ''), i.kept_at`
)

const dueSQL = `
	select ` + intentColumns + ` from {{schema}}.intents i
	where i.kept_at is null and greatest(i.recorded_at, ` + lastHandOver + `) <= now() - make_interval(secs => $1::float8)
	order by i.recorded_at, i.id limit $2::bigint`

// Locking in order first keeps two batches from deadlocking, and lets claimSQL
// compare with what the winner wrote.
const lockSQL = `select 1 from {{schema}}.intents where id = any ($1::text[]) order by id for update`

const claimSQL = `
	update {{schema}}.intents i
	set (claimed_at, handed_over_at) = (select stamp, stamp from (select ` + nextStamp + ` as stamp offset 0) s),
		state = 'handed_over', attempts = i.attempts + 1
	from unnest($1::text[], $2::text[]) as c (id, expected)
	where i.id = c.id and i.kept_at is null and ` + lastHandOver + ` is not distinct from c.expected::timestamptz
	returning i.id, i.claimed_at`

const takeOverSQL = `select attempt, conflict_count, waited from {{schema}}.take_over_intent($1::text, $2::text::timestamptz, $3::bigint)`

const renewSQL = `
	insert into {{schema}}.intent_renewals (id, seq, renewed_at)
	select distinct on (i.id) i.id, i.seq, ` + nextStamp + `
	from unnest($1::text[], $2::text[]) as h (id, stamp)
	join {{schema}}.intents i on i.id = h.id and i.claimed_at is not distinct from h.stamp::timestamptz and ` + isOpen + `
	order by i.id
	on conflict (id) do update set seq = excluded.seq, renewed_at = excluded.renewed_at
	returning id, (select i.claimed_at from {{schema}}.intents i where i.id = intent_renewals.id)`

const forgetRenewalsSQL = `
	delete from {{schema}}.intent_renewals where id = any (array(
		select r.id from {{schema}}.intent_renewals r
		where (select true from {{schema}}.intents i where i.id = r.id) is null
		for update skip locked))`

const completeSQL = `
	delete from {{schema}}.intents i
	where i.id = $1::text and i.claimed_at is not distinct from $2::text::timestamptz and ` + isOpen

// passDelay grows slowly at first, while handlers that share a queue each get
// their chance, and adds up to about five minutes at maxPasses.
const passDelay = `(i.passes + 1) ^ 2 * interval '1 millisecond'`

// The bound is compared here, since excuseSQL may have given an attempt back
// while this one ran. An intent that is kept for another reason stays kept.
const endSQL = `
	update {{schema}}.intents i
	set (state, kept_at, has_turn, due_at) = (
			select case when keep then 'kept' else 'retrying' end, case when keep then now() end, i.has_turn and not keep,
				case when o.pass then now() + ` + passDelay + ` when not keep then now() + make_interval(secs => o.delay) end
			from (select o.keep or o.bound between 1 and i.attempts) as k (keep)),
		attempts = greatest(i.attempts - o.give_back::int, 0),
		conflicts = i.conflicts + o.conflict::int,
		passes = case when o.pass then i.passes + 1 else 0 end,
		last_failure = coalesce(o.failure, i.last_failure),
		lapsed = case when not o.keep then i.lapsed end
	from (values ($3::text, $4::boolean, $5::boolean, $6::boolean, $7::boolean, $8::bigint, $9::float8))
		as o (failure, give_back, conflict, pass, keep, bound, delay)
	where i.id = $1::text and i.claimed_at is not distinct from $2::text::timestamptz
		and (` + isOpen + ` or o.keep and o.failure is null and i.state = 'retrying')
		and ($10::bigint is null or i.state <> 'running' or i.taken_by = $10::bigint)
	returning i.kept_at is not null`

// excuseSQL gives back the attempt that a claim used by lapsing, once, and resumes
// an intent that was kept at its bound. It leaves the current claim as it is.
const excuseSQL = `
	update {{schema}}.intents i
	set lapsed = array_remove(i.lapsed, $2::text::timestamptz), attempts = greatest(i.attempts - 1, 0), passes = i.passes + 1,
		state = case when i.kept_at is null then i.state else 'retrying' end,
		due_at = case when i.kept_at is null then i.due_at else now() end, kept_at = null
	where i.id = $1::text and $2::text::timestamptz = any (i.lapsed)`

// The stamp stays, so a copy of the hand-over that is under way can still be taken over.
const postponeSQL = `
	update {{schema}}.intents i
	set state = 'pending', passes = i.passes + $4::boolean::int, last_failure = coalesce($3::text, i.last_failure),
		due_at = now() + case when $4::boolean then ` + passDelay + ` else make_interval(secs => $5::float8) end
	where i.id = (select id from {{schema}}.intents
		where id = $1::text and claimed_at = $2::text::timestamptz and state = 'handed_over' for update skip locked)`

const matchesFilter = `
	($1::text = '' or ` + stateName + ` = $1::text) and ($2::text = '' or i.topic = $2::text)
	and ($3::text = '' or i.aggregate_id = $3::text) and ($4::text[] is null or i.id = any ($4::text[]))`

const listSQL = `select ` + intentColumns + ` from {{schema}}.intents i where ` + matchesFilter + `
	order by i.recorded_at, i.id limit $5::bigint offset $6::bigint`

const countSQL = `
	select ` + stateName + `, count(*), extract(epoch from now() - min(i.recorded_at))::float8
	from {{schema}}.intents i where ` + matchesFilter + ` group by 1`
