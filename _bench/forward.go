package main

import (
	"context"
	"fmt"

	"github.com/ThreeDotsLabs/watermill"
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

// openTransport opens a service with a queue that no other trial has used.
func (t *trial) openTransport(pool *pgxpool.Pool, name string, concurrency int) *transport.Transport {
	config := transport.Config{Service: fmt.Sprintf("bench-%.8s", watermill.NewUUID()), Transport: name}
	config.Consumer.Concurrency = concurrency
	config.Receiver.Concurrency = concurrency
	if name == transport.AMQP {
		config.AMQP.URL = transport.Secret(t.amqpURL())
		t.later(func() { t.resetBroker(config.Service) })
	}
	tr := must(transport.Open(t.ctx, pool, config, quiet))(t)
	t.closeLater(tr)
	return tr
}

func forwardToAMQP(t *trial) {
	t.fillOutbox()
	pool := t.pool(4)
	tr := t.openTransport(pool, transport.AMQP, 0)
	queue := t.boundQueue(topic + ".v1")
	f := must(tr.NewForwarder())(t)
	t.timed(func() {
		t.background(f.Run)
		t.untilForwarded()
	})
	t.expectInBroker(queue)
}

func endToEnd(name string) func(*trial) {
	return func(t *trial) {
		business, service := t.pool(writers), t.pool(writers)
		tr, c := t.openTransport(service, name, writers), t.tally(false)
		router := must(message.NewRouter(message.RouterConfig{}, quiet))(t)
		router.AddConsumerHandler("bench", topic, tr.Subscriber(), applyInInbox).AddMiddleware(counted(c), t.inbox(service))
		t.background(func(ctx context.Context) error { return tr.Run(ctx, router) })
		t.await(tr.Running())
		f := must(tr.NewForwarder())(t)
		t.background(f.Run)
		pub := t.outbox(business)
		t.timed(func() {
			t.spread(writers, t.n, func(i int) error { return t.placeOrder(business, pub, i) })
			c.wait()
			t.check(f.Close())
			t.check(tr.Close())
		})
		t.expectEffects()
	}
}
