package entries

import (
	"cmp"
	"context"
	"fmt"

	"github.com/pgmill/pgmill/internal/queue"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/wire"
)

// The conditions on the row t of the sql transport's log, and a service's position p in its topic.
const (
	subscribed = `p.topic = t.topic and t."offset" <= coalesce(p.copy_until, t."offset")`
	unrouted   = `not exists (select from {{schema}}.sql_positions as p where ` + subscribed + `)`
)

// logPartsSQL lists, by topic, where the rows begin that a service has yet to store,
// and with no service those that nobody wants. It reads one row of each topic.
const logPartsSQL = `with recursive topics (topic) as (
		select min(topic) from {{schema}}.sql_messages
		union all
		select (select min(topic) from {{schema}}.sql_messages where topic > topics.topic) from topics where topic is not null),
	starts as (
		select service, topic, least(position, (select min(n) - 1 from unnest(pending) as n)) as after, copy_until
		from {{schema}}.sql_positions
		union all
		select '', topic, coalesce((select max(coalesce(copy_until, 9223372036854775807))
			from {{schema}}.sql_positions where topic = topics.topic), 0), null from topics)
	select service, topic, after from starts
	where after < least(copy_until, (select "offset" from {{schema}}.sql_messages as m where m.topic = starts.topic order by m.topic desc, "offset" desc limit 1))
		and exists (select from {{schema}}.sql_messages as m where m.topic = starts.topic)`

type logPart struct {
	Service, Topic string
	After          int64
}

// addLog adds the log of the sql transport. A row is shared by all services, so
// only one that nobody wants can be changed.
func (s *Set) addLog(ctx context.Context, in schema.Schema) error {
	whole := table{
		title: in.String() + ".sql_messages", store: Log, schema: in.String(), prefix: in.String() + ":log/",
		name: in.SQL(`{{schema}}.sql_messages`), id: column{`"offset"`, "bigint"},
		join:   in.SQL(`cross join lateral (select {{schema}}.sql_headers(t.metadata) as headers offset 0) as parsed`),
		states: []State{Done}, where: in.SQL(`not ` + unrouted), original: `t.service is null`,
		columns: columns{
			state: `'done'`, headers: `parsed.headers`, messageID: `coalesce(parsed.headers->>'` + wire.MessageID + `', t.uuid)`,
			topic: `t.topic`, key: `parsed.headers->>` + keyHeader(s.scope.KeyHeader), created: `t.created_at`,
			payload: `t.payload`, size: `coalesce(octet_length(t.payload), 0) + coalesce(pg_column_size(t.metadata), 0)`,
		},
		body:   `coalesce(metadata::text, ''), payload`,
		decode: decodePlain,
	}
	s.tables = append(s.tables, &whole)

	parts, err := Select[logPart](ctx, s, in.SQL(logPartsSQL))
	for _, part := range parts {
		t, service := whole, queue.Literal(part.Service)
		t.original = ""
		t.title += fmt.Sprintf(", topic %s for %s", part.Topic, cmp.Or(part.Service, "no service"))
		t.indexed = fmt.Sprintf(`t.topic = %s and t."offset" > %d`, queue.Literal(part.Topic), part.After)
		if part.Service == "" {
			t.states, t.state, t.where = []State{Unrouted}, `'unrouted'`, in.SQL(unrouted)
			t.actions = map[Verb]action{Discard: statement(`delete from ` + t.name + ` where "offset" = any($1::text[]::bigint[])`)}
		} else {
			t.prefix, t.onlyPlace, t.onlyService = t.prefix+part.Service+"/", part.Service, part.Service
			t.states, t.state, t.place, t.service = []State{Ready}, `'ready'`, service+`::text`, service+`::text`
			t.where = in.SQL(`exists (select from {{schema}}.sql_positions as p where `+subscribed+`
				and (t."offset" > p.position or t."offset" = any(p.pending)) and coalesce(t.service, p.service) = p.service and p.service = `) + service + `)`
		}
		s.tables = append(s.tables, &t)
	}
	return err
}
