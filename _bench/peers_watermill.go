package main

import (
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	sqlv3 "github.com/ThreeDotsLabs/watermill-sql/v3/pkg/sql"
	sqlv4 "github.com/ThreeDotsLabs/watermill-sql/v4/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/components/forwarder"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/outboxforwarder"
)

// sqlSubscriber creates the topic's tables. A batch of 0 is the default, 100.
func (t *trial) sqlSubscriber(db *sql.DB, batch int) *sqlv3.Subscriber {
	sub := must(sqlv3.NewSubscriber(db, sqlv3.SubscriberConfig{
		SchemaAdapter: sqlv3.DefaultPostgreSQLSchema{SubscribeBatchSize: batch}, OffsetsAdapter: sqlv3.DefaultPostgreSQLOffsetsAdapter{},
		PollInterval: 10 * time.Millisecond,
	}, quiet))(t)
	t.closeLater(sub)
	t.check(sub.SubscribeInitialize(topic))
	return sub
}

func (t *trial) sqlPublisher(db sqlv3.ContextExecutor) message.Publisher {
	return must(sqlv3.NewPublisher(db, sqlv3.PublisherConfig{SchemaAdapter: sqlv3.DefaultPostgreSQLSchema{}}, quiet))(t)
}

func (t *trial) fill(pub message.Publisher) {
	t.inBatches(t.n, func(msgs []*message.Message) error { return pub.Publish(topic, msgs...) })
}

func (t *trial) untilSQLAcked() {
	t.until(`exists (select from watermill_offsets_bench where (last_processed_transaction_id, offset_acked) =
		(select transaction_id, "offset" from watermill_bench order by 1 desc, 2 desc limit 1))`)
}

func sqlPublish(callers, batch int) func(*trial) {
	return func(t *trial) {
		db := t.sqlDB(int32(callers))
		t.sqlSubscriber(db, 0)
		t.timePublisher(t.sqlPublisher(db), callers, batch)
		t.expect(`select count(distinct uuid) from watermill_bench`)
	}
}

func (t *trial) sqlConsume(handle func(*tally, *message.Message) error) {
	db, c := t.sqlDB(4), t.tally(true)
	sub := t.sqlSubscriber(db, 0)
	t.fill(t.sqlPublisher(db))
	t.timed(func() {
		t.route(func(msg *message.Message) error { return handle(c, msg) }, nil, sub)
		c.wait()
		t.untilSQLAcked()
	})
}

func sqlDrain(t *trial) { t.sqlConsume((*tally).handle) }

func sqlBatchInbox(t *trial) {
	t.sqlConsume(func(c *tally, msg *message.Message) error {
		tx, _ := sqlv3.TxFromContext(msg.Context())
		if _, err := tx.ExecContext(msg.Context(), insertEffect, msg.UUID); err != nil {
			return err
		}
		return c.handle(msg)
	})
	t.expectEffects()
}

// sqlQueueDrain is watermill-sql at its fastest: v4's queue schema on pgx, with
// large batches that are deleted when acked.
func sqlQueueDrain(t *trial) {
	db, schema := sqlv4.BeginnerFromPgx(t.pool(4)), sqlv4.PostgreSQLQueueSchema{SubscribeBatchSize: 1000}
	sub := must(sqlv4.NewSubscriber(db, sqlv4.SubscriberConfig{
		SchemaAdapter: schema, OffsetsAdapter: sqlv4.PostgreSQLQueueOffsetsAdapter{DeleteOnAck: true}, PollInterval: 10 * time.Millisecond,
	}, quiet))(t)
	t.closeLater(sub)
	t.check(sub.SubscribeInitialize(topic))
	t.fill(must(sqlv4.NewPublisher(db, sqlv4.PublisherConfig{SchemaAdapter: schema}, quiet))(t))
	c := t.tally(true)
	t.timed(func() {
		t.route(c.handle, nil, sub)
		c.wait()
		t.until(fmt.Sprintf(`not exists (select from watermill_bench where "offset" = %d)`, t.n))
	})
}

var stockEnvelope = forwarder.PublisherConfig{ForwarderTopic: topic}

func (t *trial) stockForwarder(db *sql.DB, to message.Publisher) *forwarder.Forwarder {
	return must(forwarder.NewForwarder(t.sqlSubscriber(db, 1000), to, quiet, forwarder.Config{ForwarderTopic: topic}))(t)
}

func (t *trial) stockForward(to message.Publisher) {
	db := t.sqlDB(4)
	f := t.stockForwarder(db, to)
	t.fill(forwarder.NewPublisher(t.sqlPublisher(db), stockEnvelope))
	t.timed(func() {
		t.background(f.Run)
		t.untilSQLAcked()
	})
}

func stockForwardToPgmq(t *trial) {
	t.exec(`select pgmq.create('bench')`)
	pool := t.pool(4)
	t.stockForward(outboxforwarder.Func(func(ctx context.Context, queue string, msg *message.Message) error {
		headers, err := json.Marshal(msg.Metadata)
		if err == nil {
			_, err = pool.Exec(ctx, `select pgmq.send($1::text, $2::jsonb, $3::jsonb)`, queue, string(msg.Payload), string(headers))
		}
		return err
	}))
	t.expectQueued()
}

func (t *trial) stockAMQP() amqp.Config {
	t.boundQueue("")
	config := amqp.NewDurableQueueConfig(t.amqpURL())
	config.Publish.ConfirmDelivery, config.Publish.ChannelPoolSize = true, 4
	config.Consume.Qos.PrefetchCount = 100
	return config
}

func stockForwardToAMQP(t *trial) {
	t.stockForward(must(amqp.NewPublisher(t.stockAMQP(), quiet))(t))
	t.expectInBroker(topic)
}

func stockEndToEnd(t *trial) {
	config, db, service, c := t.stockAMQP(), t.sqlDB(writers+2), t.pool(writers), t.tally(false)
	t.background(t.stockForwarder(db, must(amqp.NewPublisher(config, quiet))(t)).Run)
	// Each subscription handles one message at a time.
	subs, sub := make([]message.Subscriber, writers), must(amqp.NewSubscriber(config, quiet))(t)
	for i := range subs {
		subs[i] = sub
	}
	t.exec(createMarks)
	t.route(func(msg *message.Message) error {
		var o order
		t.check(json.Unmarshal(msg.Payload, &o))
		return applyByTextbook(msg.Context(), service, o.ID)
	}, []message.HandlerMiddleware{counted(c)}, subs...)
	t.timed(func() {
		t.spread(writers, t.n, func(i int) error {
			tx, msg := must(db.BeginTx(t.ctx, nil))(t), t.message(i)
			must(tx.ExecContext(t.ctx, insertOrder, msg.UUID))(t)
			msg.Payload = must(json.Marshal(t.order(i)))(t)
			t.check(forwarder.NewPublisher(t.sqlPublisher(tx), stockEnvelope).Publish(topic, msg))
			return tx.Commit()
		})
		c.wait()
		t.untilSQLAcked()
	})
	t.expectEffects()
}
