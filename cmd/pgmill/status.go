package main

import (
	"context"
	"strings"

	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/outboxforwarder"
)

type statusCmd struct{}

type status struct {
	Queues  []queueStatus  `json:"queues"`
	Schemas []schemaStatus `json:"schemas"`
	// These are totals, with those of the amqp or sql transport that the config names.
	DeadLetters int64 `json:"deadLetters"`
	Unrouted    int64 `json:"unrouted"`
	Parked      int64 `json:"parked"`
	Kept        int   `json:"kept"`
}

type queueStatus struct {
	Name        string   `json:"name"`
	Bindings    []string `json:"bindings"`
	Ready       int64    `json:"ready"`
	InFlight    int64    `json:"inFlight"`
	Retrying    int64    `json:"retrying"`
	Delayed     int64    `json:"delayed"`
	DeadLetters int64    `json:"deadLetters"`
	OldestReady seconds  `json:"oldestReadySeconds"`
}

type schemaStatus struct {
	Name    string        `json:"name"`
	Outbox  outboxStatus  `json:"outbox"`
	Intents intentsStatus `json:"intents"`
}

type outboxStatus struct {
	Pending int64   `json:"pending"`
	Parked  int64   `json:"parked"`
	Lag     seconds `json:"lagSeconds"`
}

func outboxStatusOf(s outboxforwarder.Stats) outboxStatus {
	return outboxStatus{s.Pending, s.Parked, secondsOf(s.OldestDue)}
}

type intentsStatus struct {
	Open       int     `json:"open"`
	Kept       int     `json:"kept"`
	OldestOpen seconds `json:"oldestOpenSeconds"`
}

func (statusCmd) Run(ctx context.Context, e *env) error {
	stop := e.progress(func() string { return "Counting" })
	s, err := readStatus(ctx, e)
	stop()
	if err != nil {
		return err
	}
	return e.result(s, func() { s.print(e.console) })
}

func readStatus(ctx context.Context, e *env) (*status, error) {
	all, err := everywhere(ctx, e)
	if err != nil {
		return nil, err
	}
	s := &status{Queues: []queueStatus{}, Schemas: []schemaStatus{}}
	if all.pgmq != nil {
		queues, err := all.pgmq.Metrics(ctx)
		if err != nil {
			return nil, err
		}
		for _, q := range queues {
			if s.DeadLetters += q.Dead; q.Queue == unroutedQueue {
				s.Unrouted += q.Ready + q.InFlight + q.Retrying + q.Delayed
				continue
			}
			s.Queues = append(s.Queues, queueStatus{
				q.Queue, append([]string{}, q.Bindings...), q.Ready, q.InFlight, q.Retrying, q.Delayed, q.Dead, secondsOf(q.OldestReady),
			})
		}
	}
	for _, schema := range all.schemas {
		if err := s.addSchema(ctx, e, schema); err != nil {
			return nil, err
		}
	}
	for state, shelf := range all.shelves {
		n, err := shelf.Count(ctx)
		if err != nil {
			return nil, err
		}
		if state == deadLetter {
			s.DeadLetters += int64(n)
		} else {
			s.Unrouted += int64(n)
		}
	}
	return s, nil
}

func (s *status) addSchema(ctx context.Context, e *env, schema string) error {
	outbox, err := outboxforwarder.NewAdmin(e.pool, schema)
	if err != nil {
		return err
	}
	stats, err := outbox.Stats(ctx)
	if err != nil {
		return err
	}
	store, err := e.intents(schema)
	if err != nil {
		return err
	}
	counts, err := store.Count(ctx, intentstore.Filter{})
	s.Schemas = append(s.Schemas, schemaStatus{schema, outboxStatusOf(stats), intentsStatus{counts.Open, counts.Kept, secondsOf(counts.OldestOpen)}})
	s.Parked += stats.Parked
	s.Kept += counts.Kept
	return err
}

func (s *status) print(c *console) {
	queues := table{{"QUEUE", "READY", "IN FLIGHT", "RETRYING", "DELAYED", "DEAD", "OLDEST READY", "BINDINGS"}}
	for _, q := range s.Queues {
		queues.add(q.Name, q.Ready, q.InFlight, q.Retrying, q.Delayed, q.DeadLetters, q.OldestReady, strings.Join(q.Bindings, " "))
	}
	schemas := table{{"SCHEMA", "OUTBOX", "LAG", "PARKED", "OPEN INTENTS", "OLDEST OPEN", "KEPT"}}
	for _, m := range s.Schemas {
		schemas.add(m.Name, m.Outbox.Pending, m.Outbox.Lag, m.Outbox.Parked, m.Intents.Open, m.Intents.OldestOpen, m.Intents.Kept)
	}
	for _, t := range []table{queues, schemas} {
		if len(t) > 1 {
			c.table(t)
			c.say("")
		}
	}
	c.say("Set aside: %s, %s, %s, %s.", counted(s.DeadLetters, kinds["dead"].noun), counted(s.Unrouted, kinds["unrouted"].noun),
		counted(s.Parked, kinds["parked"].noun), counted(s.Kept, kinds["kept"].noun))
}
