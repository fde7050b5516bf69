package main

import (
	"errors"
	"fmt"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/pgmqpubsub"
)

const insertEffect = `insert into effects (id, note) values ($1, 'done')`

func (t *trial) pgmqPublisher(pool *pgxpool.Pool) *pgmqpubsub.Publisher {
	pub := must(pgmqpubsub.NewPublisher(pool, pgmqpubsub.PublisherConfig{}, quiet))(t)
	t.closeLater(pub)
	t.exec(`select pgmq.create('bench')`)
	return pub
}

func (t *trial) pgmqSubscriber(pool *pgxpool.Pool, concurrency int) *pgmqpubsub.Subscriber {
	sub := must(pgmqpubsub.NewSubscriber(pool, pgmqpubsub.SubscriberConfig{Concurrency: concurrency}, quiet))(t)
	t.closeLater(sub)
	return sub
}

// fillPgmq stores n messages, after passing each to change if that is not nil.
func (t *trial) fillPgmq(n int, change func(*message.Message)) {
	pub := t.pgmqPublisher(t.admin)
	t.inBatches(n, func(msgs []*message.Message) error {
		// Two halves at once, each with keys of its own.
		var halves [2][]*message.Message
		for _, msg := range msgs {
			half := number(msg.UUID) % max(t.keys, 1) % 2
			if halves[half] = append(halves[half], msg); change != nil {
				change(msg)
			}
		}
		t.spread(2, 2, func(i int) error { return pub.Publish(topic, halves[i]...) })
		return nil
	})
}

// consume times the subscribers until Close has recorded the last ack.
func (t *trial) consume(c *tally, handle message.NoPublishHandlerFunc, middleware []message.HandlerMiddleware, subs ...message.Subscriber) {
	t.timed(func() {
		t.route(handle, middleware, subs...)
		c.wait()
		for _, sub := range subs {
			t.check(sub.Close())
		}
	})
	t.expect(`select count(*) from pgmq.a_bench`)
}

func drain(consumers int) func(*trial) {
	return func(t *trial) {
		t.fillPgmq(t.n, nil)
		t.drainWith(consumers)
	}
}

func (t *trial) drainWith(consumers int) {
	var subs []message.Subscriber
	for range consumers {
		subs = append(subs, t.pgmqSubscriber(t.pool(1), 0))
	}
	c := t.tally(true)
	t.consume(c, c.handle, nil, subs...)
}

// drainLarge has Postgres make most of the backlog, as renumbered copies of whole
// rounds of the keys. Publishing it would take longer than draining it.
func drainLarge(t *trial) {
	keys := max(t.keys, 1)
	originals := min((1000+keys-1)/keys*keys, t.n)
	t.fillPgmq(originals, nil)
	t.exec(fmt.Sprintf(`do $$ begin for shift in %[1]d .. %[2]d by %[1]d loop
		insert into pgmq.q_bench (enqueued_at, vt, message, headers)
		select enqueued_at, vt, message, headers || jsonb_build_object('messageId', '%[3]s' || lpad(number::text, 12, '0'))
		from (select *, shift + right(headers->>'messageId', 12)::int as number from pgmq.q_bench where msg_id <= %[1]d order by msg_id) as original
		where number < %[2]d;
	end loop; end $$; analyze`, originals, t.n, idPrefix))
	t.drainWith(1)
}

func drainUnderSnapshot(t *trial) {
	tx := t.oldSnapshot()
	defer func() { t.check(tx.Rollback(t.ctx)) }()
	drain(1)(t)
}

func (t *trial) oldSnapshot() pgx.Tx {
	tx := must(t.pool(1).BeginTx(t.ctx, pgx.TxOptions{IsoLevel: pgx.RepeatableRead}))(t)
	must(tx.Exec(t.ctx, `select count(*) from orders`))(t)
	return tx
}

// drainAndDelete is drain without the archive.
func drainAndDelete(t *trial) {
	t.fillPgmq(t.n, nil)
	sub, c := must(pgmqpubsub.NewSubscriber(t.pool(1), pgmqpubsub.SubscriberConfig{DeleteOnAck: true}, quiet))(t), t.tally(true)
	t.closeLater(sub)
	t.timed(func() {
		t.route(c.handle, nil, sub)
		c.wait()
		t.check(sub.Close())
	})
	t.expect(fmt.Sprintf(`select %d - count(*) from pgmq.q_bench`, t.n))
}

// obstruct stores n messages with a header, which are never to be handled. Most
// are copies, since Postgres makes those three times as fast.
func (t *trial) obstruct(n int, header, value string) {
	const originals = 1000
	t.fillPgmq(originals, func(msg *message.Message) { msg.Metadata.Set(header, value) })
	t.exec(fmt.Sprintf(`insert into pgmq.q_bench (enqueued_at, vt, message, headers)
		select enqueued_at, vt, message, headers from generate_series(2, %d), pgmq.q_bench`, n/originals))
}

func drainPastDelayed(t *trial) {
	t.obstruct(200_000, "_watermill_delayed_for", "1h")
	drain(1)(t)
}

func drainPastBlockedKey(t *trial) {
	t.obstruct(100_000, "aggregateId", "blocked")
	t.fillPgmq(t.n, nil)
	c := t.tally(true)
	t.consume(c, func(msg *message.Message) error {
		if msg.Metadata.Get("aggregateId") == "blocked" {
			return errors.New("this key fails")
		}
		return c.handle(msg)
	}, nil, t.pgmqSubscriber(t.pool(1), 0))
}

// applyInInbox makes one insert in the transaction that pgmill provides.
func applyInInbox(msg *message.Message) error {
	_, err := pgmill.Tx(msg.Context()).Exec(msg.Context(), insertEffect, msg.UUID)
	return err
}

// counted tallies the messages that the middleware inside it has committed.
func counted(c *tally) message.HandlerMiddleware {
	return func(next message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			if _, err := next(msg); err != nil {
				c.t.fail(fmt.Errorf("handler: %w", err))
				return nil, err
			}
			return nil, c.handle(msg)
		}
	}
}

func (t *trial) inbox(pool *pgxpool.Pool, opts ...inboxmiddleware.Option) message.HandlerMiddleware {
	in := must(inboxmiddleware.NewInbox(pool, inboxmiddleware.Config{}, quiet))(t)
	t.closeLater(in)
	return in.Middleware("bench", opts...)
}

func inbox(grouped bool) func(*trial) {
	return func(t *trial) {
		t.fillPgmq(t.n, nil)
		concurrency, opts := 16, []inboxmiddleware.Option(nil)
		if grouped {
			concurrency, opts = 256, append(opts, inboxmiddleware.Grouped())
		}
		pool, c := t.pool(16), t.tally(true)
		t.consume(c, applyInInbox, []message.HandlerMiddleware{counted(c), t.inbox(pool, opts...)}, t.pgmqSubscriber(pool, concurrency))
		t.expectEffects()
	}
}
