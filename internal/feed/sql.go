package feed

import "github.com/pgmill/pgmill/internal/sidepool"

// $3 holds the start time of the server that gave out the rows, and then the time
// at which each was created. width_bucket finds a row's place among the sorted ids.
const fenceSQL = `{{id}} = any($1::bigint[]) and {{claims}} = $2::int
	and ` + sidepool.StartedSQL + ` = ($3::bigint[])[1]
	and {{created}} = ($3::bigint[])[1 + width_bucket({{id}}, $1::bigint[])]`

const (
	// A partitioned table has no file.
	fileSQL = `coalesce(pg_relation_filenode({{oid}}), {{oid}})`

	securedSQL = `row_security_active({{oid}})`

	statusColumns = `select ` + sidepool.ServerColumns + `, ` + fileSQL + `, coalesce(ids::oid, 0), coalesce(pg_relation_filenode(ids), 0),
		coalesce(case when has_sequence_privilege(ids, 'select, usage') then pg_sequence_last_value(ids) end, 0),
		{{now}}, {{paused}}, ` + securedSQL
	statusFrom = ` from (select {{sequence}} as ids offset 0) as id_sequence`

	// Reading the policies costs more than the rest, and few tables have any.
	statusSQL        = statusColumns + `, false` + statusFrom
	securedStatusSQL = statusColumns + `, {{hidden}}` + statusFrom

	createdSQL = `select {{id}}, {{created}} from {{table}} where {{id}} = any($1::bigint[])`

	lockedSQL = `select array(select {{id}} from {{table}} where {{id}} = any($1::bigint[])
		except select * from (select {{id}} from {{table}} where {{id}} = any($1::bigint[]) for update skip locked) as free
		order by 1)`
)

// The clock is read once, and after the snapshot is taken. So a row that was due
// when written is due here, and rows that are due together ripen together.
const (
	withClock = `with clock as materialized (select clock_timestamp() as now) `

	// wanted is false for a row that is not pending, and null for one delayed beyond
	// farAhead. Those give only their ids, so that they leave no gap.
	rowState = `*, case when {{pending}} is not true then false
		when {{holds}} or {{due}} < (select now + {{far}} from clock) then true end as wanted from {{table}}`

	rowArrays = `select (select (date_part('epoch', now) * 1e6)::bigint from clock),
		array_agg({{id}}) filter (where wanted is not true), coalesce(bool_or(wanted is null), false),
		array_agg({{id}}) filter (where wanted), array_agg({{key}}) filter (where wanted),
		array_agg(case when {{due}} > (select now from clock)
			then (date_part('epoch', least({{due}}, (select now from clock) + interval '1 day')) * 1e6)::bigint
			else 0 end) filter (where wanted),
		array_agg({{holds}}) filter (where wanted), array_agg(least({{size}}, 2147483647)::int) filter (where wanted)`
)

// An insert takes its RowExclusiveLock before it draws an id, and keeps it until
// after its rows become visible. So pg_locks lists everyone who could fill a gap.
const scanSQL = withClock + rowArrays + `,
	case when $5::bool then array(
		select virtualtransaction from pg_catalog.pg_locks
		where relation = {{oid}} and mode = 'RowExclusiveLock'
			and database = (select oid from pg_catalog.pg_database where datname = current_database())
		order by 1) end
	from (
		(select ` + rowState + ` where {{id}} > $1::bigint order by {{id}} limit $2::int)
		union all
		select found.* from unnest($3::bigint[], $4::bigint[]) as gap (first_id, last_id),
			lateral (select ` + rowState + ` where {{id}} between gap.first_id and gap.last_id offset 0) as found
	) as state`

const lookSQL = withClock + rowArrays + `, null::text[]
	from (select ` + rowState + ` where {{id}} = any($1::bigint[]) offset 0) as state`

const (
	claimHead = `update {{table}} set {{claim}}
		where {{id}} = any(array(
			select {{id}} from {{table}}
			where {{id}} = any($1::bigint[]) and {{free}} `
	claimTail = `))
		returning {{id}}, {{claims}}, {{created}}, {{columns}}`

	claimSQL         = claimHead + `{{lock}}` + claimTail
	claimUnlockedSQL = claimHead + `for update skip locked` + claimTail

	// Locking before updating costs a sixth more. A feed that has met no other
	// reader does without, and gives up at the first row that turns out locked.
	claimAloneSQL = `update {{table}} set {{claim}}
		where {{id}} = any($1::bigint[]) and {{free}}
		returning {{id}}, {{claims}}, {{created}}, {{columns}}`

	// For an Atomic feed. The lease is named so that all claims take the same arguments.
	readSQL = `select {{id}}, {{claims}}, {{created}}, {{columns}} from {{table}}
		where {{id}} = any($1::bigint[]) and {{free}} and $2::bigint > 0`

	// Among competing feeds, a claim waits its turn and leaves alone the keys
	// that another has begun. Neither is needed for safety: they save claiming
	// rows only to hand them back.
	turnSQL      = `select pg_advisory_xact_lock(hashtext('pgmill.claim'), hashtext($1::text))`
	claimKeysSQL = claimHead + `and {{key}} not in (
		select {{key}} from {{table}} where {{id}} = any($1::bigint[]) and {{pending}} and {{due}} > (select clock_timestamp())) {{lock}}` + claimTail
)

const (
	// A row that is locked is most likely being settled. It is neither renewed nor lost.
	renewSQL = `with renewed as (
		update {{table}} set {{extend}}
		where {{id}} = any(array(select {{id}} from {{table}} where ` + fenceSQL + ` and {{pending}} for update skip locked))
		returning {{id}})
		select array(select {{id}} from renewed), array(select {{id}} from {{table}} where ` + fenceSQL + `), {{now}}`

	endLeaseSQL = `update {{table}} set {{extend}} where ` + fenceSQL + ` and {{pending}} and {{due micros}} <= $5::bigint`
)
