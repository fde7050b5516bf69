package console

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/pgmill/pgmill/admin"
)

// verb is an admin.Verb with its words.
type verb struct {
	admin.Verb
	// The formats take what it acts on.
	command, past string
	// What it does to one entry, and to several.
	one, many string
}

var verbs = []verb{
	{
		admin.Retry, "Retry %s", "Retried %s.", "It goes on its way again.",
		"They go on their way again, oldest first, so each key keeps its order.",
	},
	{
		admin.RunNow, "Run %s now", "Made %s due now.", "It runs as soon as a worker is free.",
		"They run as soon as a worker is free.",
	},
	{
		admin.Cancel, "Cancel %s", "Cancelled %s.", "It is deleted and never handled. This cannot be undone.",
		"They are deleted and never handled. This cannot be undone.",
	},
	{
		admin.Discard, "Discard %s", "Discarded %s.", "It is deleted for good. This cannot be undone.",
		"They are deleted for good. This cannot be undone.",
	},
}

// verbOf returns the zero verb for an unknown name.
func verbOf(name admin.Verb) verb {
	if i := slices.IndexFunc(verbs, func(v verb) bool { return v.Verb == name }); i >= 0 {
		return verbs[i]
	}
	return verb{}
}

func (v verb) say(what string) string { return fmt.Sprintf(v.command, what) }

func (v verb) Label() string { return strings.Join(strings.Fields(v.say("")), " ") }

// shownExamples is how many entries a question lists.
const shownExamples = 3

func (r *request) verbChange(v verb) (change, error) {
	f, err := r.filter("do", "back", "confirmed", "asof", "most")
	if err != nil {
		return change{}, err
	}
	c := change{destroys: v.Deletes()}
	c.ask = func(ctx context.Context) (question, error) { return r.askVerb(ctx, v, f) }
	c.run = func(ctx context.Context, progress func(admin.Result)) (admin.Result, error) {
		agreed, err := r.agreed(ctx, v, f)
		if err != nil {
			return admin.Result{}, err
		}
		return r.admin.Apply(ctx, v.Verb, agreed, progress)
	}
	c.outcome = func(result admin.Result) string {
		text := fmt.Sprintf(v.past, counted(result.Changed, "message"))
		if result.Changed == 0 {
			text = "Nothing was changed."
		}
		if result.Skipped > 0 {
			text += fmt.Sprintf(" Skipped %s that began to run, changed meanwhile, or cannot go anywhere yet.", number(result.Skipped))
		}
		return text
	}
	return c, nil
}

func (r *request) askVerb(ctx context.Context, v verb, f admin.Filter) (question, error) {
	q := question{Terms: terms(f), Text: v.many}
	f = f.For(v.Verb)
	count, err := r.admin.Count(ctx, f)
	if err != nil {
		return q, err
	}
	f.AsOf, f.Limit = count.At, shownExamples
	first, err := r.admin.List(ctx, f)
	r.warn(count.Errors...)

	var states []string
	for _, state := range f.States {
		if n := count.ByState[state]; n > 0 {
			states = append(states, about(count.Estimated)+number(n)+" "+string(state))
		}
	}
	if states != nil {
		q.Terms = append(q.Terms, term{Label: "State", Value: strings.Join(states, ", ")})
	}
	what, most := counted(count.Total, "message"), strconv.FormatInt(count.Total, 10)
	switch {
	case count.Estimated && count.Total == 0:
		what, most = "all that match", ""
		q.Text += " There was no time to count them."
	case count.Estimated:
		what, most = "about "+what, ""
		q.Text += " There was no time to count them all, so the number is an estimate."
	case count.Total == 0:
		return question{Heading: "Nothing to do", Text: "No message that this applies to matches now.", Terms: q.Terms}, err
	case count.Total == 1:
		q.Text = v.one
	}
	q.Heading, q.Yes, q.Examples, q.More = v.say(what)+"?", v.say(what), first.Entries, count.Total > int64(len(first.Entries))
	q.pinned = []string{"asof", count.At.UTC().Format(time.RFC3339Nano), "most", most}
	return q, err
}

// agreed narrows a filter to what its question counted. Entries may also have come
// into a chosen state since then, so a verb that deletes counts once more.
func (r *request) agreed(ctx context.Context, v verb, f admin.Filter) (_ admin.Filter, err error) {
	if f.AsOf, err = r.moment("asof"); err != nil {
		return f, err
	}
	if !v.Deletes() || r.Param("most") == "" {
		return f, nil
	}
	most, err := strconv.ParseInt(r.Param("most"), 10, 64)
	if err != nil {
		return f, refuse(http.StatusBadRequest, "%.64q is not a count.", r.Param("most"))
	}
	count, err := r.admin.Count(ctx, f.For(v.Verb))
	if err == nil && !count.Estimated && count.Total > most {
		err = errGrown
	}
	return f, err
}
