package console

import (
	"net/url"
	"slices"
	"strings"

	"github.com/pgmill/pgmill/admin"
)

// button starts a change. Its address has all that the change needs, because a
// form's field would not keep a name's line breaks.
type button struct {
	Label, URL string
	// Of names what it acts on, for a screen reader.
	Of string
	// Asks makes it a link to a question, and not the change itself.
	Asks, Danger bool
}

// button returns nil to a user who may not use it.
func (r *request) button(do string, q url.Values, b button) *button {
	if !r.CanWrite() {
		return nil
	}
	page := "change"
	if b.Asks {
		page = "confirm"
	}
	b.URL = address(page, set(q, "do", do, "back", r.Here()))
	return &b
}

// verbButton acts on all the entries that match.
func (r *request) verbButton(v verb, f admin.Filter, count string) *button {
	return r.button(string(v.Verb), filterQuery(f), button{Label: v.say(count), Asks: true, Danger: v.Deletes()})
}

func (r *request) GroupButton(name admin.Verb, g admin.Group) *button {
	if slices.Contains(name.States(), g.State) {
		return r.verbButton(verbOf(name), g.Filter(), "all")
	}
	return nil
}

// EntryButton acts on one entry.
func (r *request) EntryButton(name admin.Verb, e admin.Entry) *button {
	f := admin.Filter{Refs: []string{e.Ref}}
	return r.button(string(name), filterQuery(f), button{Label: verbOf(name).Label(), Of: e.MessageID, Asks: name.Deletes(), Danger: name.Deletes()})
}

func (r *request) PauseButton(kind admin.PauseKind, schema, name string, paused bool) *button {
	do := "pause"
	if paused {
		do = "resume"
	}
	return r.button(do, set(url.Values{}, "kind", string(kind), "schema", schema, "name", name), button{Label: capital(do), Of: string(kind) + " " + name})
}

func (r *request) ScheduleButton(s admin.Schedule) *button {
	return r.button("run-schedule", set(url.Values{}, "schema", s.Schema, "name", s.Name), button{Label: "Run now", Of: s.Name, Asks: true})
}

func (r *request) RemoveButton(d admin.Destination) *button {
	q := set(url.Values{}, "schema", d.Schema, "service", d.Service, "name", d.Name)
	return r.button("remove-destination", q, button{Label: "Remove", Of: d.FullName(), Asks: true, Danger: true})
}

// ReleaseButton is offered for the pgmq queue of a service that is not running.
func (r *request) ReleaseButton(s admin.Service) *button {
	if len(s.Replicas) > 0 || !strings.HasPrefix(s.Transport, "pgmq") {
		return nil
	}
	return r.button("release-queue", set(url.Values{}, "name", s.Queue), button{Label: "Release queue", Of: s.Queue, Asks: true, Danger: true})
}
