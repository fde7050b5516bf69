package sqlroad

// In all statements about a service, $1 is its name.

const insertSQL = `
	insert into {{schema}}.sql_messages (topic, uuid, metadata, payload)
	select topic, uuid, metadata::json, payload
	from unnest($1::text[], $2::text[], $3::text[], $4::bytea[]) with ordinality as m (topic, uuid, metadata, payload, n)
	order by n`

// A new subscription starts at the beginning of the log.
const subscribeSQL = `
	insert into {{schema}}.sql_positions (service, topic)
	select $1::text, topic from unnest($2::text[]) as topic order by topic
	on conflict do nothing`

// The first test keeps waiting replicas from locking the row.
const acquireSQL = `
	insert into {{schema}}.sql_services as s (service, owner, lease_until)
	select $1::text, $2::text, now() + $3::bigint * interval '1 microsecond'
	where not exists (select from {{schema}}.sql_services where service = $1::text and lease_until > now())
	on conflict (service) do update set owner = excluded.owner, lease_until = excluded.lease_until
	where s.lease_until <= now()`

const renewSQL = `
	update {{schema}}.sql_services set lease_until = now() + $3::bigint * interval '1 microsecond'
	where service = $1::text and owner = $2::text`

// Clearing the owner fences any statement of the session that is still on its way.
const releaseSQL = `
	update {{schema}}.sql_services set owner = '', lease_until = '-infinity'
	where service = $1::text and owner = $2::text`

// owned fences a write. Its lock keeps a successor out until that has committed.
const owned = `exists (select from {{schema}}.sql_services where service = $1::text and owner = $2::text for share)`

const positionsSQL = `
	select topic, position, pending from {{schema}}.sql_positions
	where service = $1::text and topic = any($2::text[])`

const saveSQL = `
	update {{schema}}.sql_positions set position = $4::bigint, pending = $5::bigint[]
	where service = $1::text and topic = $3::text and ` + owned

const endSQL = `select coalesce(max("offset"), 0) from {{schema}}.sql_messages`

// readSQL returns the next $5 messages, cut off after $6 bytes, from among the
// offsets $4 and those beyond each topic's position. Another service's replay
// is returned without its content, so that the position moves past it.
const readSQL = `
	with next as (
		select m."offset" from unnest($2::text[], $3::bigint[]) as p (topic, position),
		lateral (
			select "offset" from {{schema}}.sql_messages
			where topic = p.topic and "offset" > p.position order by "offset" limit $5::int) as m
		union select unnest($4::bigint[])
		order by 1 limit $5::int
	), sized as (
		select m.*, coalesce(m.service, $1::text) = $1::text as ours,
			sum(coalesce(octet_length(m.payload), 0)) over (
				order by m."offset" rows between unbounded preceding and 1 preceding) as before
		from next join {{schema}}.sql_messages as m using ("offset")
	)
	select "offset", topic, ours, uuid, coalesce(metadata::text, ''), case when ours then payload end,
		extract(epoch from now() - created_at)::float8
	from sized where coalesce(before, 0) < $6::bigint order by "offset"`

const burySQL = `
	insert into {{schema}}.sql_dead_letters (service, "offset", uuid, payload, metadata, topic, attempts, reason)
	select $1::text, "offset", uuid, payload, metadata, topic, $4::int, $5::text
	from {{schema}}.sql_messages where "offset" = $3::bigint and ` + owned + `
	on conflict (service, "offset") do update set attempts = excluded.attempts, reason = excluded.reason`

// consumedFilter holds for a message that has subscribers, all done with it.
const consumedFilter = `(
	select bool_and(sql_messages."offset" <= p.position and sql_messages."offset" <> all(p.pending))
	from {{schema}}.sql_positions as p where p.topic = sql_messages.topic)`

// shelfQueries say where a shelf's entries are. rows is a from clause with its
// condition, and details are an entry's attempts and reason.
type shelfQueries struct{ rows, details, resend string }

// chosen follows rows, where $2 says all and $3 lists offsets.
const chosen = ` and ($2::bool or "offset" = any($3::bigint[]))`

const deadLetterRows = ` from {{schema}}.sql_dead_letters where service = $1::text`

var deadLetterQueries = shelfQueries{
	rows:    deadLetterRows,
	details: `attempts, reason`,
	resend: `
		with letters as (delete` + deadLetterRows + chosen + ` returning *)
		insert into {{schema}}.sql_messages (topic, service, uuid, metadata, payload)
		select topic, service, uuid, metadata, payload from letters order by "offset"`,
}

// Unrouted messages need no resending: the first service to subscribe gets them.
// They belong to no service, so any name sees them.
var unroutedQueries = shelfQueries{
	rows: ` from {{schema}}.sql_messages as m where $1::text is not null
		and not exists (select from {{schema}}.sql_positions as p where p.topic = m.topic)`,
	details: `0, ''`,
}
