package main

import (
	"context"
	"encoding/json"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/outboxforwarder"
)

const (
	insertOrder = `insert into orders (id, note) values ($1, 'placed')`
	writers     = 16
)

// timePublisher times calls on messages made beforehand.
func (t *trial) timePublisher(pub message.Publisher, callers, batch int) {
	msgs := t.messages(0, t.n)
	t.timed(func() {
		t.spread(callers, (t.n+batch-1)/batch, func(i int) error {
			return pub.Publish(topic, msgs[i*batch:min((i+1)*batch, t.n)]...)
		})
	})
}

func publish(callers, batch int) func(*trial) {
	return func(t *trial) {
		t.timePublisher(t.pgmqPublisher(t.pool(4)), callers, batch)
		t.expectQueued()
	}
}

func (t *trial) expectQueued() {
	t.expect(`select count(*) from pgmq.q_bench`)
	t.expect(`select count(distinct headers->>'messageId') from pgmq.q_bench`)
}

func (t *trial) outbox(pool *pgxpool.Pool) *outboxforwarder.Publisher {
	return must(outboxforwarder.NewPublisher(pool, outboxforwarder.PublisherConfig{}, quiet))(t)
}

// placeOrder is a business transaction with one event.
func (t *trial) placeOrder(pool *pgxpool.Pool, pub message.Publisher, i int) error {
	return pgmill.InTx(t.ctx, pool, func(ctx context.Context, tx pgx.Tx) error {
		msg := t.message(i)
		if _, err := tx.Exec(ctx, insertOrder, msg.UUID); err != nil {
			return err
		}
		msg.SetContext(ctx)
		return pub.Publish(topic, msg)
	})
}

func outboxWrite(t *trial) {
	pool := t.pool(writers)
	pub := t.outbox(pool)
	t.timed(func() { t.spread(writers, t.n, func(i int) error { return t.placeOrder(pool, pub, i) }) })
	t.expect(`select count(*) from pgmill.outbox`)
}

func bareWrite(t *trial) {
	t.exec(`create table events (id bigint generated always as identity primary key, topic text, headers text, payload bytea)`)
	pool := t.pool(writers)
	t.timed(func() {
		t.spread(writers, t.n, func(i int) error {
			return pgx.BeginFunc(t.ctx, pool, func(tx pgx.Tx) error {
				msg := t.message(i)
				headers, err := json.Marshal(msg.Metadata)
				if err == nil {
					_, err = tx.Exec(t.ctx, insertOrder, msg.UUID)
				}
				if err == nil {
					_, err = tx.Exec(t.ctx, `insert into events (topic, headers, payload) values ($1, $2, $3)`, topic, string(headers), []byte(msg.Payload))
				}
				return err
			})
		})
	})
	t.expect(`select count(*) from events`)
}

func intents(t *trial) {
	runner := must(intentstore.NewRunner(t.pool(2*writers), intentstore.Config{}, quiet))(t)
	t.closeLater(runner)
	c := t.tally(false)
	t.route(runner.Handler(applyInInbox), []message.HandlerMiddleware{counted(c), runner.Middleware}, runner)
	t.timed(func() {
		t.spread(writers, t.n, func(i int) error { return runner.Publish(topic, t.message(i)) })
		c.wait()
	})
	t.expectEffects()
}

func intentsBesideTimers(t *trial) {
	t.exec(`insert into pgmill.intent_timers (due_at, recorded_at, heavy, awaited, id, topic, metadata, payload)
		select now() + interval '1 day' + n * interval '1 second', now(), false, false, lpad(n::text, 7, '0'), '` + topic + `', '{}', '{}'
		from generate_series(1, 1000000) as n;
		analyze pgmill.intent_timers`)
	intents(t)
}
