package main

import (
	"context"
	"fmt"
	"runtime"
	"runtime/metrics"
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

// memory reports the most live heap that a drain adds.
func memory(b *bench, name string) error {
	for _, c := range []struct{ backlog, body int }{{30_000, 256}, {300_000, 256}, {80, 1 << 20}, {240, 1 << 20}} {
		var peak atomic.Uint64
		_, err := b.play(pgmillOn(c.backlog, func(t *trial) {
			t.fillPgmq(t.n, nil)
			tally, sub := t.tally(true), t.pgmqSubscriber(t.pool(1), 0)
			before := liveHeap()
			t.background(func(ctx context.Context) error {
				for ; ctx.Err() == nil; time.Sleep(50 * time.Millisecond) {
					peak.Store(max(peak.Load()+before, liveHeap()) - before)
				}
				return nil
			})
			t.consume(tally, tally.handle, nil, sub)
		}), shape{body: c.body, keys: b.shape.keys})
		if err != nil {
			return err
		}
		fmt.Printf("%s backlog=%d body=%d peak=%.0fMiB\n", name, c.backlog, c.body, float64(peak.Load())/(1<<20))
	}
	return nil
}

func liveHeap() uint64 {
	runtime.GC()
	sample := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(sample)
	return sample[0].Value.Uint64()
}
