package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/pgmill/pgmill/admin"
	"github.com/pgmill/pgmill/internal/pgmq"
	"github.com/pgmill/pgmill/transport"
)

// choice is the arguments that pick entries. An entry must pass every flag.
type choice struct {
	Names       []given `arg:"" optional:"" name:"ref-or-id" help:"Refs from a listing, or message ids."`
	State       []given `placeholder:"STATE" help:"Only these states: ready, running, retrying, scheduled, blocked, parked, dead, unrouted, kept or done."`
	Service     given   `placeholder:"NAME" help:"Only this service's."`
	Queue       given   `placeholder:"NAME" xor:"place" help:"Only this queue's."`
	Destination given   `placeholder:"NAME" xor:"place" help:"Only outbox rows for this destination."`
	Topic       given   `placeholder:"TOPIC" help:"Only this topic."`
	Key         given   `placeholder:"KEY" help:"Only this key, such as an order's id."`
	ID          given   `placeholder:"ID" help:"Only this message id."`
	Reason      given   `placeholder:"TEXT" help:"Only those whose reason contains this text."`
	Payload     given   `placeholder:"TEXT" help:"Only those whose payload contains this text."`
	Group       given   `placeholder:"ID" help:"Only this group of pgmill failures."`
	OlderThan   age     `placeholder:"AGE" help:"Only those stored or set aside longer ago than this, such as 12h or 30d."`
	Since       moment  `placeholder:"TIME" help:"Only those stored or set aside since this time or age."`
}

func (c choice) narrows() bool { return !reflect.ValueOf(c).IsZero() }

// search is the entries that a command is about: those that match any of its filters.
type search struct {
	*env
	admin   *admin.Admin
	noun    string
	filters []admin.Filter
}

// search connects, and narrows the choice to the config's service. With a verb, it
// keeps to the entries which that applies to.
func (c choice) search(ctx context.Context, e *env, k kind, v admin.Verb, budget time.Duration) (*search, error) {
	f, err := c.filter(k, v)
	if err != nil {
		return nil, err
	}
	s := &search{env: e, noun: k.noun()}
	if s.admin, err = e.admin(ctx, budget); err != nil {
		return nil, err
	}
	if err := cmp.Or(e.requireSomething(ctx), s.confine(ctx, f, k)); err != nil {
		return nil, err
	}
	e.adoptDeadLetters(ctx, s.admin)
	if err := s.refuseSharedID(ctx, string(c.ID), v); err != nil {
		return nil, err
	}
	if len(c.Names) > 0 {
		err = s.resolve(ctx, texts[string](c.Names), v)
	}
	return s, err
}

func (c choice) filter(k kind, v admin.Verb) (admin.Filter, error) {
	f := admin.Filter{
		States: texts[admin.State](c.State), Service: string(c.Service), Place: string(c.Queue + c.Destination),
		Topic: string(c.Topic), Key: string(c.Key), MessageID: string(c.ID), Reason: string(c.Reason), Payload: string(c.Payload),
		Group: string(c.Group), OlderThan: time.Duration(c.OlderThan), Since: c.Since.Time,
	}
	allowed := admin.States()
	if k != "" {
		allowed = []admin.State{admin.State(k)}
	} else if v != "" {
		allowed = v.States()
	}
	// A flag that cannot narrow a command is refused, lest the operator count on it.
	for _, state := range f.States {
		if !slices.Contains(allowed, state) {
			return f, usage("--state %.40q does not apply here; choose from %s", state, allowed)
		}
	}
	if f.States == nil && (k != "" || v != "") {
		f.States = allowed
	}
	switch state := admin.State(k); {
	case c.Queue != "" && (state == admin.Parked || state == admin.Kept):
		return f, usage("--queue applies only to a queue's messages")
	case c.Destination != "" && state != "" && state != admin.Parked:
		return f, usage("--destination applies only to outbox rows")
	case c.Queue != "":
		f.Store = admin.Queue
	case c.Destination != "":
		f.Store = admin.Outbox
	}
	return f, nil
}

// confine makes filters for the parts of the database that --schema, or else the
// config, names.
func (s *search) confine(ctx context.Context, f admin.Filter, k kind) error {
	add := func(store admin.Store, schema, place string) {
		if part := f; store == "" || cmp.Or(f.Store, store) == store {
			part.Store, part.Schema, part.Place = cmp.Or(store, f.Store), schema, cmp.Or(f.Place, place)
			s.filters = append(s.filters, part)
		}
	}
	state, queue := admin.State(k), s.ownQueue()
	if state == admin.Parked || state == admin.Kept {
		if _, err := s.ownSchemas(ctx); err != nil {
			return err
		}
	}
	switch {
	case len(s.flags.Schema) > 0:
		for _, schema := range s.namedSchemas() {
			add("", schema, "")
		}
		return nil
	case f.Service != "" || s.flags.Config == "" && queue == "" && len(s.namedSchemas()) == 0:
		add("", "", "")
		return nil
	}
	schemas := s.namedSchemas()
	if len(schemas) == 0 && s.flags.Config != "" {
		schemas = orDefaultSchema(nil)
	} else if len(schemas) == 0 {
		schemas = []string{""}
	}
	// Services may share a schema.
	f.Owner = cmp.Or(s.config.Forwarder.Service, s.config.Service)
	for _, schema := range schemas {
		add(admin.Outbox, schema, "")
		if s.config.Transport == transport.SQL {
			add(admin.Log, schema, "")
		}
	}
	f.Owner = ""
	if add(admin.Queue, "", queue); s.onPGMQ() && queue != "" && f.Place == "" {
		add(admin.Queue, "", pgmq.Unrouted.String())
	}
	f.Owner = cmp.Or(s.config.Intents.Service, s.config.Service)
	for _, schema := range schemas {
		add(admin.Intents, schema, "")
	}
	return nil
}

// all yields the entries, and the errors of the tables that cannot be read.
func (s *search) all(ctx context.Context, change func(*admin.Filter)) iter.Seq2[admin.Entry, error] {
	return func(yield func(admin.Entry, error) bool) {
		for _, f := range s.filters {
			change(&f)
			for e, err := range s.admin.All(ctx, f) {
				if !yield(e, err) {
					return
				}
			}
		}
	}
}

// resolve narrows the search to the entries that have these refs or message ids. A
// name that matches nothing is an error.
func (s *search) resolve(ctx context.Context, names []string, v admin.Verb) error {
	defer s.progress(func() string { return "Searching" })()
	var refs []string
	var errs []error
	find := func(change func(*admin.Filter)) (found bool) {
		for e, err := range s.all(ctx, change) {
			if errs = append(errs, err); err == nil {
				refs, found = append(refs, e.Ref), true
			}
		}
		return found
	}
	find(func(f *admin.Filter) { f.Refs = names })
	byRef := slices.Sorted(slices.Values(refs))
	for _, name := range names {
		if _, isRef := slices.BinarySearch(byRef, name); isRef {
			continue
		}
		if err := s.refuseSharedID(ctx, name, v); err != nil {
			return err
		}
		if !find(func(f *admin.Filter) { f.MessageID = name }) {
			missing := fmt.Errorf("no %s%s matches %.100q", s.noun, when(v != "" && s.noun == "message", fmt.Sprintf(" in the states %s", v.States())), name)
			return errors.Join(append([]error{missing, s.inOtherState(ctx, name, v)}, errs...)...)
		}
	}
	for i := range s.filters {
		s.filters[i].Refs = refs
	}
	return nil
}

// refuseSharedID keeps a verb from an id that several services have each given to a
// command of their own.
func (s *search) refuseSharedID(ctx context.Context, id string, v admin.Verb) error {
	var ids []string
	for _, f := range s.filters {
		if id == "" || v == "" || cmp.Or(f.Store, admin.Intents) != admin.Intents {
			continue
		}
		f.Store, f.MessageID = admin.Intents, id
		page, err := s.admin.List(ctx, f)
		if err != nil {
			return err
		}
		ids = append(ids, each(page.Entries, func(e admin.Entry) string { return e.MessageID })...)
	}
	if ids = distinct(ids); len(ids) > 1 {
		return usage("%.100q could be any of %s; give the one you mean, or its ref", id, listed(ids))
	}
	return nil
}

// inOtherState says what can be done with a named entry that a verb does not apply to.
func (s *search) inOtherState(ctx context.Context, name string, v admin.Verb) error {
	if v == "" {
		return nil
	}
	for _, by := range []admin.Filter{{Refs: []string{name}}, {MessageID: name}} {
		for e, err := range s.all(ctx, func(f *admin.Filter) { f.States, f.Refs, f.MessageID = nil, by.Refs, by.MessageID }) {
			if err != nil {
				continue
			}
			verbs := distinct(each([]admin.Verb{admin.Retry, admin.RunNow, admin.Cancel, admin.Discard},
				func(v admin.Verb) string { return when(slices.Contains(v.States(), e.State), string(v)) }))
			return fmt.Errorf("it is %s%s", e.State, when(len(verbs) > 0, "; use pgmill "+strings.Join(verbs, " or ")))
		}
	}
	return nil
}

// requireService is called when nothing matches, to tell a misspelt service from a quiet one.
func (s *search) requireService(ctx context.Context, c choice) error {
	if c.Service == "" {
		return nil
	}
	o, err := s.admin.Overview(ctx, admin.Filter{Service: string(c.Service)})
	if err == nil && len(o.Places) == 0 {
		err = fmt.Errorf("no queue, destination or message belongs to a service %.100q; see pgmill services", c.Service)
	}
	return err
}
