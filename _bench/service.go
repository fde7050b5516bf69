package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"strings"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/envelopemarshal"
	"github.com/pgmill/pgmill/service"
	"github.com/pgmill/pgmill/transport"
)

// order is the event of the end-to-end rows. Both sides encode and decode it.
type order struct {
	ID   string          `json:"id"`
	Body json.RawMessage `json:"body"`
}

type quote order

var contracts = envelopemarshal.MustNew(envelopemarshal.Contract[order]("bench.order", 1), envelopemarshal.Contract[quote]("bench.quote", 1))

func (t *trial) order(i int) order { return order{messageID(i), t.bodies[i%len(t.bodies)]} }

// config names a service with a queue that no other trial has used.
func (t *trial) config(name string) transport.Config {
	config := transport.Config{Service: fmt.Sprintf("bench-%.8s", watermill.NewUUID()), Transport: name}
	if name == transport.AMQP {
		config.AMQP.URL = transport.Secret(t.amqpURL())
		t.later(func() { t.resetBroker(config.Service) })
	}
	return config
}

// serve runs a replica on a pool of its own, after register has added its handlers.
func (t *trial) serve(config transport.Config, register func(*service.Service)) *service.Service {
	svc := must(service.New(t.ctx, t.pool(writers), contracts, config, service.WithLogger(slog.New(slog.DiscardHandler))))(t)
	register(svc)
	t.background(svc.Run)
	t.await(svc.Running())
	return svc
}

// untilSettled waits until the last ack of a service is written.
func (t *trial) untilSettled(config transport.Config) {
	table := "pgmill.queue"
	if strings.HasPrefix(config.Transport, "pgmq") {
		table = `pgmq."q_` + config.Service + `"`
	}
	t.until(`(select max(msg_id) from ` + table + `) is null`)
}

// oneByOne and batched add the handler that makes one insert for each order.
func oneByOne(svc *service.Service, c *tally) {
	service.On(svc, "bench", func(ctx context.Context, o *order) error {
		_, err := pgmill.Tx(ctx).Exec(ctx, insertEffect, o.ID)
		c.add(o.ID)
		return err
	})
}

func batched(svc *service.Service, c *tally) {
	service.OnBatch(svc, "bench", func(ctx context.Context, orders []*order) error {
		inserts := &pgx.Batch{}
		for _, o := range orders {
			inserts.Queue(insertEffect, o.ID)
			c.add(o.ID)
		}
		return pgmill.Tx(ctx).SendBatch(ctx, inserts).Close()
	})
}

func (t *trial) placeOrders(business *pgxpool.Pool, svc *service.Service) {
	t.spread(writers, t.n, func(i int) error { return t.placeOrderWith(business, svc, i) })
}

func (t *trial) placeOrderWith(business *pgxpool.Pool, svc *service.Service, i int) error {
	return pgmill.InTx(t.ctx, business, func(ctx context.Context, tx pgx.Tx) error {
		must(tx.Exec(ctx, insertOrder, messageID(i)))(t)
		return svc.Publish(ctx, t.order(i), t.keyed(i)...)
	})
}

func (t *trial) keyed(i int) []service.SendOption {
	if t.keys == 0 {
		return nil
	}
	return []service.SendOption{service.Key(t.key(i))}
}

// endToEnd sets nothing but the service's name and transport.
func endToEnd(name string, handler func(*service.Service, *tally)) func(*trial) {
	return func(t *trial) {
		business, config, c := t.pool(writers), t.config(name), t.tally(false)
		svc := t.serve(config, func(svc *service.Service) { handler(svc, c) })
		t.timed(func() {
			t.placeOrders(business, svc)
			c.wait()
			t.untilSettled(config)
		})
		t.expectEffects()
	}
}

// backlog publishes every order while the service's queue is paused, and times their handling.
func (t *trial) backlog(config transport.Config, svc *service.Service, c *tally) {
	t.exec(`insert into pgmill.pauses (kind, name) values ('queue', '` + config.Service + `')`)
	for from := 0; from < t.n; from += 1000 {
		t.check(pgmill.InTx(t.ctx, t.admin, func(ctx context.Context, _ pgx.Tx) error {
			for i := from; i < min(from+1000, t.n); i++ {
				t.check(svc.Publish(ctx, t.order(i), t.keyed(i)...))
			}
			return nil
		}))
	}
	t.until(`(select max(id) from pgmill.outbox) is null`)
	t.exec(`analyze`)
	// A replica looks for the end of a pause only now and then, so the clock starts with the first message.
	t.exec(`checkpoint`)
	t.exec(`delete from pgmill.pauses`)
	t.await(c.begun)
	t.clocked(func() {
		c.wait()
		t.untilSettled(config)
	})
}

func inboxBatch(t *trial) {
	config, c := t.config(transport.PGMQQueue), t.tally(true)
	t.backlog(config, t.serve(config, func(svc *service.Service) { batched(svc, c) }), c)
	t.expectEffects()
}

// replicas prints, for each transport, the rate of four replicas over that of one.
func replicas(b *bench, name string) error {
	on := func(name string, count int) func(*trial) {
		return func(t *trial) {
			config, c := t.config(name), t.tally(true)
			config.Consumer.Concurrency = 8
			var svc *service.Service
			for range count {
				svc = t.serve(config, func(svc *service.Service) {
					service.On(svc, "bench", func(_ context.Context, o *order) error {
						c.add(o.ID)
						time.Sleep(20 * time.Millisecond)
						return nil
					})
				})
			}
			t.backlog(config, svc, c)
		}
	}
	for _, peer := range [][2]string{{"pgmq", transport.PGMQQueue}, {"amqp", transport.AMQP}, {"sql", transport.SQL}} {
		if !b.wants(peer[0]) {
			continue
		}
		if err := compare(pgmillOn(3200, on(peer[1], 4)), side{peer[0], 400, on(peer[1], 1), 3.6})(b, name); err != nil {
			return err
		}
	}
	return nil
}

// awaiting times calls whose result another replica computes.
func awaiting(t *trial) {
	config := t.config(transport.Local)
	t.serve(config, func(svc *service.Service) {
		service.HandleCall(svc, func(_ context.Context, q *quote) (string, error) { return q.ID, nil })
	})
	caller := t.serve(t.config(transport.Local), func(*service.Service) {})
	t.timed(func() {
		t.spread(writers, t.n, func(i int) error {
			id, err := service.Call[string](t.ctx, caller, quote(t.order(i)), t.keyed(i)...)
			if err == nil && id != messageID(i) {
				err = fmt.Errorf("call %d got the result %q", i, id)
			}
			return err
		})
	})
}

// everyReplica times events until both of two replicas have seen them.
func everyReplica(t *trial) {
	business, config, tallies := t.pool(writers), t.config(transport.PGMQQueue), []*tally{t.tally(false), t.tally(false)}
	var svc *service.Service
	for _, c := range tallies {
		svc = t.serve(config, func(svc *service.Service) {
			service.OnEveryReplica(svc, func(_ context.Context, o *order) error {
				c.add(o.ID)
				return nil
			})
		})
	}
	t.timed(func() {
		t.placeOrders(business, svc)
		for _, c := range tallies {
			c.wait()
		}
	})
}

// soak prints the rate of e2e's tenth minute under an old snapshot over that of its first.
func soak(b *bench, name string) error {
	const minutes = 10
	step := time.Duration(b.scale * float64(time.Minute))
	var placed, handled atomic.Int64
	var rates []float64
	_, err := b.playWithin(2*minutes*step+trialTimeout, pgmillOn(1, func(t *trial) {
		snapshot := t.oldSnapshot()
		defer func() { t.check(snapshot.Rollback(t.ctx)) }()
		business := t.pool(writers)
		svc := t.serve(t.config(transport.PGMQQueue), func(svc *service.Service) {
			service.On(svc, "bench", func(ctx context.Context, o *order) error {
				_, err := pgmill.Tx(ctx).Exec(ctx, insertEffect, o.ID)
				handled.Add(1)
				return err
			})
		})
		for range minutes {
			began, before := time.Now(), handled.Load()
			t.spread(writers, writers, func(int) (err error) {
				for err == nil && time.Since(began) < step {
					// The writers would otherwise leave the handlers behind.
					if placed.Load()-handled.Load() > 5000 {
						time.Sleep(time.Millisecond)
						continue
					}
					err = t.placeOrderWith(business, svc, int(placed.Add(1)))
				}
				return err
			})
			rates = append(rates, float64(handled.Load()-before)/time.Since(began).Seconds())
		}
	}), b.shape)
	if err == nil {
		report(name, side{name: "first-minute", target: 0.8}, rates[minutes-1]/rates[0], fmt.Sprintf("rates=%.0f", rates))
	}
	return err
}
