package pgmqpubsub_test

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
	"github.com/pgmill/pgmill/pgmqpubsub"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func Example() {
	ctx := context.Background()
	pool, err := pgxpool.New(ctx, testenv.ExampleURL())
	check(err)
	defer pool.Close()

	publisher, err := pgmqpubsub.NewPublisher(pool, pgmqpubsub.PublisherConfig{}, nil)
	check(err)
	subscriber, err := pgmqpubsub.NewSubscriber(pool, pgmqpubsub.SubscriberConfig{Concurrency: 8}, nil)
	check(err)

	// The message commits or rolls back with the transaction.
	err = pgmill.InTx(ctx, pool, func(ctx context.Context, _ pgx.Tx) error {
		msg := message.NewMessageWithContext(ctx, "message-1", []byte(`{"total":42}`))
		msg.Metadata.Set("aggregateId", "order-1")
		return publisher.Publish("orders", msg)
	})
	check(err)

	messages, err := subscriber.Subscribe(ctx, "orders")
	check(err)
	msg := <-messages
	fmt.Println(msg.UUID, string(msg.Payload))
	msg.Ack()

	check(errors.Join(subscriber.Close(), publisher.Close()))
	// Output: message-1 {"total":42}
}

func ExampleAdmin_ReplayDeadLetters() {
	ctx := context.Background()
	pool, err := pgxpool.New(ctx, testenv.ExampleURL())
	check(err)
	defer pool.Close()
	publisher, err := pgmqpubsub.NewPublisher(pool, pgmqpubsub.PublisherConfig{}, nil)
	check(err)
	subscriber, err := pgmqpubsub.NewSubscriber(pool, pgmqpubsub.SubscriberConfig{}, nil)
	check(err)
	check(publisher.Publish("payments", message.NewMessage("message-1", nil)))

	_, err = subscriber.ConsumeOnce(ctx, "payments", func(*message.Message) error {
		return pgmill.Permanent(errors.New("unknown currency"))
	})
	check(err)

	admin := pgmqpubsub.NewAdmin(pool)
	filter := pgmqpubsub.Filter{Queue: "payments", Reason: "currency"}
	dead, err := admin.DeadLetters(ctx, filter)
	check(err)
	replayed, err := admin.ReplayDeadLetters(ctx, filter)
	check(err)

	fmt.Println(dead[0].Reason, replayed)
	check(errors.Join(subscriber.Close(), publisher.Close()))
	// Output: unknown currency 1
}
