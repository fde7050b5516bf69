package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/pgmill/pgmill/admin"
)

type traceCmd struct {
	MessageID given `arg:"" help:"The message's id."`
}

// sighting is one record of a message.
type sighting struct {
	At        time.Time `json:"at"`
	Store     string    `json:"store"`
	Where     string    `json:"where"`
	State     string    `json:"state"`
	MessageID string    `json:"messageId"`
	Topic     string    `json:"topic"`
	Attempts  int       `json:"attempts"`
	Reason    string    `json:"reason"`
}

type trail struct {
	MessageID string     `json:"messageId"`
	Sightings []sighting `json:"sightings"`
	CausedBy  string     `json:"causedBy"`
	Caused    []sighting `json:"caused"`
}

func sightings(found []admin.Entry) []sighting {
	all := []sighting{}
	for _, e := range found {
		store := cmp.Or(when(e.Schema == "", "pgmq"), string(e.Store))
		state := cmp.Or(when(e.State == admin.Dead, admin.Noun(e.State)), string(e.State))
		all = append(all, sighting{e.At, store, e.Ref, state, e.MessageID, e.Topic, e.Attempts, entryOf(e).why()})
	}
	return all
}

func (c traceCmd) Run(ctx context.Context, e *env) error {
	a, err := e.admin(ctx, exactly)
	if err != nil {
		return err
	}
	e.adoptDeadLetters(ctx, a)
	stop := e.progress(func() string { return "Searching" })
	story, err := a.Story(ctx, string(c.MessageID))
	stop()
	if err != nil {
		return err
	}
	t := trail{story.MessageID, sightings(story.Entries), story.CausedBy, sightings(story.Caused)}
	for _, m := range story.Marks {
		t.Sightings = append(t.Sightings, sighting{At: m.At.UTC(), Store: "inbox", Where: m.Schema + "/" + m.Consumer, State: "applied", MessageID: t.MessageID})
	}
	if len(t.Sightings)+len(t.Caused) == 0 {
		return errors.Join(append([]error{fmt.Errorf("found no record of message %.100q", t.MessageID)}, story.Errors...)...)
	}
	e.warn(story.Errors...)
	slices.SortStableFunc(t.Sightings, func(a, b sighting) int { return a.At.Compare(b.At) })
	return e.result(t, func() {
		rows := table{{"AT", "STORE", "WHERE", "STATE", "TOPIC", "ATTEMPTS", "REASON"}}
		for _, s := range t.Sightings {
			rows.add(stamp(s.At), s.Store, s.Where, s.State, clip(s.Topic), s.Attempts, clip(s.Reason))
		}
		e.table(rows)
		if t.CausedBy != "" {
			e.say("Caused by %s.", oneLine(t.CausedBy))
		}
		for _, s := range t.Caused {
			e.say("Caused %s (%s), which is %s in %s.", oneLine(s.MessageID), oneLine(s.Topic), s.State, oneLine(s.Where))
		}
	})
}
