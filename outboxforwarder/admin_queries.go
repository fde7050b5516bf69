package outboxforwarder

import "github.com/pgmill/pgmill/internal/destinations"

var statsSQL = `select count(*) filter (where pending), count(*) filter (where progress @? '$.*.parked'),
		greatest(date_part('epoch', now() - min(greatest(created_at, due_at)) filter (where pending)), 0)
	from (select created_at, due_at, progress,
			coalesce((select bool_or(not coalesce(progress->d.slot ?| array['done', 'parked'], false))
				from {{schema}}.destinations as d where ` + destinations.Wants("d", "outbox") + `), true) as pending
		from {{schema}}.outbox) as o`

// An entry is a row as one destination sees it.
const (
	outboxEntries = `select id, coalesce(d.key, '') as destination,
			case when d.value ? 'parked' then 'parked' when d.value ? 'done' then 'sent' else 'pending' end as state,
			coalesce((d.value->>'parked')::timestamptz, created_at) as at,
			coalesce((d.value->>'attempts')::int, 0) as attempts, coalesce(d.value->>'error', '') as error,
			(d.value->>'claims')::int as claims, service, created_at, topic, headers, payload
		from {{schema}}.outbox left join lateral jsonb_each(progress) as d on true`
	parkedEntries = outboxEntries + ` where progress @? '$.*.parked' and d.value ? 'parked'`
	sentEntries   = `select id, '' as destination, 'sent' as state, sent_at as at, 0 as attempts, '' as error,
			0 as claims, service, created_at, topic, headers, payload
		from {{schema}}.outbox_sent`
	allEntries = sentEntries + ` union all ` + outboxEntries
)

// matching selects the entries that match Filter.args.
func matching(entries string) string {
	return ` from (` + entries + `) as entry
		where ($1::bigint[] is null or id = any($1::bigint[])) and id > $2::bigint
			and ($3::text = '' or headers->>'messageId' = $3::text) and ($4::text = '' or topic = $4::text)
			and ($5::text = '' or destination = $5::text) and strpos(error, $6::text) > 0
			and ($7::timestamptz is null or at >= $7::timestamptz) and ($8::timestamptz is null or at < $8::timestamptz)`
}

// A page never ends between two entries of a row, so that AfterID skips none.
func listSQL(entries string) string {
	return `select id, destination, state, at, attempts, error, created_at, ` + storedColumns + matching(entries) + `
		order by id fetch first ($9::bigint) rows with ties`
}

var (
	// In order of id, like the forwarders.
	lockParkedSQL = `select array(select id from {{schema}}.outbox
		where id in (select id` + matching(parkedEntries) + `) order by id for update)`

	// Only the claims are kept, since the fence must never go back.
	unparkSQL = `update {{schema}}.outbox as o set progress = o.progress || changed.records
		from (select id, jsonb_object_agg(destination, $9::jsonb || jsonb_build_object('claims', claims + 1)) as records` +
		matching(parkedEntries) + ` group by id) as changed
		where o.id = changed.id`

	resendSQL = `insert into {{schema}}.outbox (service, due_at, topic, headers, payload)
		select service, now(), topic, headers, payload` + matching(sentEntries) + ` order by id`
)

var deleteFinishedSQL = `delete from {{schema}}.outbox where id = any($1::bigint[]) and ` + destinations.Finished("outbox")
