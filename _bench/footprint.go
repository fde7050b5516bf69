package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// queryCounter counts every statement, those in batches too.
type queryCounter struct{ atomic.Int64 }

func (c *queryCounter) TraceQueryStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryStartData) context.Context {
	c.Add(1)
	return ctx
}
func (c *queryCounter) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData) {}
func (c *queryCounter) TraceBatchStart(ctx context.Context, _ *pgx.Conn, data pgx.TraceBatchStartData) context.Context {
	c.Add(int64(data.Batch.Len()))
	return ctx
}
func (c *queryCounter) TraceBatchQuery(context.Context, *pgx.Conn, pgx.TraceBatchQueryData) {}
func (c *queryCounter) TraceBatchEnd(context.Context, *pgx.Conn, pgx.TraceBatchEndData)     {}

// idle reports what 50 subscriptions cost while nothing happens.
func idle(b *bench, name string) error {
	const settle, watch = 6 * time.Second, 24
	_, err := b.play(pgmillOn(1, func(t *trial) {
		var queries queryCounter
		config := must(pgxpool.ParseConfig(t.url))(t)
		config.ConnConfig.Tracer, config.ConnConfig.RuntimeParams["application_name"] = &queries, "idle"
		pool := must(pgxpool.NewWithConfig(t.ctx, config))(t)
		t.later(pool.Close)
		sub := t.pgmqSubscriber(pool, 0)
		for i := range 50 {
			must(sub.Subscribe(t.ctx, fmt.Sprint("idle_", i)))(t)
		}
		time.Sleep(settle)
		queries.Store(0)
		began, connections := time.Now(), 0
		for range watch {
			time.Sleep(time.Second)
			connections = max(connections, t.count(`select count(*) from pg_stat_activity where application_name = 'idle'`))
		}
		fmt.Printf("%s subscriptions=50 queries=%.1f/s connections=%d\n", name, float64(queries.Load())/time.Since(began).Seconds(), connections)
	}), b.shape)
	return err
}

// idleQueues reports what 2,000 idle queues cost the database, and how soon a message in one is handled.
func idleQueues(b *bench, name string) error {
	const queues, settle, watch = 2000, 10 * time.Second, 12 * time.Second
	_, err := b.play(pgmillOn(20, func(t *trial) {
		pool, s := t.pool(4, func(c *pgxpool.Config) { c.ConnConfig.RuntimeParams["application_name"] = "idle" }), t.stopwatch()
		sub := t.pgmqSubscriber(pool, 0)
		t.spread(4, queues-1, func(i int) error {
			_, err := sub.Subscribe(t.ctx, fmt.Sprint("idle_", i))
			return err
		})
		t.route(s.handle, nil, sub)
		time.Sleep(settle)
		before := t.backendTime()
		time.Sleep(watch)
		share := float64(t.backendTime()-before) / float64(watch)
		s.trickle(pool, t.pgmqPublisher(pool))
		fmt.Printf("%s queues=%d core=%.0f%% pickup=%v\n", name, queues, 100*share, duration(t.result))
	}), b.shape)
	return err
}

// backendTime returns how long the trial's sessions, ended ones too, have been busy.
func (t *trial) backendTime() time.Duration {
	return time.Millisecond * time.Duration(t.count(`select active_time::bigint from pg_stat_database where datname = current_database()`))
}

// forwardLarge reports the peak resident memory of `pgmill forward` on the largest messages.
func forwardLarge(b *bench, name string) error {
	_, err := b.play(pgmillOn(12, func(t *trial) {
		forward := t.forwardCommand()
		t.fillOutbox()
		t.check(forward.Start())
		t.untilForwarded()
		// Its resource usage would include this program's memory, from before the exec.
		_, peak, _ := strings.Cut(string(must(os.ReadFile(fmt.Sprintf("/proc/%d/status", forward.Process.Pid)))(t)), "VmHWM:")
		var kilobytes int
		must(fmt.Sscan(peak, &kilobytes))(t)
		t.check(errors.Join(forward.Cancel(), forward.Wait()))
		t.expectQueued()
		fmt.Printf("%s body=16MiB resident=%dMB\n", name, kilobytes/1000)
	}), shape{body: 16<<20 - 1024, keys: b.shape.keys})
	return err
}
