package entries

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/queue"
	"github.com/pgmill/pgmill/internal/wire"
)

// table describes rows that are entries. Its SQL calls the row t.
type table struct {
	// title names it in errors and cursors. Listings go in the order of store and title.
	title  string
	store  Store
	schema string
	// onlyPlace and onlyService are set if all its entries have the same.
	onlyPlace, onlyService string
	states                 []State
	// prefix starts the refs of its entries, and columns.tail is the rest.
	prefix string

	// name is qualified and quoted.
	name string
	// id is unique. sorted, if set, are the columns of the index along which the table
	// is read, in place of id's. Their values, with / between them, are a row's position.
	id     column
	sorted []column
	// indexed and where select the rows, if not all are meant. Only a condition
	// that an index on the position can answer belongs in the first.
	indexed, where string
	// original is set for a table of delivered messages, and holds for those of its
	// rows that may be sent again.
	original string
	// lookUp, if set, returns a condition with which an index finds the rows of a
	// filter, or nothing. By default the tails of refs start with the id.
	lookUp func(f Filter, tails []string, p *params) string
	// idPrefixes may stand before the message id that a filter asks for.
	idPrefixes []string
	// join, if set, makes several entries of one row.
	join string
	columns
	// holds, if set, says that an entry holds back the later ones of its place and
	// key. columns.state may then use isHeld.
	holds string

	// body is the select list for decode, which returns the row's message.
	body   string
	decode func() (dest []any, done func(e Entry) *message.Message)

	// actions carry out the verbs, and wakes is the table whose readers should then look.
	actions map[Verb]action
	wakes   string
	// locksItself is a verb whose action takes what locks it needs.
	locksItself Verb
}

type column struct{ name, sqlType string }

// columns is the SQL of an entry's parts. An empty one has a default, and any may be null.
type columns struct {
	row, tail, place, service, state  string
	headers, messageID, topic, key    string
	attempts, reason, handler         string
	created, at, due, blocker, awaits string
	// since is when it first was due.
	since string
	// payload is a bytea, and size estimates the bytes of the table's body.
	payload, size string
}

// batch is entries whose rows are locked, in order. Each slice has one value for each.
type batch struct{ ids, places, positions []string }

// action changes a batch, and returns how many of its entries it changed.
type action func(ctx context.Context, tx pgx.Tx, b batch) (int64, error)

// statement returns the action that runs query with the ids as $1, a text[].
func statement(query string) action {
	return func(ctx context.Context, tx pgx.Tx, b batch) (int64, error) {
		tag, err := tx.Exec(ctx, query, b.ids)
		return tag.RowsAffected(), err
	}
}

// The first argument of every statement on entries is a JSON object, which has the
// id of the row that holds back each place and key.
const (
	holder = `($1::jsonb -> {{lane}})::bigint`
	isHeld = holder + ` < {{id}}`
)

// now is read once, and after the snapshot is taken. So a row that was due when it
// was written is due here.
const now = `(select clock_timestamp())`

// lane is the SQL of what an entry's order is kept within.
func (t *table) lane() string {
	return `((` + t.place + `) || '/' || nullif(` + t.key + `, ''))`
}

// entries returns a from item with the entries of some rows.
func (t *table) entries(rows string) string {
	c, id := t.columns, "t."+t.id.name
	text := func(sql string) string { return `coalesce(` + cmp.Or(sql, `null`) + `, '')` }
	header := func(name string) string { return c.headers + `->>'` + name + `'` }
	list := t.eachSorted(`t.%[1]s as sort_%[2]d`) + `, ` + t.position() + ` as position, ` + id + `::text as id,
		` + cmp.Or(c.row, id) + ` as row, ` + cmp.Or(c.tail, id+`::text`) + ` as tail,
		` + text(c.place) + ` as place, ` + text(c.service) + ` as service, (` + c.state + `)::text as state,
		` + text(cmp.Or(c.messageID, header(wire.MessageID))) + ` as message_id, ` + text(c.topic) + ` as topic, ` + text(c.key) + ` as key,
		` + header(wire.Name) + ` as name, ` + text(header(delivery.CausationID)) + ` as cause,
		coalesce(` + cmp.Or(c.attempts, `null`) + `, 0) as attempts, ` + text(c.reason) + ` as reason, ` + text(c.handler) + ` as handler,
		` + c.created + ` as created, ` + cmp.Or(c.at, c.created) + ` as at, ` + cmp.Or(c.due, `null::timestamptz`) + ` as due,
		` + cmp.Or(c.since, c.created) + ` as since,
		` + text(c.blocker) + ` as blocker, ` + text(c.awaits) + ` as awaits,
		` + c.payload + ` as payload, coalesce(` + c.size + `, 0) as size, $1::jsonb as holders`
	if t.holds != "" {
		list = strings.NewReplacer("{{lane}}", t.lane(), "{{id}}", id).Replace(list)
	}
	return `(select ` + list + t.from(rows) + `) as entry`
}

// from returns the clauses that make entries of some rows.
func (t *table) from(rows string) string {
	return ` from (` + rows + `) as t ` + t.join + ` where ` + cmp.Or(t.where, "true")
}

// withIDs returns the condition for the rows that have these ids.
func (t *table) withIDs(ids []string, p *params) string {
	return `t.` + t.id.name + ` = any(` + p.add(ids, "text[]::"+t.id.sqlType+"[]") + `)`
}

func (t *table) sortedBy() []column {
	if t.sorted == nil {
		return []column{t.id}
	}
	return t.sorted
}

// eachSorted returns a list with an item for each column of the position. The
// format gets the column's name and its number.
func (t *table) eachSorted(format string) string {
	var items []string
	for i, c := range t.sortedBy() {
		items = append(items, fmt.Sprintf(format, c.name, i))
	}
	return strings.Join(items, ", ")
}

// position returns the SQL of a row's position.
func (t *table) position() string { return `concat_ws('/', ` + t.eachSorted(`t.%[1]s`) + `)` }

// compare returns the condition that compares a row's position with another.
func (t *table) compare(operator, position string, p *params) string {
	values := strings.SplitN(position, "/", len(t.sortedBy()))
	for i, value := range values {
		values[i] = p.add(value, "text::"+t.sortedBy()[i].sqlType)
	}
	return `(` + t.eachSorted(`t.%[1]s`) + `)` + operator + `(` + strings.Join(values, ", ") + `)`
}

// order is the table's place in listings.
func (t *table) order() string { return strconv.Itoa(slices.Index(stores, t.store)) + t.title }

// spellings returns the message ids that an id stands for.
func (t *table) spellings(id string) []string {
	ids := []string{failure.Storable(id)}
	for _, prefix := range t.idPrefixes {
		ids = append(ids, prefix+ids[0])
	}
	return ids
}

// tails returns what follows the prefix in those refs that have it.
func (t *table) tails(refs []string) (tails []string) {
	for _, ref := range refs {
		if tail, ok := strings.CutPrefix(ref, t.prefix); ok && wire.IsText(tail) {
			tails = append(tails, tail)
		}
	}
	return tails
}

// rowsOf returns the condition for the rows that an index finds for a filter.
func (t *table) rowsOf(f Filter, p *params) string {
	found := ""
	if tails := t.tails(f.Refs); t.lookUp != nil {
		found = t.lookUp(f, tails, p)
	} else if f.Refs != nil {
		ids := []string{}
		for _, tail := range tails {
			first, _, _ := strings.Cut(tail, "/")
			if _, err := strconv.ParseInt(first, 10, 64); err == nil {
				ids = append(ids, first)
			}
		}
		found = t.withIDs(ids, p)
	}
	condition := `(` + cmp.Or(t.indexed, "true") + `) and ` + cmp.Or(found, "true")
	if f.rows != nil {
		condition += ` and t.` + t.id.name + ` = any(` + p.add(f.rows, "bigint[]") + `)`
	}
	if f.after != 0 {
		condition += ` and t.` + t.id.name + ` > ` + p.add(f.after, "bigint")
	}
	return condition
}

// choice returns the SQL that looks a text up in a map of SQL values.
func choice(text string, values map[string]string, otherwise string) string {
	var cases string
	for _, key := range slices.Sorted(maps.Keys(values)) {
		if values[key] != otherwise {
			cases += ` when ` + queue.Literal(key) + ` then ` + values[key]
		}
	}
	if cases == "" {
		return otherwise
	}
	return `(case ` + text + cases + ` else ` + otherwise + ` end)`
}

// keyHeader returns the SQL of the name of a key's header. An empty one means no key.
func keyHeader(name string) string { return `nullif(` + queue.Literal(name) + `, '')` }

// number returns the SQL of a count that is kept as text, which may be anything.
func number(text string) string {
	return `case when ` + text + ` ~ '^[0-9]{1,9}$' then (` + text + `)::int end`
}

// decodePlain is the decode of a body that is the headers as text, and the payload.
func decodePlain() ([]any, func(Entry) *message.Message) {
	var headers string
	var payload []byte
	return []any{&headers, &payload}, func(e Entry) *message.Message {
		msg := message.NewMessage(e.MessageID, payload)
		msg.Metadata, _ = wire.DecodeHeaders(headers)
		return msg
	}
}
