// Databasesql is plainrouter for code on database/sql, as with sqlc, GORM or
// ent. DATABASE_URL names a Postgres that has pgmq.
package main

import (
	"context"
	"database/sql"
	"fmt"
	"log"
	"os"
	"os/signal"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"golang.org/x/sync/errgroup"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/outboxforwarder"
	"github.com/pgmill/pgmill/pgmqpubsub"
)

// placeOrder commits the order and its event together, or neither.
func placeOrder(ctx context.Context, db *sql.DB, outbox message.Publisher, id string) error {
	tx, err := db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer tx.Rollback()
	if _, err := tx.ExecContext(ctx, `insert into orders (id) values ($1)`, id); err != nil {
		return err
	}
	event := message.NewMessageWithContext(pgmill.WithSQLTx(ctx, tx), watermill.NewUUID(), []byte(id))
	if err := outbox.Publish("placed-orders", event); err != nil {
		return err
	}
	return tx.Commit()
}

// bookShipment writes in the inbox's transaction, which is a *sql.Tx here.
func bookShipment(msg *message.Message) error {
	ctx, id := msg.Context(), string(msg.Payload)
	fmt.Println("booking a shipment for order", id)
	_, err := pgmill.SQLTx(ctx).ExecContext(ctx, `insert into shipments (order_id) values ($1)`, id)
	return err
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	logger := watermill.NewStdLogger(false, false)

	// pgmill takes the pool, and your own code a *sql.DB on top of it.
	pool := must(pgxpool.New(ctx, os.Getenv("DATABASE_URL")))
	defer pool.Close()
	db := stdlib.OpenDBFromPool(pool)
	defer db.Close()
	check(pgmill.Migrate(ctx, pool))
	must(db.ExecContext(ctx, `
		create table if not exists orders (id text primary key);
		create table if not exists shipments (order_id text not null)`))

	outbox := must(outboxforwarder.NewPublisher(pool, outboxforwarder.PublisherConfig{}, logger))
	publisher := must(pgmqpubsub.NewPublisher(pool, pgmqpubsub.PublisherConfig{}, logger))
	defer publisher.Close()
	forwarder := must(outboxforwarder.NewForwarder(pool, outboxforwarder.Config{
		Destinations: []outboxforwarder.Destination{{Publisher: publisher}},
	}, logger))

	subscriber := must(pgmqpubsub.NewSubscriber(pool, pgmqpubsub.SubscriberConfig{}, logger))
	inbox := must(inboxmiddleware.NewInbox(pool, inboxmiddleware.Config{}, logger))
	defer inbox.Close()
	router := must(message.NewRouter(message.RouterConfig{}, logger))
	router.AddPlugin(inbox.Plugin(inboxmiddleware.WithSQL(db)))
	router.AddConsumerHandler("shipping.book", "placed-orders", subscriber, bookShipment)

	check(placeOrder(ctx, db, outbox, watermill.NewUUID()))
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
