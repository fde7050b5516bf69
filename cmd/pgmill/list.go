package main

import (
	"cmp"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/pgmill/pgmill/admin"
	"github.com/pgmill/pgmill/internal/display"
)

// entry is an admin.Entry as the command prints it.
type entry struct {
	Ref       string            `json:"ref"`
	State     admin.State       `json:"state"`
	Store     admin.Store       `json:"store"`
	Place     string            `json:"place"`
	Service   string            `json:"service"`
	MessageID string            `json:"messageId"`
	Topic     string            `json:"topic"`
	Key       string            `json:"key"`
	At        time.Time         `json:"at"`
	Due       time.Time         `json:"due,omitzero"`
	Attempts  int               `json:"attempts"`
	Reason    string            `json:"reason"`
	Handler   string            `json:"handler,omitzero"`
	BlockedBy string            `json:"blockedBy,omitzero"`
	Awaits    []string          `json:"awaits,omitzero"`
	Paused    bool              `json:"paused,omitzero"`
	Headers   map[string]string `json:"headers"`
	Payload   []byte            `json:"payloadBase64"`
}

// entryOf hides passwords in the reason, and leaves JSON no nulls.
func entryOf(e admin.Entry) entry {
	printed := entry{
		Ref: e.Ref, State: e.State, Store: e.Store, Place: e.Place, Service: e.Service, MessageID: e.MessageID, Topic: e.Topic, Key: e.Key,
		At: e.At, Due: e.Due, Attempts: e.Attempts, Reason: display.Redact(e.Reason), Handler: e.Handler, BlockedBy: e.BlockedBy, Awaits: e.Awaits,
		Paused: e.Paused, Headers: map[string]string{}, Payload: []byte{},
	}
	if e.Message != nil {
		maps.Copy(printed.Headers, e.Message.Metadata)
		printed.Payload = append(printed.Payload, e.Message.Payload...)
	}
	return printed
}

// why says what the entry waits for, or else how it failed.
func (e entry) why() string {
	paused := when(e.Paused && !e.State.SetAside(), "paused")
	behind := when(e.BlockedBy != "", "behind "+e.BlockedBy)
	awaits := when(e.Awaits != nil, "waits for handler "+strings.Join(e.Awaits, ", "))
	return strings.Join(slices.DeleteFunc([]string{paused, behind, awaits, e.Reason}, func(part string) bool { return part == "" }), "; ")
}

type listing struct {
	choice
	Limit uint32 `default:"100" help:"The most to print, or 0 for all."`
}

// print prints the chosen entries as they are found: as JSON, or by calling text for
// each and flush at the end.
func (l listing) print(ctx context.Context, e *env, k kind, whole bool, text func(entry), flush func()) error {
	s, err := l.search(ctx, e, k, "", exactly)
	if err != nil {
		return err
	}
	var n int64
	var truncated bool
	var errs []error
	for found, err := range s.all(ctx, func(f *admin.Filter) { f.WithMessage, f.Limit = whole || e.json, int(l.Limit) }) {
		if err != nil {
			errs = append(errs, err)
			continue
		}
		if truncated = l.Limit > 0 && n == int64(l.Limit); truncated || e.out.failure() != nil {
			break
		}
		if n++; !e.json {
			text(entryOf(found))
		} else {
			_, _ = fmt.Fprint(e.out, cmp.Or(when(n > 1, ","), "{\n  \"entries\": ["), "\n    ", indented(entryOf(found), "    "))
		}
	}
	if n == 0 && errs == nil {
		if err := s.requireService(ctx, l.choice); err != nil {
			return err
		}
	}
	failures := []string{}
	for _, err := range errs {
		failures = append(failures, display.Redact(err.Error()))
	}
	switch {
	case n == 0 && errs != nil:
		return errors.Join(errs...)
	case e.json:
		e.say("%s],\n  \"truncated\": %t,\n  \"errors\": %s\n}", cmp.Or(when(n > 0, "\n  "), "{\n  \"entries\": ["), truncated, indented(failures, "  "))
	case n == 0:
		e.say("Found no %ss.", s.noun)
	default:
		flush()
	}
	if truncated {
		e.note("There are more than these %d. Narrow the choice, raise --limit, or use --limit 0 for all.", n)
	}
	// One table's trouble leaves the listing of the others true. The database's does not.
	if i := slices.IndexFunc(errs, func(err error) bool { return !errors.Is(err, admin.ErrUnreadable) }); i >= 0 {
		return errs[i]
	}
	e.warn(errs...)
	return nil
}

// tableRows are aligned with each other, and so held in memory together.
const tableRows = 1000

type listCmd struct{ listing }

func (c listCmd) Run(ctx context.Context, e *env, k kind) error {
	rows := table{{"REF", "STATE", "MESSAGE ID", "TOPIC", "KEY", "AT", "DUE", "ATTEMPTS", "WHY"}}
	if k != "" {
		rows = table{{"REF", "MESSAGE ID", "TOPIC", "AT", "ATTEMPTS", "REASON"}}
	}
	flush := func() {
		e.table(rows)
		rows = nil
	}
	return c.print(ctx, e, k, false, func(m entry) {
		if k != "" {
			rows.add(m.Ref, clip(m.MessageID), clip(m.Topic), stamp(m.At), m.Attempts, clip(m.Reason))
		} else {
			rows.add(m.Ref, m.State, clip(m.MessageID), clip(m.Topic), clip(m.Key), stamp(m.At), stamp(m.Due), m.Attempts, clip(m.why()))
		}
		if len(rows) == tableRows {
			flush()
		}
	}, flush)
}

type showCmd struct{ listing }

func (c showCmd) Run(ctx context.Context, e *env, k kind) error {
	first := true
	return c.print(ctx, e, k, true, func(m entry) {
		if !first {
			e.say("")
		}
		first = false
		m.show(e.terminal)
	}, func() {})
}

func (e entry) show(c *terminal) {
	c.table(slices.DeleteFunc(table{
		{"Ref:", e.Ref}, {"State:", e.State}, {"Message id:", e.MessageID}, {"Topic:", e.Topic}, {"Key:", e.Key},
		{"At:", stamp(e.At)}, {"Due:", stamp(e.Due)}, {"Attempts:", e.Attempts}, {"Handler:", e.Handler},
	}, func(row []any) bool { return row[1] == "" }))
	block := func(title, text string) {
		if text = strings.TrimSuffix(text, "\n"); text != "" {
			c.say("%s:\n  %s", title, strings.ReplaceAll(text, "\n", "\n  "))
		}
	}
	block("Reason", e.why())
	var headers []string
	for _, name := range slices.Sorted(maps.Keys(e.Headers)) {
		headers = append(headers, oneLine(name+": "+e.Headers[name]))
	}
	block("Headers", strings.Join(headers, "\n"))
	payload := string(e.Payload)
	if !utf8.ValidString(payload) {
		payload = hex.Dump(e.Payload)
	}
	block("Payload ("+counted(len(e.Payload), "byte")+")", payload)
}

type failuresCmd struct {
	choice
	exactness
}

type failureGroup struct {
	Group   string      `json:"group"`
	Count   int64       `json:"count"`
	State   admin.State `json:"state"`
	Place   string      `json:"place"`
	Topic   string      `json:"topic"`
	Handler string      `json:"handler"`
	Last    time.Time   `json:"last"`
	Pattern string      `json:"pattern"`
}

func (c failuresCmd) Run(ctx context.Context, e *env) error {
	s, err := c.search(ctx, e, "", "", c.budget())
	if err != nil {
		return err
	}
	groups, estimated := []failureGroup{}, false
	for _, f := range s.filters {
		failures, err := s.admin.Failures(ctx, f)
		if err != nil {
			return err
		}
		for _, g := range failures.Groups {
			groups = append(groups, failureGroup{g.ID, g.Count, g.State, g.Place, g.Topic, g.Handler, g.Last, display.Redact(g.Pattern)})
		}
		estimated = estimated || failures.Estimated
		e.warn(failures.Errors...)
	}
	if len(groups) == 0 {
		if err := s.requireService(ctx, c.choice); err != nil {
			return err
		}
	}
	return e.result(map[string]any{"groups": groups, "estimated": estimated}, func() {
		rows := table{{"GROUP", "COUNT", "STATE", "PLACE", "TOPIC", "HANDLER", "LAST", "ERROR"}}
		for _, g := range groups {
			rows.add(g.Group, about(estimated, g.Count), g.State, g.Place, clip(g.Topic), clip(g.Handler), stamp(g.Last), clip(g.Pattern))
		}
		e.tableOr(rows, "Found no failures.")
		e.noteEstimate(estimated)
	})
}
