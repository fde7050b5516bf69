package admin

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/pgmill/pgmill/internal/entries"
)

// ProblemKind is a kind of [Problem].
type ProblemKind string

// The kinds of problem, the worst first.
const (
	// Unreadable is a table that is locked, broken or hidden from the role.
	Unreadable ProblemKind = "unreadable"
	// Unserved is entries that wait for a destination, service or command that no running instance has.
	Unserved ProblemKind = "unserved"
	// AwaitsHandler is messages that wait for a replica with one of their handlers.
	AwaitsHandler ProblemKind = "awaits-handler"
	// SetAside is entries that are parked, dead, unrouted or kept.
	SetAside ProblemKind = "set-aside"
	// Paused is something that an operator has paused.
	Paused ProblemKind = "paused"
)

var problemKinds = []ProblemKind{Unreadable, Unserved, AwaitsHandler, SetAside, Paused}

// Problem is something that may need an operator.
type Problem struct {
	Kind ProblemKind
	// Text says what is wrong, and Fix what to do. Both may quote names from the database.
	Text, Fix string
	// Count is how many entries it concerns. If there are any, Filter lists them.
	Count  int64
	Filter Filter
	// Err is the cause of an Unreadable one.
	Err error
}

// Label returns what to call a place in a sentence, such as `queue "billing"`.
func (p Place) Label() string {
	switch {
	case p.Name == "" && p.Store == Outbox:
		return "the outbox in " + p.Schema
	case p.Name == "":
		return "the log in " + p.Schema
	}
	noun := map[Store]string{Outbox: "destination", Log: "the log's reader", Queue: "queue", Intents: "command"}[p.Store]
	return fmt.Sprintf("%s %.100q", noun, p.Name)
}

// Noun returns what an entry in a state is called, such as "dead letter". Its plural ends in s.
func Noun(s State) string {
	return cmp.Or(map[State]string{Dead: "dead letter", Parked: "parked row", Kept: "kept intent"}[s], string(s)+" message")
}

func (p Place) counted(n int64, noun string) string {
	text := strconv.FormatInt(n, 10) + " " + noun
	if p.Estimated {
		text = "about " + text
	}
	if n != 1 {
		text += "s"
	}
	return text
}

func problemsOf(set *entries.Set, all []Place, errs []error) (problems []Problem) {
	for _, err := range errs {
		problems = append(problems, Problem{Kind: Unreadable, Err: err, Text: "cannot read " + err.Error(), Fix: "Its entries are missing from the counts. Run: pgmill doctor"})
	}
	for _, p := range all {
		problems = append(problems, p.problems()...)
	}
	for _, pause := range set.Pauses {
		problems = append(problems, Problem{
			Kind: Paused, Fix: "Resume it when it may go on.",
			Text: fmt.Sprintf("%s %.100q was paused by %.100s at %s", pause.Kind, pause.Name, pause.By, pause.At.UTC().Format(time.RFC3339)),
		})
	}
	slices.SortStableFunc(problems, func(a, b Problem) int {
		return cmp.Compare(slices.Index(problemKinds, a.Kind), slices.Index(problemKinds, b.Kind))
	})
	return slices.CompactFunc(problems, func(a, b Problem) bool { return a.Text == b.Text && a.Count == 0 })
}

func (p Place) problems() (problems []Problem) {
	waiting := []State{Ready, Running, Retrying, Blocked}
	n := p.Backlog()
	if p.Store == Intents {
		waiting, n = append(waiting, Scheduled), n+p.Counts[Scheduled]
	}
	if p.Unserved && n > 0 {
		why, fix := "no replica is running", "Start the service."
		switch {
		case p.Store == Outbox && p.Name == "":
			why, fix = "no forwarder has recorded a destination for them", "Start a forwarder."
		case p.Store == Outbox:
			why, fix = "no running forwarder serves it", "Start one that does, or take it away with: pgmill destinations remove"
		case p.Store == Intents:
			why, fix = "no running replica handles it", "Start one that does, or cancel them."
		}
		problems = append(problems, Problem{Unserved, fmt.Sprintf("%s has %s waiting, and %s", p.Label(), p.counted(n, "message"), why), fix, n, p.Filter(waiting...), nil})
	}
	for _, handler := range slices.Sorted(maps.Keys(p.Awaited)) {
		problems = append(problems, Problem{
			AwaitsHandler, fmt.Sprintf("%s has %s waiting for a replica with handler %.200q", p.Label(), p.counted(p.Awaited[handler], "message"), handler),
			"Start one that has it. If the handler is gone for good, list it under consumer.retired.", p.Awaited[handler], p.Filter(Blocked), nil,
		})
	}
	for _, state := range Discard.States() {
		fix := "Mend the cause and retry, or discard."
		if state == Unrouted {
			fix = "Start a service that subscribes to the topic, or discard."
		}
		if n := p.Counts[state]; n > 0 {
			problems = append(problems, Problem{SetAside, fmt.Sprintf("%s has %s", p.Label(), p.counted(n, Noun(state))), fix, n, p.Filter(state), nil})
		}
	}
	return problems
}
