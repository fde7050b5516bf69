package sqllog

import (
	"github.com/pgmill/pgmill/internal/queue"
	"github.com/pgmill/pgmill/internal/wire"
)

// {{schema}} is the log's schema and {{queue}} the queue's. In all statements
// about a service, $1 is its name.

var insertSQL = `
	insert into {{schema}}.sql_messages (topic, uuid, metadata, payload, due_at)
	select topic, uuid, metadata::json, payload, ` + wire.DueSQL("until", "wait") + `
	from unnest($1::text[], $2::text[], $3::text[], $4::bytea[], $5::bigint[], $6::bigint[])
		with ordinality as m (topic, uuid, metadata, payload, until, wait, n)
	order by n`

// lockSQL has a service's replicas take turns with its positions. Unlike a row
// lock it writes nothing, so a look that finds no message costs no commit.
const lockSQL = `select pg_advisory_xact_lock(hashtextextended('pgmill.sql_positions.{{schema}}.' || $1::text, 0))`

// A copy that a crash undoes is made again, and whatever follows from it is
// later in the write-ahead log. So nobody has to wait for the disk.
const lazyCommitSQL = `select set_config('synchronous_commit', 'off', true)`

const endSQL = `select coalesce((select "offset" from {{schema}}.sql_messages order by "offset" desc limit 1), 0)`

// No query of one topic says "topic =" and orders by offset. Where one topic is busy,
// Postgres would then walk the whole log in search of a quiet one.

// subscribed is the copy_until of a topic that the service has not dropped.
const subscribed = `9223372036854775807`

// A new subscription starts at the beginning of the log.
const subscribeSQL = `
	insert into {{schema}}.sql_positions (service, topic)
	select $1::text, topic from unnest($2::text[]) as topic order by topic
	on conflict do nothing`

// The position stays, so that a handler that returns goes on where it left off.
const unsubscribeSQL = `
	update {{schema}}.sql_positions as p set copy_until = greatest(position, (
		select "offset" from {{schema}}.sql_messages where topic between p.topic and p.topic order by topic desc, "offset" desc limit 1))
	where service = $1::text and topic = any($2::text[]) and copy_until = ` + subscribed

// headers are a row's metadata with its id, whoever wrote it.
const headers = `{{schema}}.sql_headers(m.metadata) || jsonb_strip_nulls(jsonb_build_object('` + wire.MessageID + `', nullif(m.uuid, '')))`

// enqueue adds the rows of a preceding query, chosen (topic, "offset", dropped), to the
// queue. A row of a dropped topic keeps its time, which is from when it was wanted.
const enqueue = `
	insert into {{queue}}.queue (service, enqueued_at, vt, topic, headers, message)
	select $1::text, at, greatest(at, coalesce(due_at, {{schema}}.sql_due(headers ->> '` + wire.DelayedUntil + `'))), topic, headers, coalesce(payload, '')
	from (
		select m.*, case when chosen.dropped then m.created_at else now() end as at, ` + headers + ` as headers
		from chosen, lateral (select * from {{schema}}.sql_messages where topic = chosen.topic and "offset" = chosen."offset" offset 0) as m
		where coalesce(m.service, $1::text) = $1::text order by m."offset" offset 0) as m`

// copySQL moves past the next $2 messages, cut off after $3 bytes, and returns how
// many it found and passed. It reads all of the service's topics, also those that
// this replica has no handler for, so that order holds across them.
const copySQL = `
	with next as (
		select m.*, p.copy_until < ` + subscribed + ` as dropped from {{schema}}.sql_positions as p, lateral (
			select "offset", topic, octet_length(payload) as size from {{schema}}.sql_messages
			where (topic, "offset") > (p.topic, p.position) and topic <= p.topic order by topic, "offset" limit $2::int) as m
		where p.service = $1::text and p.position < p.copy_until and m."offset" <= p.copy_until order by m."offset" limit $2::int
	), chosen as (
		select * from (select *, sum(size) over (order by "offset" rows between unbounded preceding and 1 preceding) as before from next) as sized
		where coalesce(before, 0) < $3::bigint
	), copied as (` + enqueue + `
	), moved as (
		update {{schema}}.sql_positions as p set position = reached."offset"
		from (select topic, max("offset") as "offset" from chosen group by topic) as reached
		where p.service = $1::text and p.topic = reached.topic)
	select (select count(*) from next), count(*) from chosen`

// Before the queue, one replica read the log under a lease, with its position in
// memory. takeOverSQL takes that lease for good as soon as it is free, when the
// position has been saved.
const takeOverSQL = `
	insert into {{schema}}.sql_services as s (service, owner, lease_until) values ($1::text, '', 'infinity')
	on conflict (service) do update set owner = '', lease_until = 'infinity' where s.lease_until <= now()`

const takenOver = `exists (select from {{schema}}.sql_services where service = $1::text and lease_until = 'infinity')`

// beginSQL starts the copying of the topics $2, with the offsets that are pending.
const beginSQL = `
	with ours as (
		select topic, pending from {{schema}}.sql_positions where service = $1::text and topic = any($2::text[]) and ` + takenOver + `
	), chosen as (
		select distinct topic, unnest(pending) as "offset", false as dropped from ours
	), copied as (` + enqueue + `)
	update {{schema}}.sql_positions as p set pending = '{}', copy_until = ` + subscribed + `
	from ours where p.service = $1::text and p.topic = ours.topic`

const moveDeadLettersSQL = `
	with letters as (
		delete from {{schema}}.sql_dead_letters where service = $1::text and "offset" = any(array(
			select "offset" from {{schema}}.sql_dead_letters where service = $1::text order by created_at, "offset" limit $2::int))
		returning *)
	insert into {{queue}}.queue_archive (service, enqueued_at, archived_at, vt, read_ct, topic, headers, message)
	select service, created_at, created_at, created_at, attempts, topic,
		` + headers + ` || jsonb_build_object('` + queue.ReasonHeader + `', reason, '` + queue.AttemptsHeader + `', attempts::text),
		coalesce(payload, '')
	from letters as m order by created_at, "offset"`

// wanters are the positions of the services that want a row of sql_messages.
const wanters = ` from {{schema}}.sql_positions as p
	where p.topic = sql_messages.topic and sql_messages."offset" <= coalesce(p.copy_until, sql_messages."offset")`

// copiedByAll holds for a message that was wanted, and is no longer needed.
const copiedByAll = `(select bool_and(sql_messages."offset" <= p.position and sql_messages."offset" <> all(p.pending))` + wanters + `)`

const unroutedRows = ` from {{schema}}.sql_messages where not exists (select` + wanters + `)`
