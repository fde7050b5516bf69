package rabbitmq

// A line is what one service has waiting for one exchange.

const keepSQL = `
	insert into {{schema}}.amqp_unrouted (service, broker, exchange, topic, key_hash, headers, message, enqueued_at)
	values ($1::text, $2::text, $3::text, $4::text, $5::bigint, $6::jsonb, coalesce($7::bytea, ''), coalesce($8::timestamptz, now()))`

// lines steps from the first row of one line to that of the next, and so costs the
// same however long they are.
const lines = `
	with recursive line as (
		(select service, exchange, msg_id, topic, broker from {{schema}}.amqp_unrouted
		where reason is null order by service, exchange, msg_id limit 1)
		union all
		select next.* from line, lateral (
			select service, exchange, msg_id, topic, broker from {{schema}}.amqp_unrouted
			where reason is null and (service, exchange) > (line.service, line.exchange)
			order by service, exchange, msg_id limit 1) as next)`

// aheadSQL returns whether service $1 has any line, and whether one must go before
// messages to the exchanges $2 with the keys $3. It asks for one key at a time and
// not for a row's reason, which leaves Postgres no plan but to look the key up.
const aheadSQL = lines + `
	select count(*) > 0, coalesce(bool_or(exchange = any($2::text[]) or (
		select true from unnest($3::bigint[]) as key, lateral (
			select from {{schema}}.amqp_unrouted
			where service = line.service and exchange = line.exchange and key_hash = key limit 1) as u limit 1)), false)
	from line where service = $1::text`

// linesSQL returns the lines of service $1, oldest first. It adds those of other
// services for its own topics $3 on its own broker $2, whose publishers may be down.
const linesSQL = lines + `
	select service, exchange, msg_id from line where service = $1::text or broker = $2::text and topic = any($3::text[]) order by msg_id`

// nextSQL returns the oldest $4 rows below id $3 of some lines, cut off after $5 bytes.
// It locks them, since a row that could not be deleted would be sent again and again.
// Given "exchange =", Postgres would walk a long line in search of a short one.
const nextSQL = `
	select msg_id, exchange, topic, headers::text, message from (
		select *, sum(octet_length(message)) over (order by msg_id rows between unbounded preceding and 1 preceding) as before
		from unnest($1::text[], $2::text[]) as line (publisher, target), lateral (
			select * from {{schema}}.amqp_unrouted
			where service = publisher and exchange between target and target and reason is null
			order by exchange, msg_id limit $4::int for update nowait) as u
		where msg_id < $3::bigint order by msg_id limit $4::int) as sized
	where coalesce(before, 0) < $5::bigint order by msg_id`

const sentSQL = `delete from {{schema}}.amqp_unrouted where msg_id = any($1::bigint[])`

// lazyCommitSQL is for a transaction that has only locked rows.
const lazyCommitSQL = `select set_config('synchronous_commit', 'off', true)`

const refusedSQL = `update {{schema}}.amqp_unrouted set reason = $2::text where msg_id = $1::bigint`

// lockSQL lets one transaction at a time do the job $1 while it talks to the broker.
// One whose process has frozen for $2 milliseconds is ended.
const lockSQL = `
	select set_config('idle_in_transaction_session_timeout', $2::bigint::text, true),
		pg_advisory_xact_lock(hashtextextended('pgmill.amqp.{{schema}}.' || $1::text, 0))`

const deadLetterSQL = `
	insert into {{schema}}.queue_archive (service, enqueued_at, archived_at, vt, read_ct, topic, headers, message)
	select $1::text, at, at, at, 0, $2::text, $3::jsonb, coalesce($4::bytea, '') from coalesce($5::timestamptz, now()) as at`
