package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/admin"
	"github.com/pgmill/pgmill/internal/display"
	"github.com/pgmill/pgmill/internal/pgmq"
)

// exactness is the flag of the commands that may settle for an estimate.
type exactness struct {
	Exact bool `help:"Count every row, however long that takes."`
}

func (x exactness) budget() time.Duration {
	if x.Exact {
		return exactly
	}
	return quickly
}

func about(estimated bool, n int64) string { return fmt.Sprint(when(estimated && n > 0, "~"), n) }

func (c *terminal) noteEstimate(estimated bool) {
	if estimated {
		c.say("There was no time to read every row, so these are estimates. --exact counts them all.")
	}
}

type statusCmd struct{ exactness }

type status struct {
	Queues  []queueStatus  `json:"queues"`
	Schemas []schemaStatus `json:"schemas"`
	// These are totals.
	DeadLetters int64     `json:"deadLetters"`
	Unrouted    int64     `json:"unrouted"`
	Parked      int64     `json:"parked"`
	Kept        int64     `json:"kept"`
	Estimated   bool      `json:"estimated"`
	Problems    []problem `json:"problems"`
}

type queueStatus struct {
	Name     string   `json:"name"`
	Bindings []string `json:"bindings"`
	// Ready includes the blocked ones, and those that are still in the sql transport's log.
	Ready       int64   `json:"ready"`
	Blocked     int64   `json:"blocked"`
	InFlight    int64   `json:"inFlight"`
	Retrying    int64   `json:"retrying"`
	Delayed     int64   `json:"delayed"`
	DeadLetters int64   `json:"deadLetters"`
	OldestReady seconds `json:"oldestReadySeconds"`
	Paused      bool    `json:"paused"`
	Estimated   bool    `json:"estimated,omitzero"`
	Unreadable  bool    `json:"unreadable,omitzero"`
}

type schemaStatus struct {
	Name    string        `json:"name"`
	Outbox  outboxStatus  `json:"outbox"`
	Intents intentsStatus `json:"intents"`
}

// outboxStatus has the pending and delayed rows of the destination that has most.
type outboxStatus struct {
	Pending int64   `json:"pending"`
	Delayed int64   `json:"delayed"`
	Parked  int64   `json:"parked"`
	Lag     seconds `json:"lagSeconds"`
}

type intentsStatus struct {
	Open       int64   `json:"open"`
	Scheduled  int64   `json:"scheduled"`
	Kept       int64   `json:"kept"`
	OldestOpen seconds `json:"oldestOpenSeconds"`
}

type problem struct {
	Kind  admin.ProblemKind `json:"kind"`
	Text  string            `json:"text"`
	Fix   string            `json:"fix"`
	Count int64             `json:"count"`
}

func (c statusCmd) Run(ctx context.Context, e *env) error {
	a, err := e.admin(ctx, c.budget())
	if err == nil {
		err = e.requireSomething(ctx)
	}
	if err != nil {
		return err
	}
	e.adoptDeadLetters(ctx, a)
	stop := e.progress(func() string { return "Counting" })
	o, err := a.Overview(ctx, admin.Filter{})
	stop()
	if err != nil {
		return err
	}
	bindings, err := a.Bindings(ctx)
	e.warn(err)
	s := statusOf(o, bindings)
	err = e.result(s, func() { s.print(e.terminal) })
	for _, p := range o.Problems {
		if errors.Is(p.Err, pgmill.ErrNotMigrated) {
			return p.Err
		}
	}
	return err
}

func statusOf(o admin.Overview, bindings map[string][]string) *status {
	s := &status{Queues: []queueStatus{}, Schemas: []schemaStatus{}, Problems: []problem{}, Estimated: o.Estimated}
	for _, name := range o.Schemas {
		s.Schemas = append(s.Schemas, schemaStatus{name, outboxStatusOf(o, name), intentsStatusOf(o, name)})
	}
	for _, p := range o.Places {
		s.DeadLetters, s.Unrouted = s.DeadLetters+p.Counts[admin.Dead], s.Unrouted+p.Counts[admin.Unrouted]
		s.Parked, s.Kept = s.Parked+p.Counts[admin.Parked], s.Kept+p.Counts[admin.Kept]
		if (p.Store == admin.Queue || p.Store == admin.Log) && p.Name != "" && p.Name != pgmq.Unrouted.String() {
			s.queue(p.Name, bindings[p.Name]).add(p)
		}
	}
	for _, p := range o.Problems {
		if p.Kind != admin.SetAside {
			s.Problems = append(s.Problems, problem{p.Kind, display.Redact(p.Text), p.Fix, p.Count})
		}
	}
	return s
}

// queue returns the line of a queue, which it adds if need be.
func (s *status) queue(name string, bindings []string) *queueStatus {
	i, found := slices.BinarySearchFunc(s.Queues, name, func(q queueStatus, name string) int { return cmp.Compare(q.Name, name) })
	if !found {
		s.Queues = slices.Insert(s.Queues, i, queueStatus{Name: name, Bindings: orEmpty(bindings)})
	}
	return &s.Queues[i]
}

func (q *queueStatus) add(p admin.Place) {
	q.Ready += p.Counts[admin.Ready] + p.Counts[admin.Blocked]
	q.Blocked += p.Counts[admin.Blocked]
	q.InFlight += p.Counts[admin.Running]
	q.Retrying += p.Counts[admin.Retrying]
	q.Delayed += p.Counts[admin.Scheduled]
	q.DeadLetters += p.Counts[admin.Dead]
	q.OldestReady = max(q.OldestReady, secondsOf(p.OldestReady))
	q.Paused, q.Estimated, q.Unreadable = q.Paused || p.Paused, q.Estimated || p.Estimated, q.Unreadable || p.Unreadable
}

func outboxStatusOf(o admin.Overview, schema string) (s outboxStatus) {
	for _, p := range o.Places {
		if p.Store == admin.Outbox && p.Schema == schema {
			s = outboxStatus{max(s.Pending, p.Backlog()), max(s.Delayed, p.Counts[admin.Scheduled]), s.Parked + p.Counts[admin.Parked], max(s.Lag, secondsOf(p.Oldest))}
		}
	}
	return s
}

func intentsStatusOf(o admin.Overview, schema string) (s intentsStatus) {
	for _, p := range o.Places {
		if p.Store == admin.Intents && p.Schema == schema {
			s = intentsStatus{s.Open + p.Backlog(), s.Scheduled + p.Counts[admin.Scheduled], s.Kept + p.Counts[admin.Kept], max(s.OldestOpen, secondsOf(p.Oldest))}
		}
	}
	return s
}

func (s *status) print(c *terminal) {
	queues := table{{"QUEUE", "READY", "BLOCKED", "IN FLIGHT", "RETRYING", "DELAYED", "DEAD", "OLDEST READY", "BINDINGS"}}
	for _, q := range s.Queues {
		n := func(n int64) string { return cmp.Or(when(q.Unreadable && n == 0, "?"), about(q.Estimated, n)) }
		queues.add(q.Name, n(q.Ready), n(q.Blocked), n(q.InFlight), n(q.Retrying), n(q.Delayed), n(q.DeadLetters), q.OldestReady, strings.Join(q.Bindings, " "))
	}
	schemas := table{{"SCHEMA", "OUTBOX", "DELAYED", "LAG", "PARKED", "OPEN INTENTS", "OLDEST OPEN", "TIMERS", "KEPT"}}
	for _, m := range s.Schemas {
		schemas.add(m.Name, m.Outbox.Pending, m.Outbox.Delayed, m.Outbox.Lag, m.Outbox.Parked, m.Intents.Open, m.Intents.OldestOpen, m.Intents.Scheduled, m.Intents.Kept)
	}
	for _, t := range []table{queues, schemas} {
		if len(t) > 1 {
			c.table(t)
			c.say("")
		}
	}
	c.say("Set aside: %s, %s, %s, %s.", counted(s.DeadLetters, admin.Noun(admin.Dead)), counted(s.Unrouted, admin.Noun(admin.Unrouted)),
		counted(s.Parked, admin.Noun(admin.Parked)), counted(s.Kept, admin.Noun(admin.Kept)))
	for _, p := range s.Problems {
		c.say("Note: %s. %s", oneLine(p.Text), p.Fix)
	}
	c.noteEstimate(s.Estimated)
}
