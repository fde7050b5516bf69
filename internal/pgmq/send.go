package pgmq

import (
	"strings"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/wire"
)

// Statement is SQL with its arguments.
type Statement struct {
	SQL  string
	Args []any
}

// A message without a delay is due at now(), which is also its enqueued_at. That
// keeps it apart from a delayed one even if the server's clock steps back.
func dueSQL(until, wait string) string {
	return `greatest(` + wire.DueSQL(until, wait) + `, now())`
}

// Sender builds the statements that add rows to one queue.
type Sender struct{ one, many, delayed string }

// Sender returns the queue's Sender.
func (q Queue) Sender() Sender {
	insert := `insert into ` + q.Table() + ` (vt, message, headers) `
	return Sender{
		one:  insert + `values (now(), $1::jsonb, $2::jsonb)`,
		many: insert + `select now(), unnest($1::jsonb[]), unnest($2::jsonb[])`,
		delayed: insert + `select ` + dueSQL("until", "wait") + `, body, headers
			from unnest($1::jsonb[], $2::jsonb[], $3::bigint[], $4::bigint[]) as m (body, headers, until, wait)`,
	}
}

// Append adds the statements that insert rows, in order.
func (s Sender) Append(dst []Statement, rows []Row) []Statement {
	if len(rows) == 1 && rows[0].Delay == (wire.Delay{}) && rows[0].Headers != "" {
		return append(dst, Statement{s.one, []any{rows[0].Body, rows[0].Headers}})
	}
	for len(rows) > 0 {
		var part []Row
		part, rows = cut(rows, false)
		bodies, headers := columns(part)
		var untils, waits []int64
		for i, r := range part {
			if r.Delay == (wire.Delay{}) {
				continue
			}
			if untils == nil {
				untils, waits = make([]int64, len(part)), make([]int64, len(part))
			}
			untils[i], waits[i] = r.Delay.Args()
		}
		if untils == nil {
			dst = append(dst, Statement{s.many, []any{bodies, headers}})
		} else {
			dst = append(dst, Statement{s.delayed, []any{bodies, headers, untils, waits}})
		}
	}
	return dst
}

// cut splits off the rows for one statement.
func cut(rows []Row, oneDelay bool) (part, rest []Row) {
	n := 0
	for size := 0; n < len(rows) && size < wire.MaxStatementBytes && (!oneDelay || rows[n].Delay == rows[0].Delay); n++ {
		size += len(rows[n].Body) + len(rows[n].Headers)
	}
	return rows[:n], rows[n:]
}

func columns(rows []Row) (bodies []string, headers []*string) {
	bodies, headers = make([]string, len(rows)), make([]*string, len(rows))
	for i := range rows {
		if bodies[i] = rows[i].Body; rows[i].Headers != "" {
			headers[i] = &rows[i].Headers
		}
	}
	return bodies, headers
}

var (
	sendTopicSQL = `with due as materialized (select ` + dueSQL("$4::bigint", "$5::bigint") + ` as at),
		sent as materialized (
			select distinct queue_name from pgmq.send_batch_topic($1::text, $2::jsonb[], $3::jsonb[], (select at from due)))`
	keepSQL = `, kept as (
		insert into ` + Unrouted.Table() + ` (vt, message, headers)
		select (select at from due), body,
			coalesce(headers, '{}') || jsonb_build_object('` + hTopic + `', $6::text, '` + hRoutingKey + `', $1::text)
		from unnest($2::jsonb[], $3::jsonb[]) as m (body, headers)
		where not exists (select from sent))`
	reachedSQL = ` select coalesce(string_agg(queue_name, ';'), '') from sent`

	routeSQL       = sendTopicSQL + reachedSQL
	routeOrKeepSQL = sendTopicSQL + keepSQL + reachedSQL
)

// AppendTopic adds the statements that send rows to every queue bound to a
// topic or, with keep, to Unrouted if there is none. Each returns one text value,
// which Reached reads.
func AppendTopic(dst []Statement, topic string, rows []Row, keep bool) []Statement {
	key := RoutingKey(topic)
	for len(rows) > 0 {
		var part []Row
		part, rows = cut(rows, true)
		bodies, headers := columns(part)
		until, wait := part[0].Delay.Args()
		if args := []any{key, bodies, headers, until, wait}; keep {
			dst = append(dst, Statement{routeOrKeepSQL, append(args, failure.Storable(topic))})
		} else {
			dst = append(dst, Statement{routeSQL, args})
		}
	}
	return dst
}

// Reached returns the queues named in the result of a topic statement.
func Reached(result string) (queues []Queue) {
	for name := range strings.FieldsFuncSeq(result, func(r rune) bool { return r == ';' }) {
		queues = append(queues, Queue{name})
	}
	return queues
}
