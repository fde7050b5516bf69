// Plainrouter is the quickstart with the plugins wired by hand, in a plain
// Watermill router. DATABASE_URL names a Postgres that has pgmq.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"os/signal"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/envelopemarshal"
	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/outboxforwarder"
	"github.com/pgmill/pgmill/pgmqpubsub"
)

type OrderPlaced struct {
	OrderID string `json:"orderId"`
}

var events = envelopemarshal.MustNew(envelopemarshal.Contract[OrderPlaced]("ordering.order-placed", 1))

// placeOrder commits the order and its event together, or neither.
func placeOrder(ctx context.Context, pool *pgxpool.Pool, bus *cqrs.EventBus, id string) error {
	return pgmill.InTx(ctx, pool, func(ctx context.Context, tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, `insert into orders (id) values ($1)`, id); err != nil {
			return err
		}
		return bus.Publish(ctx, OrderPlaced{OrderID: id})
	})
}

// bookShipment writes in the inbox's transaction, so a repeated event books nothing.
func bookShipment(msg *message.Message) error {
	var event OrderPlaced
	if err := events.Unmarshal(msg, &event); err != nil {
		return err
	}
	fmt.Println("booking a shipment for order", event.OrderID)
	ctx := msg.Context()
	_, err := pgmill.Tx(ctx).Exec(ctx, `insert into shipments (order_id) values ($1)`, event.OrderID)
	return err
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	logger := watermill.NewStdLogger(false, false)
	pool := must(pgxpool.New(ctx, os.Getenv("DATABASE_URL")))
	defer pool.Close()
	check(pgmill.Migrate(ctx, pool))
	must(pool.Exec(ctx, `
		create table if not exists orders (id text primary key);
		create table if not exists shipments (order_id text not null)`))

	// The bus writes to the outbox, and the forwarder moves the outbox into pgmq.
	outbox := must(outboxforwarder.NewPublisher(pool, outboxforwarder.PublisherConfig{}, logger))
	bus := must(cqrs.NewEventBusWithConfig(outbox, cqrs.EventBusConfig{
		Marshaler: events, GeneratePublishTopic: events.EventBusTopic,
	}))
	publisher := must(pgmqpubsub.NewPublisher(pool, pgmqpubsub.PublisherConfig{}, logger))
	defer publisher.Close()
	forwarder := must(outboxforwarder.NewForwarder(pool, outboxforwarder.Config{
		Destinations: []outboxforwarder.Destination{{Publisher: publisher}},
	}, logger))

	// The router reads pgmq, and the inbox applies each message once.
	subscriber := must(pgmqpubsub.NewSubscriber(pool, pgmqpubsub.SubscriberConfig{}, logger))
	inbox := must(inboxmiddleware.NewInbox(pool, inboxmiddleware.Config{}, logger))
	defer inbox.Close()
	router := must(message.NewRouter(message.RouterConfig{}, logger))
	router.AddPlugin(inbox.Plugin())
	router.AddConsumerHandler("shipping.book", "ordering.order-placed", subscriber, bookShipment)

	check(placeOrder(ctx, pool, bus, watermill.NewUUID()))
	fmt.Println("placed an order; Ctrl-C stops")

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return forwarder.Run(ctx) })
	group.Go(func() error { return router.Run(ctx) })
	check(group.Wait())
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
