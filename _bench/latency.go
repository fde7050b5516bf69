package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/pgmill/pgmill/service"
	"github.com/pgmill/pgmill/transport"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill"
)

// stopwatch times each message from just before its COMMIT to its handler.
type stopwatch struct {
	*tally
	began     time.Time
	committed []atomic.Int64
	seconds   []float64
}

func (t *trial) stopwatch() *stopwatch {
	return &stopwatch{tally: t.tally(false), began: time.Now(), committed: make([]atomic.Int64, t.n), seconds: make([]float64, t.n)}
}

func (s *stopwatch) send(pool *pgxpool.Pool, pub message.Publisher, i int) error {
	return pgmill.InTx(s.t.ctx, pool, func(ctx context.Context, _ pgx.Tx) error {
		defer func() { s.committed[i].Store(int64(time.Since(s.began))) }()
		msg := s.t.message(i)
		msg.SetContext(ctx)
		return pub.Publish(topic, msg)
	})
}

func (s *stopwatch) stop(id string) {
	i := number(id)
	s.seconds[i] = (time.Since(s.began) - time.Duration(s.committed[i].Load())).Seconds()
	s.add(id)
}

func (s *stopwatch) handle(msg *message.Message) error {
	s.stop(msg.UUID)
	return nil
}

// trickle sends one message at a time, far enough apart for the system to go idle.
func (s *stopwatch) trickle(pool *pgxpool.Pool, pub message.Publisher) {
	random := rand.New(rand.NewPCG(1, 1))
	for i := range s.t.n {
		time.Sleep(time.Duration(60+random.IntN(100)) * time.Millisecond)
		s.t.check(s.send(pool, pub, i))
	}
	s.wait()
	s.t.result = quantile(s.seconds, 0.5)
}

// elsewhere gives a pool another name for the server, so that its subscribers
// are woken through Postgres as those of another process would be.
func elsewhere(c *pgxpool.Config) {
	host := c.ConnConfig.Host
	c.ConnConfig.Host, c.ConnConfig.Fallbacks = "elsewhere", []*pgconn.FallbackConfig{}
	c.ConnConfig.LookupFunc = func(context.Context, string) ([]string, error) { return []string{host}, nil }
}

func pickup(viaOutbox bool) func(*trial) {
	return func(t *trial) {
		pool, s := t.pool(4), t.stopwatch()
		var pub message.Publisher = t.pgmqPublisher(pool)
		if viaOutbox {
			t.background(t.forwarder(pool, pub).Run)
			pub = t.outbox(pool)
		}
		t.route(s.handle, nil, t.pgmqSubscriber(t.pool(1, elsewhere), 0))
		s.trickle(pool, pub)
	}
}

func longPollPickup(t *trial) {
	pool, reader, s := t.pool(4), t.pool(1), t.stopwatch()
	pub := t.pgmqPublisher(pool)
	t.background(func(ctx context.Context) error {
		for {
			batch, err := readPgmq(ctx, reader, `read_with_poll('bench', 60, 10, 5, 100)`)
			if err != nil {
				return err
			}
			for _, r := range batch {
				s.stop(r.id())
			}
		}
	})
	s.trickle(pool, pub)
}

// lateness reports how late timers run that are spread over ten seconds.
func lateness(b *bench, name string) error {
	const lead, span = 5 * time.Second, 10 * time.Second
	_, err := b.play(pgmillOn(10_000, func(t *trial) {
		c, seconds, first := t.tally(false), make([]float64, t.n), time.Now().Add(lead)
		due := func(i int) time.Time { return first.Add(span * time.Duration(i) / time.Duration(t.n)) }
		svc := t.serve(t.config(transport.Local), func(svc *service.Service) {
			service.Handle(svc, func(_ context.Context, o *order) error {
				i := number(o.ID)
				seconds[i] = time.Since(due(i)).Seconds()
				c.add(o.ID)
				return nil
			})
		})
		t.check(pgmill.InTx(t.ctx, t.admin, func(ctx context.Context, _ pgx.Tx) error {
			for i := range t.n {
				t.check(svc.Send(ctx, t.order(i), service.At(due(i))))
			}
			return nil
		}))
		if time.Now().After(first) {
			t.check(errors.New("the first timer was due before the last was set"))
		}
		c.wait()
		fmt.Printf("%s timers=%d least=%v p50=%v p99=%v\n", name, t.n,
			duration(quantile(seconds, 0)), duration(quantile(seconds, 0.5)), duration(quantile(seconds, 0.99)))
	}), b.shape)
	return err
}
