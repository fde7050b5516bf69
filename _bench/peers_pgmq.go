package main

import (
	"context"
	"encoding/json"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// pgmqRow is a message as a plain pgmq client reads it.
type pgmqRow struct {
	ID      int64
	Body    []byte
	Headers message.Metadata
}

func (r pgmqRow) id() string { return r.Headers["messageId"] }

func readPgmq(ctx context.Context, pool *pgxpool.Pool, call string) ([]pgmqRow, error) {
	rows, _ := pool.Query(ctx, `select msg_id, message, headers from pgmq.`+call)
	return pgx.CollectRows(rows, pgx.RowToStructByPos[pgmqRow])
}

// pgmqWorkers times loops that read with a pgmq function and pass each batch to handle.
func (t *trial) pgmqWorkers(workers int, call string, c *tally, handle func(*pgxpool.Pool, []pgmqRow)) {
	pool := t.pool(int32(workers))
	t.timed(func() {
		var all sync.WaitGroup
		for range workers {
			all.Go(func() {
				for c.left.Load() > 0 {
					if batch := must(readPgmq(t.ctx, pool, call))(t); len(batch) > 0 {
						handle(pool, batch)
					} else {
						time.Sleep(5 * time.Millisecond)
					}
				}
			})
		}
		all.Wait()
	})
	t.expect(`select count(*) from pgmq.a_bench`)
}

const archiveOne = `select pgmq.archive('bench', $1::bigint)`

func pgmqLoop(t *trial) {
	t.fillPgmq(t.n, nil)
	c := t.tally(false)
	t.pgmqWorkers(1, `read('bench', 30, 10)`, c, func(pool *pgxpool.Pool, batch []pgmqRow) {
		for _, r := range batch {
			c.add(r.id())
			must(pool.Exec(t.ctx, archiveOne, r.ID))(t)
		}
	})
}

// pgmqFIFO reads the head of every key at once, which is its fastest.
func pgmqFIFO(t *trial) {
	t.fillPgmq(t.n, func(msg *message.Message) { msg.Metadata.Set("x-pgmq-group", msg.Metadata.Get("aggregateId")) })
	t.exec(`select pgmq.create_fifo_index('bench')`)
	c := t.tally(true)
	t.pgmqWorkers(4, `read_grouped_head('bench', 30, 1000)`, c, func(pool *pgxpool.Pool, batch []pgmqRow) {
		var ids []int64
		for _, r := range batch {
			c.add(r.id())
			ids = append(ids, r.ID)
		}
		must(pool.Exec(t.ctx, `select count(*) from pgmq.archive('bench', $1::bigint[])`, ids))(t)
	})
}

const createMarks = `create table marks (consumer text, message_id text, at timestamptz not null default now(), primary key (consumer, message_id))`

func applyByTextbook(ctx context.Context, pool *pgxpool.Pool, id string) error {
	return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		tag, err := tx.Exec(ctx, `insert into marks (consumer, message_id) values ('bench', $1) on conflict do nothing`, id)
		if err == nil && tag.RowsAffected() == 1 {
			_, err = tx.Exec(ctx, insertEffect, id)
		}
		return err
	})
}

func textbookInbox(t *trial) {
	t.exec(createMarks)
	t.fillPgmq(t.n, nil)
	c := t.tally(false)
	t.pgmqWorkers(8, `read('bench', 30, 10)`, c, func(pool *pgxpool.Pool, batch []pgmqRow) {
		for _, r := range batch {
			t.check(applyByTextbook(t.ctx, pool, r.id()))
			must(pool.Exec(t.ctx, archiveOne, r.ID))(t)
			c.add(r.id())
		}
	})
	t.expectEffects()
}

// pgmqSendBatch is the most that any publisher could reach with pgmq's own
// function: bodies and headers are encoded before the clock starts.
func pgmqSendBatch(t *trial) {
	t.exec(`select pgmq.create('bench')`)
	pool := t.pool(1)
	var bodies, headers []string
	for _, msg := range t.messages(0, t.n) {
		bodies, headers = append(bodies, string(msg.Payload)), append(headers, string(must(json.Marshal(msg.Metadata))(t)))
	}
	t.timed(func() {
		for from := 0; from < t.n; from += 100 {
			to := min(from+100, t.n)
			must(pool.Exec(t.ctx, `select count(*) from pgmq.send_batch('bench', $1::jsonb[], $2::jsonb[])`, bodies[from:to], headers[from:to]))(t)
		}
	})
	t.expectQueued()
}
