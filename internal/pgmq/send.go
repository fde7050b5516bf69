package pgmq

import (
	"slices"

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
		part, rows = cut(rows)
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
func cut(rows []Row) (part, rest []Row) {
	n := 0
	for size := 0; n < len(rows) && size < wire.MaxStatementBytes; n++ {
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

// Equal reports whether two statements, whose arguments are comparable, are the same.
func (s Statement) Equal(other Statement) bool {
	return s.SQL == other.SQL && slices.Equal(s.Args, other.Args)
}
