package outboxforwarder

import (
	"encoding/json"
	"strings"

	"github.com/pgmill/pgmill/internal/feed"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/wire"
)

const (
	outboxTable = `{{schema}}.outbox`
	sentTable   = `{{schema}}.outbox_sent`

	insertOneSQL = `insert into {{schema}}.outbox (topic, headers, payload) values ($1::text, $2::jsonb, $3::bytea)`

	// A process that freezes in a hand-over must not hold its locks for ever.
	idleLimitSQL = `select set_config('idle_in_transaction_session_timeout', $1::text, true)`
)

var insertManySQL = `insert into {{schema}}.outbox (due_at, topic, headers, payload)
	select ` + wire.DueSQL("until", "wait") + `, $1::text, headers, payload
	from unnest($2::jsonb[], $3::bytea[], $4::bigint[], $5::bigint[]) as m (headers, payload, until, wait)`

// laneSQL is the statements of one destination. All but lock take the fence of
// a feed.Group first.
type laneSQL struct {
	table feed.Table
	// lock takes all of a transaction's rows, in order of id.
	lock string
	// ack takes the time at which the newest row was created, and returns how many matched.
	ack string
	// postpone takes the wait in microseconds, and an object to merge into the progress.
	postpone string
	// park takes the same. A negative wait never ends.
	park string
}

// newLaneSQL returns the statements for the destination called name, one of all.
func newLaneSQL(s schema.Schema, name string, all []string, keyHeader string, keep bool) laneSQL {
	// Every row that a forwarder has touched lists all destinations, so that Admin
	// can tell without any configuration whether it is finished.
	fresh, others, everyone := map[string]any{}, map[string]any{}, map[string]any{}
	for _, other := range all {
		fresh[other], everyone[other] = struct{}{}, map[string]bool{"done": true}
		if other != name {
			others[other] = everyone[other]
		}
	}
	// The names are validated, so they need no escaping.
	expand := strings.NewReplacer(
		"{{mine}}", `(progress->'`+name+`')`, "{{name}}", `'`+name+`'`,
		"{{fresh}}", jsonLiteral(fresh), "{{others}}", jsonLiteral(others), "{{everyone}}", jsonLiteral(everyone),
		// A row stays while it is parked for a destination that is no longer listed.
		"{{unparked}}", `(progress is null or not (progress - '`+name+`') @? '$.*.parked')`,
		// A row that was only read has no progress yet.
		"{{listed}}", `(`+jsonLiteral(fresh)+` || coalesce(progress, '{}'))`,
	).Replace
	const claims = `coalesce(({{mine}}->'claims')::int, 0)`
	merge := func(object string) string {
		return expand(`progress = jsonb_set({{listed}}, array[{{name}}], coalesce({{mine}}, '{}') || ` + object + `)`)
	}

	t := feed.Table{
		Name: s.SQL(outboxTable), ID: "id", Key: feed.KeyIn(keyHeader), Shared: len(all) > 1,
		// A row that every destination has is left when one is taken off the list.
		// It is claimed once more, only to be deleted.
		Pending: expand(`{{mine}}->'done' is null or progress @> {{everyone}} and {{unparked}}`),
		Due:     expand(`coalesce(({{mine}}->>'due')::timestamptz, due_at, '-infinity')`),
		Holds:   expand(`{{mine}}->'due' is not null`),
		Claims:  expand(claims),
		Size:    `octet_length(payload) + ` + feed.SizeOf("headers"),
		// Nearly every claim is a row's first, whose progress is built once for all.
		Claim: expand(`progress = case when progress is null
			then (select {{fresh}} || jsonb_build_object({{name}}, jsonb_build_object('due', {{until}}, 'claims', 1)))
			else jsonb_set({{listed}}, array[{{name}}],
				coalesce({{mine}}, '{}') || jsonb_build_object('due', {{until}}, 'claims', ` + claims + ` + 1)) end`),
		Extend: merge(`jsonb_build_object('due', {{until}})`),
		Columns: storedColumns + expand(`, created_at, greatest(created_at, due_at), statement_timestamp(),
			case when {{mine}} ?| array['done', 'failures'] then {{mine}}::text else '' end`),
	}

	kept, returning := "", "id"
	if keep {
		returning = "*"
		kept = s.SQL(`, kept as (insert into {{schema}}.outbox_sent (id, created_at, topic, headers, payload)
			select id, created_at, topic, headers, payload from gone)`)
	}
	// A failover or a truncation can give an id to a new row, which has no claims,
	// just like one that was read without a lease.
	sent := t.Fence() + ` and created_at <= $4::timestamptz`
	const afterWait = `clock_timestamp() + $4::bigint * interval '1 microsecond'`
	update := `update ` + t.Name + ` set `
	return laneSQL{
		table: t,
		lock:  `select count(*) from (select from ` + t.Name + ` where id = any($1::bigint[]) order by id for update) as locked`,
		// Each of these raises the claims too, so that a row is settled only once.
		ack: `with gone as (delete from ` + t.Name + ` where ` + sent + expand(` and coalesce(progress, '{}') @> {{others}} and {{unparked}}`) + `
				returning ` + returning + `)` + kept + `,
			marked as (` + update + expand(`progress = jsonb_set({{listed}}, array[{{name}}], jsonb_build_object('done', true, 'claims', $2::int + 1))`) + `
				where (select count(*) from gone) < cardinality($1::bigint[]) and ` + sent + ` and id not in (select id from gone)
				returning 1)
			select (select count(*) from gone) + (select count(*) from marked)`,
		postpone: update + merge(`$5::jsonb || jsonb_build_object('claims', $2::int + 1, 'due', `+afterWait+`)`) + ` where ` + t.Fence(),
		park: update + merge(`jsonb_build_object('parked', now()) || $5::jsonb ||
			jsonb_build_object('claims', $2::int + 1, 'due', case when $4::bigint < 0 then 'infinity' else `+afterWait+` end)`) + ` where ` + t.Fence(),
	}
}

func jsonLiteral(value map[string]any) string {
	text, _ := json.Marshal(value) // Maps of plain values always marshal.
	return `'` + string(text) + `'::jsonb`
}
