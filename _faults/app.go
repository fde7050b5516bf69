package faults

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/envelopemarshal"
	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/outboxforwarder"
	"github.com/pgmill/pgmill/service"
	"github.com/pgmill/pgmill/transport"
)

// payload is what every message carries.
type payload struct {
	Key     int       `json:"key"`
	Version int       `json:"version"`
	At      time.Time `json:"at"`
	Trouble trouble   `json:"trouble,omitempty"`
}

type (
	entry   payload
	note    payload
	command payload
	tick    struct{}
)

// trouble is what a message does to its handler.
type trouble string

const (
	failsOnce trouble = "fails once"
	fails     trouble = "fails"
	kills     trouble = "kills"
)

// planted tells the trouble that should end with the message set aside.
func (t trouble) planted() bool { return t == fails || t == kills }

// killedByMessage is the exit code of a process that has met a message which kills.
const killedByMessage = 3

// mainHandler is the name in effects of the handlers that every release has.
const mainHandler = "main"

// A release is a version of the application. Each but the first has a handler
// and a destination of its own for notes.
type release int

const releases = 3

func (r release) next() release       { return (r + 1) % releases }
func (r release) handler() string     { return fmt.Sprintf("audit-%d", r) }
func (r release) destination() string { return fmt.Sprintf("copy-%d", r) }

// config leaves few attempts to spare, so that an outage which was counted as
// failures sets something aside. A command has more, since each process that dies
// under it costs one.
func (a *app) config(name serviceName) transport.Config {
	c := transport.Config{
		Service:   string(name),
		Transport: transports[name],
		Consumer:  transport.ConsumerConfig{Lease: a.Lease, MaxDeliveries: 3, RetryDelay: retryDelay, RetireAfter: 3 * a.Lease},
		Forwarder: outboxforwarder.Config{Lease: a.Lease, RetryDelay: retryDelay, MaxRetryDelay: time.Second},
		Intents:   intentstore.Config{Grace: a.Lease, MaxAttempts: 5, RetryDelay: retryDelay},
	}
	if name == onQueue {
		c.PGMQ.Publisher.Queue = string(name)
	}
	if name.usesBroker() {
		url := fmt.Sprintf("%s?heartbeat=%.0f", a.Broker, max(a.Lease.Seconds(), 1))
		c.AMQP = transport.AMQPConfig{URL: transport.Secret(url), Quorum: name == onQuorum, DisableStartupCheck: true}
	}
	c.Forwarder.Retired = []string{a.Release.next().destination(), a.Release.next().next().destination()}
	if a.Release > 0 {
		c.Forwarder.Destinations = []outboxforwarder.Destination{{
			Name: a.Release.destination(), Publisher: outboxforwarder.Func(a.copy),
			Filter: func(topic string, _ *message.Message) bool { return topic == name.noteTopic() },
		}}
	}
	return c
}

func (a *app) newService(ctx context.Context, name serviceName) (*service.Service, error) {
	contracts := envelopemarshal.MustNew(
		envelopemarshal.Contract[entry](string(name)+".entry", 1),
		envelopemarshal.Contract[note](name.noteTopic(), 1),
		envelopemarshal.Contract[command](string(name)+".command", 1),
		envelopemarshal.Contract[tick](string(name)+".tick", 1),
	)
	svc, err := service.New(ctx, a.pool, contracts, a.config(name))
	if err != nil {
		return nil, err
	}
	service.OnBatch(svc, "ledger", func(ctx context.Context, batch []*entry) error {
		all := make([]payload, len(batch))
		for i, e := range batch {
			all[i] = payload(*e)
		}
		return a.apply(ctx, mainHandler, all...)
	})
	service.On(svc, "journal", func(ctx context.Context, n *note) error { return a.apply(ctx, mainHandler, payload(*n)) })
	if own := a.Release.handler(); a.Release > 0 {
		service.On(svc, own, func(ctx context.Context, n *note) error { return a.apply(ctx, own, payload(*n)) })
	}
	service.Handle(svc, func(ctx context.Context, c *command) error {
		err := a.apply(ctx, mainHandler, payload(*c))
		// A command that dawdles and ignores its context leaves only the fence to stop it.
		if rand.IntN(4) == 0 {
			time.Sleep(20 * time.Millisecond)
		}
		return err
	})
	service.Handle(svc, func(ctx context.Context, _ *tick) error {
		occurrence, _ := intentstore.Occurrence(ctx)
		_, err := pgmill.Tx(ctx).Exec(ctx, `insert into ticks values ($1, $2)`, string(name), occurrence)
		return err
	})
	svc.Schedule("tick", "@every "+tickEvery.String(), tick{})
	return svc, nil
}

// Nothing in the table stops a repeat.
const applySQL = `insert into effects (key, version, at, handler)
	select *, $2::text from jsonb_to_recordset($1::text::jsonb) as m (key int, version int, at timestamptz)`

func (a *app) apply(ctx context.Context, handler string, batch ...payload) error {
	encoded, err := json.Marshal(batch)
	if err != nil {
		return err
	}
	if _, err := pgmill.Tx(ctx).Exec(ctx, applySQL, string(encoded), handler); err != nil {
		return err
	}
	for _, p := range batch {
		if err := a.misbehave(ctx, p, len(batch) == 1); err != nil {
			return err
		}
	}
	return nil
}

// copy is a destination.
func (a *app) copy(ctx context.Context, _ string, msg *message.Message) error {
	_, err := a.outside.Exec(ctx, applySQL, "["+string(msg.Payload)+"]", a.Release.destination())
	return err
}

var errPlanted = errors.New("this message fails on purpose")

// A batch that fails is split, so the one failure is saved for when the message is alone.
const firstTrySQL = `with noted as (insert into failed_once select $1, $2 where $3 on conflict do nothing)
	select not exists (select from failed_once where key = $1 and version = $2)`

func (a *app) misbehave(ctx context.Context, p payload, alone bool) error {
	switch p.Trouble {
	case "":
		return nil
	case failsOnce:
		var first bool
		if a.outside.QueryRow(ctx, firstTrySQL, p.Key, p.Version, alone).Scan(&first) != nil || !first {
			return nil
		}
		return errPlanted
	}
	// Once the fault is over, the message and any late copy of it merely fail.
	tag, err := pgmill.Tx(ctx).Exec(ctx, `select from keys where key = $1 and trouble_at = $2 for share`, p.Key, p.Version)
	if err != nil || tag.RowsAffected() == 0 {
		return errors.Join(errPlanted, err)
	}
	if p.Trouble == kills {
		os.Exit(killedByMessage)
	}
	return pgmill.RetryAfter(errPlanted, time.Hour)
}
