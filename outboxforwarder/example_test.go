package outboxforwarder_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/outboxforwarder"
	"github.com/pgmill/pgmill/pgmqpubsub"
)

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

// migratedPool connects to a new database.
func migratedPool(ctx context.Context) *pgxpool.Pool {
	pool, err := pgxpool.New(ctx, testenv.ExampleURL())
	check(err)
	check(pgmill.Migrate(ctx, pool))
	return pool
}

func Example() {
	ctx := context.Background()
	pool := migratedPool(ctx)
	defer pool.Close()
	_, err := pool.Exec(ctx, `create table orders (id text primary key)`)
	check(err)
	arrived := make(chan string)
	broker := outboxforwarder.Func(func(_ context.Context, topic string, msg *message.Message) error {
		arrived <- topic + " " + string(msg.Payload)
		return nil
	})

	outbox, err := outboxforwarder.NewPublisher(pool, outboxforwarder.PublisherConfig{}, nil)
	check(err)

	err = pgmill.InTx(ctx, pool, func(ctx context.Context, tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, `insert into orders values ('o-1')`); err != nil {
			return err
		}
		msg := message.NewMessageWithContext(ctx, "", []byte(`{"order": "o-1"}`))
		msg.Metadata.Set("aggregateId", "o-1")
		return outbox.Publish("ordering.order-placed", msg)
	})
	check(err)

	forwarder, err := outboxforwarder.NewForwarder(pool, outboxforwarder.Config{
		Destinations: []outboxforwarder.Destination{{Publisher: broker}},
	}, nil)
	check(err)
	defer forwarder.Close()
	go func() { check(forwarder.Run(ctx)) }()

	fmt.Println(<-arrived)
	// Output: ordering.order-placed {"order": "o-1"}
}

func ExampleDestination() {
	ctx := context.Background()
	pool := migratedPool(ctx)
	defer pool.Close()
	queue, err := pgmqpubsub.NewPublisher(pool, pgmqpubsub.PublisherConfig{Queue: "shop"}, nil)
	check(err)
	defer queue.Close()
	notify := func(_ context.Context, topic string, _ *message.Message) error {
		fmt.Println("webhook:", topic)
		return nil
	}
	screens := outboxforwarder.Func(func(context.Context, string, *message.Message) error {
		return errors.New("nobody is watching")
	})

	forwarder, err := outboxforwarder.NewForwarder(pool, outboxforwarder.Config{
		Destinations: []outboxforwarder.Destination{
			{Name: "queue", Publisher: queue},
			{Name: "screens", Publisher: screens, BestEffort: true},
			{
				Name:      "webhook",
				Publisher: outboxforwarder.Func(notify),
				Filter:    func(topic string, _ *message.Message) bool { return topic == "billing.paid" },
			},
		},
	}, nil)
	check(err)
	defer forwarder.Close()

	_, err = pool.Exec(ctx, `select pgmill.publish('billing.invoiced', '{}'), pgmill.publish('billing.paid', '{}')`)
	check(err)
	delivered, err := forwarder.ForwardOnce(ctx)
	check(err)
	fmt.Println(delivered, "deliveries")
	// Output:
	// webhook: billing.paid
	// 3 deliveries
}

func ExampleAdmin_Retry() {
	ctx := context.Background()
	pool := migratedPool(ctx)
	defer pool.Close()
	refuse := outboxforwarder.Func(func(context.Context, string, *message.Message) error {
		return pgmill.Permanent(errors.New("no such exchange"))
	})
	forwarder, err := outboxforwarder.NewForwarder(pool, outboxforwarder.Config{
		Destinations: []outboxforwarder.Destination{{Publisher: refuse}},
	}, nil)
	check(err)
	defer forwarder.Close()
	_, err = pool.Exec(ctx, `select pgmill.publish('billing.paid', '{}')`)
	check(err)
	_, err = forwarder.ForwardOnce(ctx)
	fmt.Println(err)

	admin, err := outboxforwarder.NewAdmin(pool, pgmill.DefaultSchema)
	check(err)
	parked, err := admin.Parked(ctx, outboxforwarder.Filter{})
	check(err)
	for _, entry := range parked {
		fmt.Println(entry.Topic, entry.Error)
	}
	retried, err := admin.Retry(ctx, outboxforwarder.Filter{Error: "no such exchange"})
	check(err)

	fmt.Println(retried, "retried")
	// Output:
	// forward to "default": no such exchange
	// billing.paid no such exchange
	// 1 retried
}

func ExampleAdmin_Adopt() {
	ctx := context.Background()
	pool := migratedPool(ctx)
	defer pool.Close()

	admin, err := outboxforwarder.NewAdmin(pool, pgmill.DefaultSchema)
	check(err)
	moved, err := admin.Adopt(ctx, outboxforwarder.Stock{Topic: "forwarder_topic"})
	check(err)
	log.Printf("moved %d pending rows", moved)
}
