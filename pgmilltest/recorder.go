package pgmilltest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/envelopemarshal"
	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/intents"
	"github.com/pgmill/pgmill/internal/standin"
	"github.com/pgmill/pgmill/internal/wire"
	"github.com/pgmill/pgmill/service"
	"github.com/pgmill/pgmill/transport"
)

// Recorder is a service without a database. Call a handler yourself or with
// [Recorder.Deliver], and then look at [Published], [Sent], [Scheduled] and
// [Recorder.Cancelled]. There is no transaction, so pgmill.Tx returns nil, and
// so do the service's Transport, Runner and Broadcasts.
type Recorder struct {
	*service.Service
	t         testing.TB
	contracts *envelopemarshal.Marshaler
	test      standin.Test

	mu  sync.Mutex // Guards log.
	log []*record
}

type act int

const (
	published act = iota
	sent
	scheduled
	cancelled
)

type record struct {
	act act
	id  string
	msg *message.Message
	due time.Time
	// by is the run of a handler by Deliver, or nil.
	by *intents.Run
}

// NewRecorder returns a recorder for a test. The options are those of service.New.
func NewRecorder(t testing.TB, contracts *envelopemarshal.Marshaler, opts ...service.Option) *Recorder {
	t.Helper()
	r := &Recorder{t: t, contracts: contracts}
	r.test.Events, r.test.Commands = sink{r, published}, sink{r, sent}
	var err error
	r.Service, err = service.New(standin.With(t.Context(), &r.test), nil, contracts, transport.Config{}, opts...)
	check(t, err)
	return r
}

// sink stands in for the outbox or the runner.
type sink struct {
	*Recorder
	act act
}

func (s sink) Publish(_ string, msgs ...*message.Message) error {
	for _, msg := range msgs {
		delay, err := wire.ParseDelay(msg.Metadata)
		if err != nil {
			return err
		}
		rec := &record{act: s.act, id: msg.UUID, msg: msg, due: delay.Until}
		if delay.For > 0 {
			rec.due = time.Now().Add(delay.For)
		}
		if !rec.due.IsZero() {
			rec.act = scheduled
		}
		s.add(msg.Context(), rec)
	}
	return nil
}

func (s sink) Cancel(ctx context.Context, id string) (bool, error) {
	s.add(ctx, &record{act: cancelled, id: id})
	return true, nil
}

func (sink) Await(context.Context, string) ([]byte, error) {
	return nil, failure.Config("Await", "a Recorder runs no commands, so no result would come; use a Harness")
}

func (r *Recorder) add(ctx context.Context, rec *record) {
	r.mu.Lock()
	defer r.mu.Unlock()
	rec.by = intents.From(ctx)
	r.log = append(r.log, rec)
}

// Deliver calls each registered handler of an event or a command, under ctx. It
// returns their errors, and forgets what a failed handler did, as a rollback would.
func (r *Recorder) Deliver(ctx context.Context, eventOrCommand any) error {
	r.t.Helper()
	msg, err := r.contracts.Marshal(eventOrCommand)
	check(r.t, err)
	name := r.contracts.Name(eventOrCommand)
	registered := r.test.Registered()
	check(r.t, registered.Mistakes)
	handlers := slices.DeleteFunc(registered.Handlers, func(h standin.Handler) bool { return h.Topic != name })
	if len(handlers) == 0 {
		r.t.Fatalf("pgmilltest: no handler of %s is registered", name)
	}
	var errs []error
	for _, h := range handlers {
		run, offered := &intents.Run{ID: msg.UUID}, msg.Copy()
		offered.SetContext(delivery.Begin(intents.With(ctx, run), offered))
		if err := failure.Safe(h.Handle(offered)); err != nil {
			errs = append(errs, fmt.Errorf("%s in handler %q: %w", name, h.Name, err))
			r.mu.Lock()
			r.log = slices.DeleteFunc(r.log, func(rec *record) bool { return rec.by == run })
			r.mu.Unlock()
		}
	}
	return errors.Join(errs...)
}

// Reset forgets all that has been recorded.
func (r *Recorder) Reset() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.log = nil
}

// Timer is a command or an event that was given a delay.
type Timer[T any] struct {
	ID    string
	Due   time.Time
	Value T
}

// Source is a [Recorder] or a [Harness].
type Source interface {
	records(act) (testing.TB, *envelopemarshal.Marshaler, []*record)
}

// Published returns the events of type T that have been published, in order. A
// Recorder leaves out those with a delay, and a Harness those that have not
// committed or are not yet due.
func Published[T any](from Source) []T { return values(recorded[T](from, published)) }

// Sent returns the commands of type T that were sent without a delay, in order.
func Sent[T any](r *Recorder) []T { return values(recorded[T](r, sent)) }

// Scheduled returns the commands or events of type T that were given a delay, in
// order. It includes those that were then replaced or cancelled.
func Scheduled[T any](r *Recorder) []Timer[T] { return recorded[T](r, scheduled) }

// Cancelled returns the ids that were cancelled, in order.
func (r *Recorder) Cancelled() (ids []string) {
	_, _, all := r.records(cancelled)
	for _, rec := range all {
		ids = append(ids, rec.id)
	}
	return ids
}

func (r *Recorder) records(a act) (testing.TB, *envelopemarshal.Marshaler, []*record) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.t, r.contracts, slices.DeleteFunc(slices.Clone(r.log), func(rec *record) bool { return rec.act != a })
}

// recorded decodes the messages, so that a test sees what a handler would.
func recorded[T any](from Source, a act) (found []Timer[T]) {
	t, contracts, all := from.records(a)
	// A type without a contract would otherwise pass for one that was never sent.
	if _, err := contracts.HandlerTopic(new(T)); errors.Is(err, envelopemarshal.ErrUnknownContract) {
		check(t, err)
	}
	for _, rec := range all {
		if rec.msg.Metadata[wire.Name] == contracts.Name(new(T)) {
			timer := Timer[T]{ID: rec.id, Due: rec.due}
			check(t, contracts.Unmarshal(rec.msg, &timer.Value))
			found = append(found, timer)
		}
	}
	return found
}

func values[T any](timers []Timer[T]) (all []T) {
	for _, timer := range timers {
		all = append(all, timer.Value)
	}
	return all
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("pgmilltest: %v", err)
	}
}
