package outboxforwarder

import (
	"strings"

	"github.com/pgmill/pgmill/internal/destinations"
	"github.com/pgmill/pgmill/internal/feed"
	"github.com/pgmill/pgmill/internal/wire"
)

const (
	outboxTable = `{{schema}}.outbox`
	sentTable   = `{{schema}}.outbox_sent`

	insertOneSQL = `insert into {{schema}}.outbox (service, topic, headers, payload) values ({{service}}, $1::text, $2::jsonb, $3::bytea)`

	// A process that freezes in a hand-over must not hold its locks for ever.
	idleLimitSQL = `select set_config('idle_in_transaction_session_timeout', $1::text, true), ` + briefLocks
	// A locked queue or row must not keep a worker from the others.
	briefLocks = `set_config('lock_timeout', '500ms', true)`

	// restSQL leaves the rows of group $3 alone for $4 microseconds: those up to $6,
	// which have just failed, and all others but the outbox's newest $5. Rows that
	// came after an earlier rest began stay outside, unless they have failed too.
	restSQL = `update {{schema}}.destinations as d set rests = (
			select coalesce(jsonb_object_agg(key, value), '{}') from jsonb_each(d.rests)
			where (value->>'until')::timestamptz > now() - interval '1 minute'
		) || jsonb_build_object($3::text, jsonb_build_object(
			'until', clock_timestamp() + $4::bigint * interval '1 microsecond',
			'upTo', case when (d.rests->$3::text->'upTo')::bigint >= $6::bigint then (d.rests->$3::text->'upTo')::bigint
				else greatest($6::bigint, (select id from {{schema}}.outbox order by id desc offset $5::int limit 1)) end))
		where service = $1::text and name = $2::text`
)

var insertManySQL = `insert into {{schema}}.outbox (service, due_at, topic, headers, payload)
	select {{service}}, ` + wire.DueSQL("until", "wait") + `, $1::text, headers, payload
	from unnest($2::jsonb[], $3::bytea[], $4::bigint[], $5::bigint[]) as m (headers, payload, until, wait)`

// Parts of a lane's statements. {{mine}} is the row's progress with the lane's
// destination. Any of it may be damaged, which must fail no statement.
const (
	// A service's lane takes its own rows and those without a service. Where it
	// shares its slot it takes the other's rows too, lest those that both take
	// overtake them, but it leaves them for their own service to delete.
	ownSQL    = `outbox.service in ('', {{service}})`
	sharedSQL = `outbox.service = any(array(select service from {{schema}}.destinations where slot = {{slot}}))
		or exists (select from {{schema}}.destinations where slot = {{slot}} and service = '')`

	// A finished row is still there if a destination was removed, or another
	// service delivered it. It is claimed once more, only to be deleted.
	pendingSQL = `case when {{mine}}->'done' is distinct from 'true' then {{takes}} else {{finished}} end`

	// An earlier version also ended the trying after repeated failures. Without the
	// mark, only a row that was parked by its first is known to have failed for good.
	dueSQL = `case
		when {{mine}}->>'due' = 'infinity' and ({{mine}}->'permanent' is not null or {{mine}}->'failures' = '1') then 'infinity'
		when {{resting}} then clock_timestamp() + interval '500 milliseconds'
		when {{mine}}->'due' is null then coalesce(due_at, '-infinity')
		else coalesce(nullif({{schema}}.time_or_null({{mine}}->>'due'), 'infinity'), '-infinity') end`
	holdsSQL = `{{mine}}->'due' is not null or {{resting}}`
	// A group's name is as in group.name.
	restingSQL = `coalesce(((select {{schema}}.outbox_rests({{slot}}))
			->(case when {{mine}}->'failures' is null then '` + firstTries + `' else '` + retries + `' end || topic))::bigint >= id
		and coalesce(due_at, '-infinity') <= now(), false)`

	createdSQL = `(case when isfinite(created_at) then created_at else 'epoch' end)`
	columnsSQL = storedColumns + `, ` + createdSQL + `, due_at is not null,
		date_part('epoch', statement_timestamp() - greatest(` + createdSQL + `, least(due_at, now()))),
		case when {{mine}} ?| array['done', 'failures'] then {{mine}}::text else '' end`
)

// laneSQL is the statements of one destination. Most take the fence of a
// feed.Group first, and raise the claims, so that a row is settled only once.
type laneSQL struct {
	table feed.Table
	// lock takes a list of ids, and locks the rows in order.
	lock string
	// An ack is mark followed by remove. The first notes the delivery in the rows
	// that still wait for others, and the second deletes what it left. When two
	// lanes ack a row at once, the later mark waits, and then sees the earlier.
	mark, remove string
	// postpone takes the wait in microseconds, which never ends if it is negative,
	// and an object to merge into the progress. park does the same.
	postpone, park string
}

// newLaneSQL returns the statements for a destination's slot. taps are the slots
// of the forwarder's best-effort destinations, which get to see each row.
func (f *Forwarder) newLaneSQL(d *destination, slot string, taps []string) laneSQL {
	c := f.config
	own, takes := `true`, `true`
	if c.Service != "" {
		own, takes = ownSQL, ownSQL+` or `+sharedSQL
	}
	finished := func(progress string) string {
		return `(` + own + ` and ` + progress + ` @> (` + destinations.Needs("outbox") + `) and ` + progress + ` @> ` + allDone(taps...) + `
			and not ` + progress + ` @? '$.*.parked')`
	}
	resting := restingSQL
	if d.BestEffort {
		resting = `false`
	}
	parts := strings.NewReplacer("{{takes}}", takes, "{{finished}}", finished("progress"), "{{resting}}", resting)
	names := strings.NewReplacer("{{mine}}", `(progress->`+literal(slot)+`)`, "{{slot}}", literal(slot), "{{service}}", literal(c.Service))
	expand := func(query string) string { return f.schema.SQL(names.Replace(parts.Replace(query))) }

	progress, claims := destinations.Progress("outbox"), destinations.Count(`{{mine}}->'claims'`)
	set := func(entry string) string { return progress + ` || jsonb_build_object({{slot}}, ` + entry + `)` }
	merge := func(object string) string { return set(destinations.Object(`{{mine}}`) + ` || ` + object) }

	t := feed.Table{
		Name: expand(outboxTable), ID: "id", Key: feed.KeyIn(c.KeyHeader), Created: "created_at", Shared: len(c.Destinations) > 1,
		Pending: expand(pendingSQL), Due: expand(dueSQL), Holds: expand(holdsSQL), Claims: expand(claims), Columns: expand(columnsSQL),
		Size: `octet_length(payload) + ` + feed.SizeOf("headers"),
		// Nearly every claim is a row's first, whose progress is built once for all.
		Claim: expand(`progress = case when progress is null
			then (select jsonb_build_object({{slot}}, jsonb_build_object('due', {{until}}, 'claims', 1)))
			else ` + merge(`jsonb_build_object('due', {{until}}, 'claims', `+claims+` + 1)`) + ` end`),
		Extend: expand(`progress = ` + merge(`jsonb_build_object('due', {{until}})`)),
	}
	if !d.BestEffort {
		t.Paused = f.schema.Paused("destination", `any(array[`+literal(d.Name)+`, `+literal(destinations.Label(c.Service, d.Name))+`])`)
	}

	update := func(value string) string {
		return expand(`update {{schema}}.outbox set progress = `+value+` where `) + t.Fence()
	}
	const putOff = `$5::jsonb || jsonb_build_object('claims', $2::int + 1, 'settled', $2::int + 1,
		'due', case when $4::bigint < 0 then 'infinity' else clock_timestamp() + $4::bigint * interval '1 microsecond' end)`
	remove := expand(`delete from {{schema}}.outbox where `) + t.Fence()
	if c.Retention > 0 {
		remove = `with gone as (` + remove + expand(` returning *)
			insert into {{schema}}.outbox_sent (id, created_at, service, topic, headers, payload)
			select id, created_at, service, topic, headers, payload from gone`)
	}
	return laneSQL{
		table: t, remove: remove,
		lock: expand(`select count(*) from (select from {{schema}}.outbox where id = any($1::bigint[]) order by id for update) as locked`),
		mark: update(set(`jsonb_build_object('done', true, 'claims', $2::int + 1)`)) +
			expand(` and `+finished(`(`+progress+` || `+allDone(slot)+`)`)+` is not true`),
		postpone: update(merge(putOff)),
		park:     update(set(`jsonb_build_object('parked', now()) || ` + destinations.Object(`{{mine}}`) + ` || ` + putOff)),
	}
}

// literal quotes a name that has been validated, and so needs no escaping.
func literal(name string) string { return `'` + name + `'` }

// allDone is the progress of a row that has reached these slots.
func allDone(slots ...string) string {
	entries := make([]string, len(slots))
	for i, slot := range slots {
		entries[i] = `"` + slot + `": {"done": true}`
	}
	return `'{` + strings.Join(entries, ", ") + `}'::jsonb`
}
