package entries

import (
	"context"
	"regexp"
	"strings"

	"github.com/pgmill/pgmill/internal/feed"
	"github.com/pgmill/pgmill/internal/intents"
	"github.com/pgmill/pgmill/internal/queue"
	"github.com/pgmill/pgmill/internal/schema"
)

// An intent's ref is its schema and id. An id that could be taken for a row's number
// gets an = before it, since a queue may be named like the schema.
const ambiguousID = `^(=|[0-9]+(/|$))`

var isAmbiguous = regexp.MustCompile(ambiguousID).MatchString

func intentTail(id string) string {
	return `regexp_replace(` + id + `, '` + ambiguousID + `', E'=\\1')`
}

// IntentRef returns the ref of an intent.
func IntentRef(in schema.Schema, id string) string {
	if isAmbiguous(id) {
		id = "=" + id
	}
	return in.String() + "/" + id
}

func (s *Set) intentTable(in schema.Schema, name, what, service string) table {
	t := table{
		title: in.String() + "." + name + what, store: Intents, schema: in.String(), prefix: in.String() + "/",
		name: in.SQL(`{{schema}}.` + name), id: column{"id", "text"}, wakes: in.SQL(`{{schema}}.intents`),
		columns: columns{
			row: `t.seq`, tail: intentTail(`t.id`), place: `t.topic`, service: service, headers: `t.metadata`, messageID: `t.id`, topic: `t.topic`,
			key: `t.aggregate_id`, created: `t.recorded_at`, due: `t.due_at`,
			payload: `t.payload`, size: `octet_length(t.payload) + ` + feed.SizeOf("t.metadata"),
		},
		body:   `metadata::text, payload`,
		decode: decodePlain,
	}
	// Package service puts its name before the ids that its callers choose.
	for _, service := range s.Services {
		t.idPrefixes = append(t.idPrefixes, service.Name+"/")
	}
	t.lookUp = func(f Filter, tails []string, p *params) string {
		if f.MessageID != "" {
			return t.withIDs(t.spellings(f.MessageID), p)
		}
		if f.Refs == nil {
			return ""
		}
		ids := make([]string, len(tails))
		for i, tail := range tails {
			ids[i] = strings.TrimPrefix(tail, "=")
		}
		return t.withIDs(ids, p)
	}
	return t
}

// commandService returns the SQL of the service that is to handle a command: the one
// that it is reserved for, or else the only one that handles its topic.
func (s *Set) commandService(ctx context.Context, in schema.Schema) (string, error) {
	handled, err := Select[struct{ Topic, Service string }](ctx, s, in.SQL(`select topic, min(service)
		from {{schema}}.intent_handlers where handles group by topic having min(service) = max(service)`))
	byTopic := map[string]string{}
	for _, h := range handled {
		byTopic[h.Topic] = queue.Literal(h.Service)
	}
	return `coalesce(t.metadata->>'` + intents.ServiceHeader + `', ` + choice(`t.topic`, byTopic, `null`) + `)`, err
}

func (s *Set) addIntents(ctx context.Context, in schema.Schema) error {
	const byID = ` where id = any($1::text[])`
	service, err := s.commandService(ctx, in)
	open, kept := s.intentTable(in, "intents", "", service), s.intentTable(in, "intents", ", kept", service)
	timers := s.intentTable(in, "intent_timers", "", service)
	remove := statement(`delete from ` + open.name + byID)

	// One that was handed over may start at any moment, so it counts as running. That
	// ends when its worker has long been silent and no runner is left to take it back.
	running := in.SQL(`t.state in ('handed_over', 'running') and (` + intents.Handled("t.topic") + ` or greatest(t.handed_over_at,
		(select r.renewed_at from {{schema}}.intent_renewals as r where r.id = t.id and r.seq = t.seq)) > now() - interval '10 minutes')`)
	turn := in.SQL(intents.TurnOf("t.aggregate_id", "t.service"))
	open.states, open.where = []State{Ready, Running, Retrying, Blocked}, `t.kept_at is null`
	open.state = `case when ` + running + ` then 'running'
		when t.due_at is null or not t.has_turn and not t.heavy and t.aggregate_id is not null and ` + turn + ` <> t.id then 'blocked'
		when t.state = 'retrying' and t.due_at > ` + now + ` then 'retrying' else 'ready' end`
	open.blocker, open.reason = intentTail(`nullif(`+turn+`, t.id)`), `t.last_failure`
	// The count includes the attempt that is under way or about to be.
	open.attempts = `greatest(t.attempts - (t.state <> 'retrying')::int, 0)`
	runNow := statement(`update ` + open.name + ` set due_at = now()` + byID)
	open.actions = map[Verb]action{Retry: runNow, RunNow: runNow, Cancel: remove}

	kept.states, kept.indexed, kept.sorted = []State{Kept}, `t.kept_at is not null`, []column{{"seq", "bigint"}, kept.id}
	kept.state, kept.at, kept.attempts, kept.reason = `'kept'`, `t.kept_at`, `t.attempts`, `t.last_failure`
	// The new stamp fences whoever still holds the old one.
	kept.actions = map[Verb]action{Discard: remove, Retry: statement(in.SQL(`update {{schema}}.intents as i
		set (claimed_at, handed_over_at) = (select stamp, stamp from (
				select greatest(clock_timestamp(), greatest(i.handed_over_at, max(r.renewed_at)) + interval '1 millisecond') as stamp
				from {{schema}}.intent_renewals as r where r.id = i.id and r.seq = i.seq) as next),
			state = 'retrying', attempts = 0, conflicts = 0, passes = 0, lapsed = null, kept_at = null, due_at = now()`) + byID)}

	timers.states, timers.sorted = []State{Ready, Scheduled}, []column{{"due_at", "timestamptz"}, {"seq", "bigint"}}
	timers.lookUp = func(f Filter, tails []string, p *params) string {
		if f.Key != "" && f.MessageID == "" {
			return `t.aggregate_id = ` + p.add(f.Key, "text")
		}
		return open.lookUp(f, tails, p)
	}
	timers.since = `t.due_at`
	timers.state = `case when t.due_at > ` + now + ` then 'scheduled' else 'ready' end`
	timers.actions = map[Verb]action{
		Cancel: statement(`delete from ` + timers.name + byID),
		// Each is due a microsecond after the one before, which keeps their order.
		RunNow: statement(`update ` + timers.name + ` as t set due_at = now() + chosen.n * interval '1 microsecond'
			from unnest($1::text[]) with ordinality as chosen (id, n) where t.id = chosen.id`),
	}
	s.tables = append(s.tables, &open, &kept, &timers)
	return err
}
