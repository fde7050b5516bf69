package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"time"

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

// p99 finds the peak rate of publishing transactions with a live consumer, and
// then measures the delays at half of it.
func p99(b *bench, name string) error {
	load := func(rate float64, delays *[]float64) func(*trial) {
		return func(t *trial) {
			pool, s := t.pool(writers), t.stopwatch()
			pub := t.pgmqPublisher(pool)
			t.route(s.handle, nil, t.pgmqSubscriber(t.pool(1, elsewhere), 0))
			t.timed(func() {
				began := time.Now()
				t.spread(writers, t.n, func(i int) error {
					if rate > 0 {
						time.Sleep(time.Until(began.Add(time.Duration(float64(i) / rate * float64(time.Second)))))
					}
					return s.send(pool, pub, i)
				})
				s.wait()
			})
			*delays = append(*delays, s.seconds...)
		}
	}
	_, peak, err := b.medians(pgmillOn(30_000, load(0, new([]float64))), nil)
	if err != nil {
		return err
	}
	var delays []float64
	if _, _, err = b.medians(pgmillOn(20_000, load(peak[0]/2, &delays)), nil); err == nil {
		fmt.Printf("%s peak=%.0f/s load=%.0f/s p50=%v p99=%v\n", name, peak[0], peak[0]/2, duration(quantile(delays, 0.5)), duration(quantile(delays, 0.99)))
	}
	return err
}
