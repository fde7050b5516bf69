package console

import (
	"context"
	"slices"
	"time"

	"github.com/pgmill/pgmill/admin"
)

type overviewPage struct {
	Problems  []admin.Problem
	Pauses    []admin.Pause
	Places    []placeRow
	Estimated bool
	// Empty says that the database has none of pgmill's tables and no queue.
	Empty bool
	Tiles []tile
	// Charted is how far back the charts go.
	Charted time.Duration
}

// tile is a total with its chart.
type tile struct{ Label, Value, Link, Chart, Tone string }

type placeRow struct {
	admin.Place
	Chart string
	Cells []cell
	// Pause is nil unless the place is a queue or a command.
	Pause *button
}

// cell is a count of some states.
type cell struct {
	Label, Tone, Link string
	Count             int64
}

var (
	backlogStates = []admin.State{admin.Ready, admin.Running, admin.Retrying, admin.Blocked}
	failedStates  = []admin.State{admin.Retrying, admin.Parked, admin.Dead, admin.Kept}
)

func (r *request) overview(ctx context.Context) error {
	o, err := r.admin.Overview(ctx, admin.Filter{})
	if err != nil {
		return err
	}
	page := overviewPage{Estimated: o.Estimated, Empty: len(o.Schemas)+len(o.Places) == 0}
	// What cannot be read is among the problems already.
	if page.Pauses, err = r.admin.Pauses(ctx); err != nil && isDown(err) {
		return err
	}
	page.Problems = slices.DeleteFunc(o.Problems, func(p admin.Problem) bool { return p.Kind == admin.Paused && len(page.Pauses) > 0 })

	samples := r.history.add(o)
	page.Tiles, page.Charted = tiles(samples, o.Estimated), o.At.Sub(samples[0].at)
	for _, p := range o.Places {
		page.Places, page.Problems = append(page.Places, r.placeRow(p, samples)), append(page.Problems, slowness(p)...)
	}
	r.Live = true
	return r.show("overview", "Overview", page)
}

// longWait is when a place that is being worked on counts as behind.
const longWait = 5 * time.Minute

// slowness names trouble that may pass by itself, and so is none of admin's problems.
func slowness(p admin.Place) []admin.Problem {
	switch n := p.Counts[admin.Retrying]; {
	case p.Paused || p.Unserved:
	case n > 0:
		return []admin.Problem{{
			Text: p.Label() + " is retrying " + about(p.Estimated) + counted(n, "message"),
			Fix:  "Later messages with the same keys wait meanwhile.", Count: n, Filter: p.Filter(admin.Retrying),
		}}
	case p.OldestReady > longWait && p.Counts[admin.Parked] == 0 && len(p.Awaited) == 0:
		return []admin.Problem{{
			Text: p.Label() + " is " + span(p.OldestReady) + " behind",
			Fix:  "See whether a message has been running for long, or add workers.", Count: p.Backlog(), Filter: p.Filter(backlogStates...),
		}}
	}
	return nil
}

func tiles(samples []sample, estimated bool) []tile {
	now := samples[len(samples)-1].total
	count := func(label, tone string, of func(load) int64, states ...admin.State) tile {
		if of(now) == 0 {
			tone = ""
		}
		return tile{label, about(estimated) + number(of(now)), listLink(admin.Filter{States: states}), chart(samples, func(s sample) int64 { return of(s.total) }), tone}
	}
	return []tile{
		count("Backlog", "", func(l load) int64 { return l.Backlog }, backlogStates...),
		{
			Label: "Longest wait", Value: span(now.Oldest), Link: listLink(admin.Filter{States: backlogStates}),
			Chart: chart(samples, func(s sample) int64 { return int64(s.total.Oldest / time.Second) }),
		},
		count("Set aside", "dead", func(l load) int64 { return l.SetAside }, admin.Discard.States()...),
		count("Scheduled", "scheduled", func(l load) int64 { return l.Scheduled }, admin.Scheduled),
	}
}

// about marks an estimate.
func about(estimated bool) string {
	if estimated {
		return "≈ "
	}
	return ""
}

func (r *request) placeRow(p admin.Place, samples []sample) placeRow {
	row := placeRow{Place: p, Chart: chart(samples, func(s sample) int64 { return s.backlogs[keyOf(p)] })}
	add := func(label, tone string, states ...admin.State) {
		c := cell{Label: label, Tone: tone, Link: listLink(p.Filter(states...))}
		for _, state := range states {
			c.Count += p.Counts[state]
		}
		row.Cells = append(row.Cells, c)
	}
	for _, state := range append(slices.Clone(backlogStates), admin.Scheduled) {
		add(capital(state), string(state), state)
	}
	add("Set aside", "dead", admin.Discard.States()...)

	kind := map[admin.Store]admin.PauseKind{admin.Queue: admin.PauseQueue, admin.Intents: admin.PauseCommand}[p.Store]
	if holdsUnrouted := p.Service == "" && p.Counts[admin.Unrouted] > 0; kind != "" && p.Name != "" && !holdsUnrouted {
		row.Pause = r.PauseButton(kind, p.Schema, p.Name, p.Paused)
	}
	return row
}
