package entries

import (
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/pgmill/pgmill/internal/failure"
)

// Filter chooses the entries that match all of its fields. A zero field matches
// every entry.
type Filter struct {
	// States that is nil means all but Done. If it or Refs is empty but not nil,
	// nothing matches.
	States []State
	Refs   []string

	// These match the entry's fields of the same names exactly.
	Store                          Store
	Schema, Place, Service         string
	MessageID, Topic, Key, Handler string
	// Owner leaves out the entries of other services. Unlike Service, it keeps those of
	// none, and the commands that the owner has sent under an id of its own.
	Owner string
	// CausedBy is the id of the message whose handler published this one.
	CausedBy string
	// Group is the ID of a failure group.
	Group string

	// Reason and Payload match a part of theirs. Search matches a part of the
	// message id, key, topic or reason, in any case.
	Reason, Payload, Search string

	// Since and Before bound the entry's At, and so does OlderThan, which
	// is measured from AsOf or else by the database's clock.
	Since, Before time.Time
	OlderThan     time.Duration
	// AsOf leaves out what was stored or set aside between then and now. With the
	// At of a Count, a change spares what arrives while an operator decides.
	AsOf time.Time

	// The rest concern listings alone. Cursor is the Next of the page before, and
	// Limit is 100 by default.
	Cursor      string
	Limit       int
	NewestFirst bool
	// WithMessage has each entry's headers and payload read too.
	WithMessage bool

	topics []string
	// related matches a message and those that it caused.
	related string
	// rows, unless it is nil, and after choose by the ids of tables whose ids are numbers.
	rows  []int64
	after int64
}

// InRows returns f for the rows with some numbers, unless that is nil, and beyond one.
func InRows(f Filter, rows []int64, after int64) Filter {
	f.rows, f.after = rows, after
	return f
}

// For returns the filter, narrowed to the states that a verb applies to.
func (f Filter) For(v Verb) Filter { return f.within(v.States()) }

func (f Filter) within(states []State) Filter {
	if err := f.check(); err == nil {
		f.States = append([]State{}, slices.DeleteFunc(states, func(s State) bool { return !f.wants(s) })...)
	}
	return f
}

func (f Filter) wants(s State) bool {
	return f.States == nil && s != Done || slices.Contains(f.States, s)
}

func (f Filter) check() error {
	for _, s := range f.States {
		if !slices.Contains(States(), s) {
			return failure.Config("States", "%.64q is not one of %q", s, States())
		}
	}
	if f.Store != "" && !slices.Contains(stores, f.Store) {
		return failure.Config("Store", "%.64q is not one of %q", f.Store, stores)
	}
	for _, t := range []time.Time{f.Since, f.Before, f.AsOf} {
		if year := t.UTC().Year(); year < 1 || year > 9999 {
			return failure.Config("Filter", "the year %d is out of range", year)
		}
	}
	if f.Limit < 0 || f.OlderThan < 0 {
		return failure.Config("Filter", "Limit and OlderThan must not be negative")
	}
	return nil
}

// mayMatch reports whether t can have such entries, without reading it.
func (f Filter) mayMatch(t *table) bool {
	differ := func(wanted, fixed string) bool { return wanted != "" && fixed != "" && wanted != fixed }
	return slices.ContainsFunc(t.states, f.wants) && (f.Store == "" || f.Store == t.store) &&
		(f.Schema == "" || f.Schema == t.schema) && !differ(f.Place, t.onlyPlace) && !differ(f.Service, t.onlyService) &&
		(f.Refs == nil || len(t.tails(f.Refs)) > 0)
}

// params collects a statement's arguments.
type params []any

// add returns the placeholder of a new argument.
func (p *params) add(value any, sqlType string) string {
	if text, ok := value.(string); ok {
		value = failure.Storable(text)
	}
	*p = append(*p, value)
	return "$" + strconv.Itoa(len(*p)) + "::" + sqlType
}

// where returns the filter as a condition on the entries of t.
func (f Filter) where(t *table, p *params) string {
	all := []string{"true"}
	add := func(given bool, condition string, value any, sqlType string) {
		if given {
			all = append(all, strings.ReplaceAll(condition, "?", p.add(value, sqlType)))
		}
	}
	for _, text := range []struct{ value, condition string }{
		{f.Place, `place = ?`}, {f.Service, `service = ?`}, {f.Key, `key = ?`},
		{f.Topic, `? in (topic, name)`}, {f.Handler, `handler = ?`}, {f.CausedBy, `cause = ?`},
		{f.Reason, `strpos(reason, ?) > 0`},
		{f.Search, `strpos(lower(concat_ws(E'\n', message_id, key, topic, reason) collate "default"), lower(?)) > 0`},
	} {
		add(text.value != "", text.condition, text.value, "text")
	}
	owned := `service in ('', ?)`
	if t.store == Intents {
		owned = `(` + owned + ` or starts_with(message_id, ? || '/'))`
	}
	add(f.Owner != "", owned, f.Owner, "text")
	if f.Group != "" {
		all = append(all, groupID(t, patternSQL)+` = `+p.add(f.Group, "text"))
	}
	var states []string
	for _, s := range t.states {
		if f.wants(s) {
			states = append(states, string(s))
		}
	}
	add(len(states) < len(t.states), `state = any(?)`, states, "text[]")
	add(f.MessageID != "", `message_id = any(?)`, t.spellings(f.MessageID), "text[]")
	add(f.related != "", `(message_id = any(?) or cause = any(?))`, t.spellings(f.related), "text[]")
	add(f.topics != nil, `topic = any(?)`, f.topics, "text[]")
	add(f.Refs != nil, `tail = any(?)`, t.tails(f.Refs), "text[]")
	add(f.Payload != "", `position(? in payload) > 0`, []byte(f.Payload), "bytea")
	add(!f.Since.IsZero(), `at >= ?`, f.Since, "timestamptz")
	add(!f.Before.IsZero(), `at < ?`, f.Before, "timestamptz")
	add(f.OlderThan != 0 && !f.AsOf.IsZero(), `at < ?`, f.AsOf.Add(-f.OlderThan), "timestamptz")
	add(f.OlderThan != 0, `at < now() - ? * interval '1 microsecond'`, f.OlderThan.Microseconds(), "bigint")
	add(!f.AsOf.IsZero(), `(at <= ? or at > clock_timestamp())`, f.AsOf, "timestamptz")
	return strings.Join(all, " and ")
}
