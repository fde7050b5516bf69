package pgmq

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/queue"
	"github.com/pgmill/pgmill/internal/sidepool"
)

const bindingsTable = `pgmq.topic_bindings`

// Binding sends the messages of a topic or pattern to a queue.
type Binding struct {
	Queue   Queue
	Pattern string
	// Ours says that pgmill made it, and may remove it.
	Ours bool

	// wildcard is nil for an exact name.
	wildcard *regexp.Regexp
}

var wildcards = strings.NewReplacer(`\*`, `[^.]+`, `#`, `.*`)

func newBinding(queue, pattern string, ours bool) Binding {
	b := Binding{Queue: Queue{queue}, Pattern: pattern, Ours: ours}
	if strings.ContainsAny(pattern, "*#") {
		b.wildcard = regexp.MustCompile(`^` + wildcards.Replace(regexp.QuoteMeta(pattern)) + `$`)
	}
	return b
}

// matches is pgmq's rule: * is one segment, and # is any text.
func (b Binding) matches(key string) bool {
	return b.Pattern == key || b.wildcard != nil && b.wildcard.MatchString(key)
}

// Routes is who wanted what when it was read, on any version of pgmq.
type Routes struct {
	// Bindings are in order of queue and pattern.
	Bindings []Binding
	// Owners has the service that reads each queue.
	Owners map[Queue]string

	layout  layout
	version string
	entries []entry
	// gone has the bound queues that have no table, and closed those that this
	// role cannot write to.
	gone, closed map[Queue]bool
}

// versionSQL is a short text that changes when the routes or the layout do.
func (l layout) versionSQL(absent func(table string) string) string {
	native, record := absent(bindingsTable), absent(recordTable)
	if l.native {
		native = `(select bit_xor(hashtextextended(pattern || ' ' || queue_name, 0)) from ` + bindingsTable + `)`
	}
	if l.readsRecord() {
		record = `(select bit_xor(msg_id) from ` + recordTable + ` where msg_id > 0)`
	}
	if l.unrouted.Kind == "" {
		record += `, ` + absent(Unrouted.Table())
	}
	return `concat(` + native + `, ' ', ` + record + `)`
}

// ReadRoutes reads the bindings and the record.
func ReadRoutes(ctx context.Context, db *sidepool.Pool) (*Routes, error) {
	for {
		l, err := readLayout(ctx, db)
		if err != nil {
			return nil, err
		}
		r := &Routes{layout: l, Owners: map[Queue]string{}, gone: map[Queue]bool{}, closed: map[Queue]bool{}}
		same, err := r.read(ctx, db)
		if err != nil {
			return nil, fmt.Errorf("pgmqpubsub: read the bindings: %w", err)
		}
		if same {
			return r, nil
		}
	}
}

// read reports false if the layout has changed.
func (r *Routes) read(ctx context.Context, db *sidepool.Pool) (same bool, err error) {
	var native, record, unrouted bool
	// The version comes first, so that a change after it makes the routes stale.
	// The record comes before pgmq's table, to which bindings move from it.
	b := sidepool.NewBatch()
	b.Queue(`select ` + r.layout.versionSQL(absent) + `, not ` + absent(bindingsTable) + `, not ` + absent(recordTable) + `, not ` + absent(Unrouted.Table())).
		QueryRow(sidepool.Into(&r.version, &native, &record, &unrouted))
	if r.layout.readsRecord() {
		b.Queue(`select message::text from ` + recordTable + ` where jsonb_typeof(message) = 'object'`).Query(r.readEntries)
	}
	if r.layout.native {
		b.Queue(`select queue_name, pattern, bound_at = ` + never + ` from ` + bindingsTable).Query(func(rows pgx.Rows) error {
			var queue, pattern string
			var ours bool
			_, err := pgx.ForEachRow(rows, []any{&queue, &pattern, &ours}, func() error {
				r.Bindings = append(r.Bindings, newBinding(queue, pattern, ours))
				return nil
			})
			return err
		})
	}
	if err := send(ctx, db, b); err != nil || native != r.layout.native || record != (r.layout.record.Kind != "") || unrouted != (r.layout.unrouted.Kind != "") {
		return false, err
	}
	slices.SortStableFunc(r.Bindings, func(a, b Binding) int {
		return cmp.Or(cmp.Compare(a.Queue.name, b.Queue.name), cmp.Compare(a.Pattern, b.Pattern))
	})
	r.Bindings = slices.CompactFunc(r.Bindings, func(a, b Binding) bool { return a.Queue == b.Queue && a.Pattern == b.Pattern })
	return true, r.readQueues(ctx, db)
}

func (r *Routes) readEntries(rows pgx.Rows) error {
	var text string
	_, err := pgx.ForEachRow(rows, []any{&text}, func() error {
		// Anyone can archive a message here. It is no entry, and no reason to stop.
		var e entry
		if json.Unmarshal([]byte(text), &e) == nil {
			r.entries = append(r.entries, e)
			if e.Kind == kindOwner {
				r.Owners[Queue{e.Queue}] = e.Service
			} else if e.Kind == kindBinding && !e.Native {
				r.Bindings = append(r.Bindings, newBinding(e.Queue, e.Pattern, true))
			}
		}
		return nil
	})
	return err
}

// readQueues leaves out what is recorded for a dropped queue, as pgmq does. One
// that is still in pgmq.meta has only lost its tables.
func (r *Routes) readQueues(ctx context.Context, db *sidepool.Pool) error {
	var names []string
	for _, b := range r.Bindings {
		names = append(names, b.Queue.name)
	}
	for q := range r.Owners {
		names = append(names, q.name)
	}
	if len(names) == 0 {
		return nil
	}
	var gone, closed []string
	b := sidepool.NewBatch()
	b.Queue(`select array_agg(name) filter (where oid is null), array_agg(name) filter (where oid is null or not has_any_column_privilege(oid, 'insert'))
		from (select distinct name, to_regclass('pgmq.' || quote_ident('q_' || lower(name)))::oid from unnest($1::text[]) as name) as q (name, oid)`,
		names).QueryRow(sidepool.Into(&gone, &closed))
	if err := send(ctx, db, b); err != nil {
		return err
	}
	for _, name := range closed {
		r.closed[Queue{name}], r.gone[Queue{name}] = true, slices.Contains(gone, name)
	}
	if len(gone) == 0 {
		return nil
	}
	dropped, err := texts(ctx, db, `select unnest($1::text[]) except select queue_name from pgmq.meta`, gone)
	for _, name := range dropped {
		r.Bindings = slices.DeleteFunc(r.Bindings, func(b Binding) bool { return b.Queue.name == name })
		delete(r.Owners, Queue{name})
	}
	return err
}

// Match returns the queues that are bound to a routing key.
func (r *Routes) Match(key string) (queues []Queue) {
	for _, b := range r.Bindings {
		if b.matches(key) && b.Queue != Unrouted && !slices.ContainsFunc(queues, func(q Queue) bool { return strings.EqualFold(q.name, b.Queue.name) }) {
			queues = append(queues, b.Queue)
		}
	}
	return queues
}

// Gone reports whether a bound queue has lost its table.
func (r *Routes) Gone(q Queue) bool { return r.gone[q] }

// Knows reports whether the queue's reader has said what it wants.
func (r *Routes) Knows(q Queue) bool {
	return slices.ContainsFunc(r.Bindings, func(b Binding) bool { return b.Queue == q && b.Ours }) ||
		slices.ContainsFunc(r.entries, func(e entry) bool { return e.Kind == kindBinding && e.Queue == q.name })
}

// Current reports whether the routes are still as they were read.
func (r *Routes) Current(ctx context.Context, db *sidepool.Pool) (bool, error) {
	version, err := texts(ctx, db, `select `+r.layout.versionSQL(absent))
	return err == nil && version[0] == r.version, err
}

// unseen is absent for the middle of a transaction, where to_regclass may answer
// from a cache that has not heard of a new table.
func unseen(table string) string { return unseenSQL(queue.Literal(table)) }

func unseenSQL(table string) string {
	return `not exists (select from pg_catalog.pg_class where relnamespace = 'pgmq'::regnamespace and relname = (parse_ident(` + table + `))[2]::name)`
}

// Guard holds the statements with which a sender makes sure, in its transaction,
// that the queues it has chosen are the right ones.
type Guard struct {
	// Assert is for a transaction that can be run again. If the routes have
	// changed, it fails with pgerrcode.InvalidTextRepresentation.
	Assert Statement
	// Ask is for the caller's transaction, which must not fail. It returns whether
	// the queues exist, whether the routes are current, and the backend's process
	// id. The second is null in a transaction that does not see later commits.
	Ask Statement
}

// Guard returns the guard for sending to queues.
//
// A sender to Unrouted locks it before it reads the routes. So once a binding is
// committed, whoever may still add a message without knowing of it is among the
// UnroutedWriters.
func (r *Routes) Guard(queues []Queue) Guard {
	lock, tables := "", make([]string, len(queues))
	for i, q := range queues {
		if tables[i] = q.Table(); q == Unrouted {
			lock = `with locked as (insert into ` + q.Table() + ` (vt) select now() where false) `
		}
	}
	return Guard{
		Assert: Statement{lock + `select (case when ` + r.layout.versionSQL(absent) + ` = $1::text
			then null else 'pgmill: the bindings have changed; sending again' end)::int`, []any{r.version}},
		Ask: Statement{lock + `select not exists (select from unnest($2::text[]) as name where case when to_regclass(name) is null then ` + unseenSQL(`name`) + ` end),
			case when current_setting('transaction_isolation') like 'read %' then ` + r.layout.versionSQL(unseen) + ` = $1::text end,
			pg_backend_pid()`, []any{r.version, tables}},
	}
}
