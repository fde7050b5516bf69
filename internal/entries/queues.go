package entries

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/feed"
	"github.com/pgmill/pgmill/internal/pgmq"
	"github.com/pgmill/pgmill/internal/queue"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/wire"
)

// Service is the record of a service that consumes.
type Service struct {
	Schema, Name, Transport string
	// PGMQQueue is empty if it reads the table in its schema.
	PGMQQueue, KeyHeader string
	SeenAt               time.Time
}

// PGMQQueue is a queue that pgmq has tables for.
type PGMQQueue struct {
	pgmq.Queue
	pgmq.Shape
	// Service is the one that reads it or, if none is known to, the queue's own name.
	Service string
}

func header(name string) string { return `t.headers->>'` + name + `'` }

// queueTable describes what the rows of queues and archives have in common.
func queueTable(q queue.Queue, name, topic, keyHeader string) table {
	return table{
		store: Queue, name: name, id: column{"msg_id", "bigint"}, wakes: q.Table,
		columns: columns{
			headers: `t.headers`, key: `t.headers->>` + keyHeader,
			messageID: `coalesce(nullif(` + header(wire.MessageID) + `, ''), ` + header(queue.IDHeader) + `)`,
			topic:     `coalesce(` + header(queue.TopicHeader) + `, ` + topic + `)`,
			attempts:  number(header(queue.AttemptsHeader)), handler: header(queue.HandlerHeader),
			created: `t.enqueued_at`, size: q.BodySize + ` + ` + feed.SizeOf("headers"),
		},
		body: q.Columns(),
		decode: func() ([]any, func(Entry) *message.Message) {
			var stored queue.Stored
			return stored.Fields(nil), func(e Entry) *message.Message {
				named := q
				named.Name = e.Place
				return named.Decode(&stored, e.Row).Message
			}
		},
	}
}

const byMsgID = ` where msg_id = any($1::text[]::bigint[])`

// waiting completes the description of a queue. unrouted is the condition for
// rows that wait for their topic's first handler.
func waiting(t table, unrouted string) *table {
	awaits := header(queue.AwaitsHeader)
	t.states = []State{Ready, Running, Retrying, Scheduled, Blocked}
	t.state = `case when ` + unrouted + ` then 'unrouted'
		when t.vt > ` + now + ` then case when t.read_ct = 0 then 'scheduled'
			when ` + header(queue.SettledHeader) + ` = t.read_ct::text then 'retrying' else 'running' end
		when t.read_ct > 0 and ` + awaits + ` is not null or ` + isHeld + ` then 'blocked' else 'ready' end`
	t.holds = `t.read_ct > 0 and (t.vt > ` + now + ` or ` + awaits + ` is not null) and not ` + unrouted
	t.blocker = `case when ` + isHeld + ` then ` + holder + `::text end`
	t.awaits = `case when t.read_ct > 0 then ` + awaits + ` end`
	t.reason, t.due = header(queue.ErrorHeader), `t.vt`
	t.since = `case when t.read_ct = 0 then greatest(t.vt, t.enqueued_at) else t.enqueued_at end`
	runNow, remove := statement(`update `+t.name+` set vt = now()`+byMsgID+` and not `+unrouted), statement(`delete from `+t.name+byMsgID)
	t.actions = map[Verb]action{Retry: runNow, RunNow: runNow, Cancel: remove, Discard: remove}
	return &t
}

// dead completes the description of an archive's dead letters. A retry moves them
// to the end of the queue, with the given columns.
func dead(t table, q queue.Queue, copied string) *table {
	t.states, t.state, t.reason, t.at = []State{Dead}, `'dead'`, header(queue.ReasonHeader), `t.archived_at`
	t.actions = map[Verb]action{
		Retry: statement(`with gone as (delete from ` + t.name + byMsgID + ` returning *)
			insert into ` + q.Table + ` (vt, headers, ` + copied + `)
			select now(), ` + queue.WithoutRecord + ` - '` + queue.ReasonHeader + `', ` + copied + ` from gone order by msg_id`),
		Discard: statement(`delete from ` + t.name + byMsgID),
	}
	return &t
}

func (s *Set) addServices(ctx context.Context, in schema.Schema) error {
	services, err := Select[Service](ctx, s, named(in, `select {{name}},
		name, transport, coalesce(pgmq_queue, ''), key_header, seen_at from {{schema}}.services order by name`))
	s.Services = append(s.Services, services...)
	return err
}

// addPlainQueue adds the queues of the services whose transport is not pgmq, and
// what they published over AMQP that no queue took.
func (s *Set) addPlainQueue(_ context.Context, in schema.Schema) error {
	keyHeaders := map[string]string{}
	for _, service := range s.Services {
		if service.Schema == in.String() {
			keyHeaders[service.Name] = keyHeader(service.KeyHeader)
		}
	}
	q := queue.Plain(in, "")
	describe := func(name, label string) table {
		t := queueTable(q, in.SQL(`{{schema}}.`+name), `t.topic`, choice(`t.service`, keyHeaders, keyHeader(s.scope.KeyHeader)))
		t.title, t.schema, t.prefix = in.String()+"."+name, in.String(), in.String()+":"+label+"/"
		t.place, t.service, t.payload = `t.service`, `t.service`, `t.message`
		return t
	}

	// Unrouted rows go on by themselves as soon as they can, so a retry leaves them.
	queued := waiting(describe("queue", "queue"), queue.IsUnrouted)
	queued.states = append(queued.states, Unrouted)

	amqp := describe("amqp_unrouted", "unrouted")
	amqp.states, amqp.state, amqp.reason, amqp.wakes = []State{Unrouted}, `'unrouted'`, `t.reason`, ""
	amqp.actions = map[Verb]action{
		Retry:   statement(`update ` + amqp.name + ` set reason = null` + byMsgID + ` and reason is not null`),
		Discard: statement(`delete from ` + amqp.name + byMsgID),
	}
	s.tables = append(s.tables, queued, dead(describe("queue_archive", "dead"), q, "message, service, topic"), &amqp)
	return nil
}

func (s *Set) addPGMQ(ctx context.Context, _ schema.Schema) error {
	side := sidepool.Open(s.pool)
	defer side.Close()
	found, err := pgmq.Survey(ctx, side)
	// A pgmq from before message headers has none of pgmill's messages.
	if slices.ContainsFunc(found, func(f pgmq.Found) bool { return f.Unusable != nil }) {
		if _, err := pgmq.Check(ctx, side); errors.Is(err, pgmq.ErrTooOld) {
			return nil
		}
	}
	for _, f := range found {
		q, key := PGMQQueue{Queue: f.Queue, Shape: f.Shape, Service: f.Queue.String()}, s.scope.KeyHeader
		if i := slices.IndexFunc(s.Services, func(v Service) bool { return v.PGMQQueue == f.Queue.String() }); i >= 0 {
			q.Service, key = s.Services[i].Name, s.Services[i].KeyHeader
		}
		if f.Exists || f.Archive {
			s.Queues = append(s.Queues, q)
			s.addPGMQQueue(q, key)
		}
	}
	return err
}

func (s *Set) addPGMQQueue(found PGMQQueue, key string) {
	name, q := found.String(), found.Stored(found.Shape)
	describe := func(tableName, what string) table {
		t := queueTable(q, tableName, header(wire.Name), keyHeader(key))
		t.title, t.prefix, t.onlyPlace, t.onlyService = "pgmq queue "+name+what, name+"/", name, found.Service
		t.place, t.service = queue.Literal(name)+`::text`, queue.Literal(found.Service)+`::text`
		t.payload = `convert_to(t.message::text, 'UTF8')`
		return t
	}
	if found.Exists && found.Queue == pgmq.Unrouted {
		t := describe(q.Table, "")
		t.states, t.state, t.locksItself = []State{Unrouted}, `'unrouted'`, Retry
		t.actions = map[Verb]action{Retry: s.route, Discard: statement(`delete from ` + t.name + byMsgID)}
		s.tables = append(s.tables, &t)
	} else if found.Exists {
		s.tables = append(s.tables, waiting(describe(q.Table, ""), "false"))
	}
	if !found.Archive {
		return
	}
	letters, acked := dead(describe(q.Archive, ", dead letters"), q, "message"), describe(q.Archive, ", archive")
	if letters.where = queue.IsDead; found.DeadIndex {
		letters.indexed = queue.IsDead
	}
	acked.states, acked.state, acked.at, acked.where = []State{Done}, `'done'`, `t.archived_at`, `not (`+queue.IsDead+`)`
	// What one service gave up on has still happened, and another may want it.
	acked.original, letters.original = isOriginal, isOriginal
	s.tables = append(s.tables, letters, &acked)
}

// route sends unrouted messages to the queues that are bound to their topics by now.
func (s *Set) route(ctx context.Context, _ pgx.Tx, b batch) (int64, error) {
	ids := make([]int64, len(b.ids))
	for i, id := range b.ids {
		ids[i], _ = strconv.ParseInt(id, 10, 64) // It was read from a bigint.
	}
	side := sidepool.Open(s.pool)
	defer side.Close()
	return pgmq.MoveUnrouted(ctx, side, ids)
}

// Bindings returns the patterns that each pgmq queue is bound to.
func Bindings(ctx context.Context, pool *pgxpool.Pool) (map[string][]string, error) {
	side := sidepool.Open(pool)
	defer side.Close()
	routes, err := pgmq.ReadRoutes(ctx, side)
	if err != nil {
		return nil, err
	}
	bindings := map[string][]string{}
	for _, b := range routes.Bindings {
		bindings[b.Queue.String()] = append(bindings[b.Queue.String()], b.Pattern)
	}
	return bindings, nil
}
