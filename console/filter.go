package console

import (
	"cmp"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/pgmill/pgmill/admin"
	"github.com/pgmill/pgmill/internal/display"
)

// textField is a text of a filter, with its name in an address.
type textField struct {
	param, label string
	value        *string
}

func textFields(f *admin.Filter) []textField {
	return []textField{
		{"q", "Search", &f.Search}, {"service", "Service", &f.Service}, {"topic", "Topic", &f.Topic}, {"key", "Key", &f.Key},
		{"id", "Message id", &f.MessageID}, {"handler", "Handler", &f.Handler}, {"reason", "Error contains", &f.Reason},
		{"payload", "Payload contains", &f.Payload}, {"place", "Place", &f.Place}, {"store", "Store", (*string)(&f.Store)},
		{"schema", "Schema", &f.Schema}, {"cause", "Caused by", &f.CausedBy}, {"group", "Failure group", &f.Group},
	}
}

// filter reads the filter in the request's address, which may have some other
// parameters too. It refuses any more, since a misspelt one would widen a change.
func (r *request) filter(others ...string) (f admin.Filter, err error) {
	single := append([]string{"since", "before", "older"}, others...)
	for _, field := range textFields(&f) {
		*field.value, single = r.Param(field.param), append(single, field.param)
	}
	for name, values := range r.query {
		if name != "state" && name != "ref" && (!slices.Contains(single, name) || len(values) > 1) {
			return f, refuse(http.StatusBadRequest, "The filter %.64q is unknown, or is given twice.", name)
		}
	}
	if f.Payload != "" && !r.CanSearchPayloads() {
		return f, refuse(http.StatusBadRequest, "This console hides payloads, so they cannot be searched.")
	}
	f.Search, f.Refs = strings.TrimSpace(f.Search), r.query["ref"]
	for _, state := range r.query["state"] {
		f.States = append(f.States, admin.State(state))
	}
	if older := r.Param("older"); older != "" {
		if f.OlderThan, err = time.ParseDuration(older); err != nil {
			return f, refuse(http.StatusBadRequest, "%.64q is not an age such as 90s, 15m or 48h.", older)
		}
	}
	f.Since, f.Before, err = r.period()
	return f, err
}

func (r *request) CanSearchPayloads() bool { return r.config.HidePayload == nil }

func (r *request) period() (since, before time.Time, err error) {
	since, sinceErr := r.moment("since")
	before, err = r.moment("before")
	return since, before, cmp.Or(sinceErr, err)
}

// moment reads a time, which is zero if it is missing. One without a zone, as a
// browser's field gives it, is in UTC.
func (r *request) moment(param string) (time.Time, error) {
	value := r.Param(param)
	for _, layout := range []string{time.RFC3339Nano, "2006-01-02T15:04:05", "2006-01-02T15:04", time.DateOnly} {
		if t, err := time.Parse(layout, value); err == nil || value == "" {
			return t, nil
		}
	}
	return time.Time{}, refuse(http.StatusBadRequest, "%.64q is not a time such as 2026-09-13T12:00.", value)
}

// filterQuery is the inverse of [request.filter].
func filterQuery(f admin.Filter) url.Values {
	q := url.Values{}
	for _, field := range textFields(&f) {
		set(q, field.param, *field.value)
	}
	for _, state := range f.States {
		q.Add("state", string(state))
	}
	if f.Refs != nil {
		q["ref"] = f.Refs
	}
	for name, t := range map[string]time.Time{"since": f.Since, "before": f.Before} {
		if !t.IsZero() {
			q.Set(name, t.UTC().Format(time.RFC3339Nano))
		}
	}
	if f.OlderThan != 0 {
		q.Set("older", f.OlderThan.String())
	}
	return q
}

// term is one condition of a filter.
type term struct{ Param, Label, Value string }

// terms puts a filter into words, all but its states.
func terms(f admin.Filter) (all []term) {
	f.Group = display.Clip(f.Group, 6) // It is a hash.
	for _, field := range textFields(&f) {
		all = append(all, term{field.param, field.label, *field.value})
	}
	if !f.Since.IsZero() {
		all = append(all, term{"since", "Since", stamp(f.Since)})
	}
	if !f.Before.IsZero() {
		all = append(all, term{"before", "Before", stamp(f.Before)})
	}
	if f.OlderThan != 0 {
		all = append(all, term{"older", "Older than", span(f.OlderThan)})
	}
	if f.Refs != nil {
		all = append(all, term{"ref", "Only", "those you chose"})
	}
	return slices.DeleteFunc(all, func(t term) bool { return t.Value == "" })
}

// set sets parameters, which are given as names and values. An empty value removes one.
func set(q url.Values, pairs ...string) url.Values {
	for pair := range slices.Chunk(pairs, 2) {
		if q.Del(pair[0]); pair[1] != "" {
			q.Set(pair[0], pair[1])
		}
	}
	return q
}

// address returns the relative address of a page.
func address(page string, q url.Values) string {
	return strings.TrimSuffix("./"+url.PathEscape(page)+"?"+q.Encode(), "?")
}

func link(page string, pairs ...string) string { return address(page, set(url.Values{}, pairs...)) }

func listLink(f admin.Filter) string { return address("messages", filterQuery(f)) }

// entryLink has the message's id too, by which it is found once the entry has moved on.
func entryLink(e admin.Entry) string { return link("message", "ref", e.Ref, "id", e.MessageID) }

// With returns the address of this page with some parameters changed, at its start
// unless they name a cursor.
func (r *request) With(pairs ...string) string {
	q := maps.Clone(r.query)
	maps.DeleteFunc(q, func(name string, values []string) bool {
		return name == "cursor" || name != "ref" && slices.Equal(values, []string{""})
	})
	return address(r.Name, set(q, pairs...))
}
