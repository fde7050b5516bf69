package entries

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/destinations"
	"github.com/pgmill/pgmill/internal/feed"
	"github.com/pgmill/pgmill/internal/queue"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/wire"
)

// CopyHeader marks a row that was made from one that is still kept. Only the original
// is sent again, or each time would send more than the last.
const CopyHeader = wire.OwnPrefix + "copy"

const isOriginal = `t.headers->>'` + CopyHeader + `' is null`

// resend is the verb of Set.Resend.
const resend Verb = "resend"

// Destination is the record of an outbox's destination.
type Destination struct {
	Schema, Service, Name string
	// Slot is its key in a row's progress, and the Place of its entries.
	Slot, KeyHeader string
	// Served says that a running forwarder has it. SeenAt is when one last did.
	Served bool
	SeenAt time.Time
}

func outboxTable(in schema.Schema, name, keyHeader string) table {
	return table{
		title: in.String() + "." + name, store: Outbox, schema: in.String(),
		name: in.SQL(`{{schema}}.` + name), id: column{"id", "bigint"}, wakes: in.SQL(`{{schema}}.outbox`),
		columns: columns{
			service: `t.service`, headers: `t.headers`, topic: `t.topic`, key: `t.headers->>` + keyHeader, created: `t.created_at`,
			payload: `t.payload`, size: `octet_length(t.payload) + ` + feed.SizeOf("t.headers"),
		},
		body: `headers::text, payload`,
		decode: func() ([]any, func(Entry) *message.Message) {
			dest, done := decodePlain()
			return dest, func(e Entry) *message.Message {
				if e.MessageID == "" {
					e.MessageID = destinations.DerivedID(e.Row, e.Created)
				}
				return done(e)
			}
		},
	}
}

func (s *Set) addOutbox(ctx context.Context, in schema.Schema) error {
	recorded, err := Select[Destination](ctx, s, named(in, `select {{name}},
		service, name, slot, key_header, `+destinations.Served("d")+`, seen_at from {{schema}}.destinations as d order by service, name`))
	s.Destinations = append(s.Destinations, recorded...)

	sent := outboxTable(in, "outbox_sent", keyHeader(s.scope.KeyHeader))
	sent.prefix, sent.states, sent.state, sent.at = in.String()+":sent/", []State{Done}, `'done'`, `t.sent_at`
	sent.original = isOriginal
	// An id may have come twice, so the rows are found again by their positions. With
	// a due time, a delay that has been served is not served again.
	sent.sorted, sent.locksItself = []column{sent.id, {"sent_at", "timestamptz"}}, resend
	sent.actions = map[Verb]action{resend: func(ctx context.Context, tx pgx.Tx, b batch) (int64, error) {
		tag, err := tx.Exec(ctx, in.SQL(`insert into {{schema}}.outbox (service, topic, due_at, headers, payload)
			select service, topic, now(), `+destinations.Object("headers")+` || '{"`+CopyHeader+`": "true"}', payload
			from {{schema}}.outbox_sent as t where id = any($1::text[]::bigint[]) and `+sent.position()+` = any($2::text[]) order by id, sent_at`),
			b.ids, b.positions)
		return tag.RowsAffected(), err
	}}
	s.tables = append(s.tables, s.pendingTable(in, recorded), &sent)
	return err
}

// slotsFor returns the SQL of the slots of the destinations that want a service's rows.
func slotsFor(recorded []Destination, wants func(service string) bool) string {
	var slots []string
	for _, d := range recorded {
		if d.Service == "" || wants(d.Service) {
			slots = append(slots, queue.Literal(d.Slot))
		}
	}
	return `array[` + strings.Join(slices.Compact(slices.Sorted(slices.Values(slots))), ", ") + `]::text[]`
}

// pendingTable describes the outbox. A row has an entry for each destination that
// wants it or that it is parked for, and one without a place if there is none.
func (s *Set) pendingTable(in schema.Schema, recorded []Destination) *table {
	keyHeaders, slots := map[string]string{}, map[string]string{"": slotsFor(recorded, func(string) bool { return true })}
	for _, d := range recorded {
		if keyHeaders[d.Slot] = keyHeader(d.KeyHeader); d.Service != "" {
			slots[d.Service] = slotsFor(recorded, func(service string) bool { return service == d.Service })
		}
	}
	wanted := choice(`t.service`, slots, slotsFor(recorded, func(string) bool { return false }))

	const mine = `(t.progress->d.slot)`
	moment := func(field string) string { return in.SQL(`{{schema}}.time_or_null(` + mine + `->>'` + field + `')`) }
	// Rows from before schema 10 do not say when they were put back. Each failure took two claims.
	settled := `coalesce(` + mine + `->'settled', to_jsonb(2::bigint * nullif(` + destinations.Count(mine+`->'failures'`) + `, 0)))`
	t := outboxTable(in, "outbox", choice(`d.slot`, keyHeaders, keyHeader(s.scope.KeyHeader)))
	t.join = `left join lateral (select unnest(` + wanted + `) union all
		select key from jsonb_each(` + destinations.Progress("t") + `)
		where t.progress is not null and key <> all(` + wanted + `) and (value ? 'parked' or ` + wanted + ` = '{}')) as d (slot) on true`
	t.prefix, t.place = in.String()+"/", `coalesce(d.slot, '')`
	t.tail = `t.id || '/' || ` + t.place
	t.states = []State{Ready, Running, Retrying, Scheduled, Blocked, Parked, Done}
	t.state = `case when ` + mine + ` ? 'done' then 'done' when ` + mine + ` ? 'parked' then 'parked'
		when ` + moment("due") + ` > ` + now + ` then case when ` + mine + `->'claims' = ` + settled + ` then 'retrying' else 'running' end
		when ` + mine + `->'due' is null and t.due_at > ` + now + ` then 'scheduled' when ` + isHeld + ` then 'blocked' else 'ready' end`
	t.holds = `t.progress is not null and not ` + mine + ` ? 'done' and (` + mine + ` ? 'parked' or ` + moment("due") + ` > ` + now + `)`
	t.blocker = holder + ` || '/' || d.slot`
	t.attempts, t.reason = destinations.Count(mine+`->'attempts'`), mine+`->>'error'`
	t.since = `greatest(t.created_at, t.due_at)`
	t.at, t.due = `coalesce(`+moment("parked")+`, t.created_at)`, `coalesce(`+moment("due")+`, t.due_at)`

	// A row that is parked for a destination that was removed has nowhere to go.
	routed := `(slot = any(` + wanted + `) or ` + wanted + ` = '{}')`
	// A row stays parked while the forwarder tries it again by itself.
	idle := in.SQL(`(record->'settled' <> record->'claims' and {{schema}}.time_or_null(record->>'due') > clock_timestamp()) is not true`)
	retry := rewrite(in, idle+` and `+routed, `case when record ? 'parked' then '{}' else record end || jsonb_build_object('due', now())`)
	giveUp := rewrite(in, idle, `'{"done": true}'::jsonb`)
	finish := func(ctx context.Context, tx pgx.Tx, b batch) (int64, error) {
		changed, err := giveUp(ctx, tx, b)
		if err == nil {
			_, err = tx.Exec(ctx, in.SQL(`delete from {{schema}}.outbox as t where id = any($1::text[]::bigint[])
				and (`+destinations.Finished("t")+` or not t.progress @? '$.* ? (!exists(@.done))'
					and not exists (select from {{schema}}.destinations as d where `+destinations.Wants("d", "t")+`))`), b.ids)
		}
		return changed, err
	}
	t.actions = map[Verb]action{Retry: retry, RunNow: retry, Cancel: finish, Discard: finish}
	return &t
}

// rewrite returns the action that replaces the progress of those entries that meet
// a condition. value may use the present one, as record. The claims go up, which
// fences a forwarder that has read the row. A row without a destination has no
// progress to keep a time in, so its own is changed. The header of a delay that is cut
// short goes, or the destination would wait for it.
func rewrite(in schema.Schema, condition, value string) action {
	query := in.SQL(`with chosen as (
			select t.id, count(*) as n, bool_or(slot = '') as unwanted,
				jsonb_object_agg(slot, `) + value + ` || jsonb_build_object('claims', ` + destinations.Count(`record->'claims'`) + in.SQL(` + 1)) as records
			from unnest($1::text[]::bigint[], $2::text[]) as entry (id, slot) join {{schema}}.outbox as t using (id),
				lateral (select `+destinations.Object(`t.progress->slot`)+`) as present (record)
			where `) + condition + in.SQL(` group by t.id),
		changed as (
			update {{schema}}.outbox as t set progress = `+destinations.Progress("t")+` || (records - ''),
				headers = case when due_at > now() and jsonb_typeof(headers) = 'object' then headers - '`+wire.DelayedUntil+`' else headers end,
				due_at = case when unwanted and due_at > now() then now() else due_at end
			from chosen where t.id = chosen.id returning n)
		select coalesce(sum(n), 0)::bigint from changed`)
	return func(ctx context.Context, tx pgx.Tx, b batch) (changed int64, err error) {
		err = tx.QueryRow(ctx, query, b.ids, b.places).Scan(&changed)
		return changed, err
	}
}
