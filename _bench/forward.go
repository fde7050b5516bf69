package main

import (
	"context"
	"fmt"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/outboxforwarder"
	"github.com/pgmill/pgmill/transport"
)

func (t *trial) fillOutbox() {
	pub := t.outbox(t.admin)
	t.inBatches(t.n, func(msgs []*message.Message) error {
		return pgmill.InTx(t.ctx, t.admin, func(ctx context.Context, _ pgx.Tx) error {
			for _, msg := range msgs {
				msg.SetContext(ctx)
			}
			return pub.Publish(topic, msgs...)
		})
	})
}

func (t *trial) forwarder(pool *pgxpool.Pool, to message.Publisher) *outboxforwarder.Forwarder {
	config := outboxforwarder.Config{Destinations: []outboxforwarder.Destination{{Publisher: to}}}
	return must(outboxforwarder.NewForwarder(pool, config, quiet))(t)
}

// untilForwarded waits for an empty outbox. It looks at the newest rows first,
// so that it does not spend the server's time on the dead ones.
func (t *trial) untilForwarded() {
	t.until(fmt.Sprintf(`not exists (select from pgmill.outbox where id = %d)`, t.n))
	t.until(`(select max(id) from pgmill.outbox) is null`)
}

func forwardToPgmq(t *trial) {
	t.fillOutbox()
	pool := t.pool(4)
	f := t.forwarder(pool, t.pgmqPublisher(pool))
	t.timed(func() {
		t.background(f.Run)
		t.untilForwarded()
	})
	t.expectQueued()
}

func forwardToAMQP(t *trial) {
	t.fillOutbox()
	pool := t.pool(4)
	tr := must(transport.Open(t.ctx, pool, t.config(transport.AMQP), quiet))(t)
	t.closeLater(tr)
	queue := t.boundQueue(topic + ".v1")
	f := must(tr.NewForwarder())(t)
	t.timed(func() {
		t.background(f.Run)
		t.untilForwarded()
	})
	t.expectInBroker(queue)
}
