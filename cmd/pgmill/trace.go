package main

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/outboxforwarder"
)

type traceCmd struct {
	MessageID given `arg:"" help:"The message's id."`
}

// sighting is one record of a message.
type sighting struct {
	At       time.Time `json:"at"`
	Store    string    `json:"store"`
	Where    string    `json:"where"`
	State    string    `json:"state"`
	Topic    string    `json:"topic"`
	Attempts int       `json:"attempts"`
	Reason   string    `json:"reason"`
}

type trail struct {
	MessageID string     `json:"messageId"`
	Sightings []sighting `json:"sightings"`
}

func (t *trail) add(store, place, state string, e entry) {
	t.Sightings = append(t.Sightings, sighting{e.At.UTC(), store, ref(place, e.key), state, e.Topic, e.Attempts, redact(e.Reason)})
}

func (c traceCmd) Run(ctx context.Context, e *env) error {
	t := &trail{MessageID: string(c.MessageID)}
	stop := e.progress(func() string { return "Searching" })
	err := t.search(ctx, e)
	stop()
	if err != nil {
		return err
	}
	if len(t.Sightings) == 0 {
		return fmt.Errorf("found no record of message %.100q", t.MessageID)
	}
	slices.SortStableFunc(t.Sightings, func(a, b sighting) int { return a.At.Compare(b.At) })
	return e.result(t, func() {
		rows := table{{"AT", "STORE", "WHERE", "STATE", "TOPIC", "ATTEMPTS", "REASON"}}
		for _, s := range t.Sightings {
			rows.add(stamp(s.At), s.Store, s.Where, s.State, clip(s.Topic), s.Attempts, clip(s.Reason))
		}
		e.table(rows)
	})
}

func (t *trail) search(ctx context.Context, e *env) error {
	all, err := everywhere(ctx, e)
	if err != nil {
		return err
	}
	for _, schema := range all.schemas {
		for _, search := range []func(context.Context, *env, string) error{t.searchOutbox, t.searchInbox, t.searchIntents} {
			if err := search(ctx, e, schema); err != nil {
				return err
			}
		}
	}
	if all.pgmq != nil {
		rows, err := all.pgmq.Find(ctx, t.MessageID)
		if err != nil {
			return err
		}
		for _, row := range rows {
			t.add("pgmq", row.Queue, string(row.State), queueEntry(row))
		}
	}
	for state, shelf := range all.shelves {
		for found, err := range matching(ctx, roadShelf{shelf}, filter{messageID: t.MessageID}) {
			if err != nil {
				return err
			}
			t.add(e.config.Transport, e.config.Transport, state, found)
		}
	}
	return nil
}

func (t *trail) searchOutbox(ctx context.Context, e *env, schema string) error {
	outbox, err := outboxforwarder.NewAdmin(e.pool, schema)
	if err != nil {
		return err
	}
	rows, err := outbox.Find(ctx, t.MessageID)
	for _, row := range rows {
		t.add("outbox", schema, string(row.State), outboxEntry(row))
	}
	return err
}

func (t *trail) searchInbox(ctx context.Context, e *env, schema string) error {
	inbox, err := inboxmiddleware.NewInbox(e.pool, inboxmiddleware.Config{Schema: schema}, nil)
	if err != nil {
		return err
	}
	defer inbox.Close()
	marks, err := inbox.Marks(ctx, t.MessageID)
	for _, mark := range marks {
		t.add("inbox", schema, "applied", entry{key: mark.Consumer, At: mark.AppliedAt})
	}
	return err
}

func (t *trail) searchIntents(ctx context.Context, e *env, schema string) error {
	store, err := e.intents(schema)
	if err != nil {
		return err
	}
	intents, err := store.List(ctx, intentstore.Filter{IDs: []string{t.MessageID}})
	for _, intent := range intents {
		t.add("intents", schema, string(intent.State), intentEntry(intent))
	}
	return err
}
