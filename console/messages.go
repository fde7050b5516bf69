package console

import (
	"context"
	"maps"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/pgmill/pgmill/admin"
)

const pageSize = 50

type messagesPage struct {
	admin.Page
	Terms []term
	// Fields are the terms that the form can change, and Kept those that it passes on.
	Fields, Kept []term
	Tabs         []tab
	// Total counts the entries in the chosen states.
	Total     int64
	Estimated bool
	// All act on every entry that matches, and Chosen on those that are ticked.
	All    []*button
	Chosen []verb
}

// tab chooses a state.
type tab struct {
	State, Label, Count, Link string
	Current                   bool
}

func (r *request) messages(ctx context.Context) error {
	f, err := r.filter("cursor", "order")
	if err != nil {
		return err
	}
	// The tabs count the other states too, but the archives only if they are asked for.
	counting, listing := f, f
	if counting.States = nil; slices.Contains(f.States, admin.Done) {
		counting.States = admin.States()
	}
	listing.Cursor, listing.Limit, listing.NewestFirst = r.Param("cursor"), pageSize, r.Param("order") == "newest"

	page := messagesPage{Terms: terms(f)}
	var count admin.Count
	both, ctx := errgroup.WithContext(ctx)
	both.Go(func() (err error) { page.Page, err = r.admin.List(ctx, listing); return err })
	both.Go(func() (err error) { count, err = r.admin.Count(ctx, counting); return err })
	if err := both.Wait(); err != nil {
		return err
	}
	r.warn(append(page.Errors, count.Errors...)...)

	page.Tabs, page.Estimated = r.tabs(f, count), count.Estimated
	page.Fields, page.Kept = r.form(f)
	chosen := maps.Clone(count.ByState)
	maps.DeleteFunc(chosen, func(s admin.State, _ int64) bool { return f.States != nil && !slices.Contains(f.States, s) })
	page.Total = sum(chosen, admin.States())
	for _, v := range verbs {
		n := sum(chosen, v.States())
		listed := slices.ContainsFunc(page.Entries, func(e admin.Entry) bool { return slices.Contains(v.States(), e.State) })
		if listed && r.CanWrite() {
			page.Chosen = append(page.Chosen, v)
		}
		if n > 0 || listed {
			page.All = append(page.All, r.verbButton(v, f, about(count.Estimated)+number(n)))
		}
	}
	return r.show("messages", "Messages", page)
}

func sum(counts map[admin.State]int64, states []admin.State) (n int64) {
	for _, state := range states {
		n += counts[state]
	}
	return n
}

func (r *request) tabs(f admin.Filter, count admin.Count) []tab {
	shown := func(n int64) string { return about(count.Estimated) + number(n) }
	all := []tab{{Label: "All open", Count: shown(count.Total - count.ByState[admin.Done]), Link: r.With("state", ""), Current: f.States == nil}}
	for _, state := range admin.States() {
		t := tab{State: string(state), Label: capital(state), Link: r.With("state", string(state)), Current: slices.Contains(f.States, state)}
		if n := count.ByState[state]; n > 0 {
			t.Count = shown(n)
		}
		all = append(all, t)
	}
	return all
}

// form returns the text fields of the filter's form, and its hidden ones.
func (r *request) form(f admin.Filter) (fields, kept []term) {
	rest := set(maps.Clone(r.query), "q", "", "since", "", "before", "", "older", "", "cursor", "")
	for _, field := range textFields(&f) {
		typed := slices.Contains([]string{"service", "topic", "key", "id", "handler", "reason", "place"}, field.param)
		if typed || field.param == "payload" && r.CanSearchPayloads() {
			fields = append(fields, term{field.param, field.label, *field.value})
			rest.Del(field.param)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(rest)) {
		for _, value := range rest[name] {
			kept = append(kept, term{Param: name, Value: value})
		}
	}
	return fields, kept
}

// TimeField returns a parameter as a browser's field for a date and time takes it.
func (r *request) TimeField(param string) string {
	if t, err := r.moment(param); err == nil && !t.IsZero() {
		return t.UTC().Format("2006-01-02T15:04:05")
	}
	return ""
}
