package inboxmiddleware_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/envelopemarshal"
	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/internal/testenv"
)

// A message that is delivered twice books one shipment.
func ExampleInbox_Plugin() {
	pool := shopDatabase()
	defer pool.Close()
	pubSub := gochannel.NewGoChannel(gochannel.Config{BlockPublishUntilSubscriberAck: true}, nil)
	router, err := message.NewRouter(message.RouterConfig{}, watermill.NopLogger{})
	check(err)

	inbox, err := inboxmiddleware.NewInbox(pool, inboxmiddleware.Config{Retention: 30 * 24 * time.Hour}, nil)
	check(err)
	defer inbox.Close()
	router.AddPlugin(inbox.Plugin())

	router.AddConsumerHandler("shipping.book", "orders", pubSub, func(msg *message.Message) error {
		ctx := msg.Context()
		_, err := pgmill.Tx(ctx).Exec(ctx, `insert into shipments values ($1)`, string(msg.Payload))
		return err
	})

	go func() {
		defer router.Close()
		<-router.Running()
		msg := message.NewMessage("m-1", []byte("o-1"))
		check(pubSub.Publish("orders", msg, msg))
	}()
	check(router.Run(context.Background()))
	printShipments(pool)
	// Output: shipments: [o-1]
}

// A batch is one transaction, and its repeats are left out.
func ExampleInbox_Batch() {
	pool := shopDatabase()
	defer pool.Close()
	inbox, err := inboxmiddleware.NewInbox(pool, inboxmiddleware.Config{}, nil)
	check(err)
	defer inbox.Close()

	book := inbox.Batch("shipping.book", func(ctx context.Context, msgs []*message.Message) error {
		var orders []string
		for _, msg := range msgs {
			orders = append(orders, string(msg.Payload))
		}
		_, err := pgmill.Tx(ctx).Exec(ctx, `insert into shipments select unnest($1::text[])`, orders)
		return err
	})

	first, second := message.NewMessage("m-1", []byte("o-1")), message.NewMessage("m-2", []byte("o-2"))
	fmt.Println(book([]*message.Message{first, second, first}))
	printShipments(pool)
	// Output:
	// [<nil> <nil> <nil>]
	// shipments: [o-1 o-2]
}

type OrderPlaced struct{ OrderID string }

var events = envelopemarshal.MustNew(envelopemarshal.Contract[OrderPlaced]("ordering.order-placed", 1))

func bookShipment(ctx context.Context, e *OrderPlaced) error {
	_, err := pgmill.Tx(ctx).Exec(ctx, `insert into shipments values ($1)`, e.OrderID)
	return err
}

// Two modules get one message. One fails, and only that one runs again.
func ExampleReceiver() {
	pool := shopDatabase()
	defer pool.Close()
	shipping, err := inboxmiddleware.NewInbox(pool, inboxmiddleware.Config{}, nil)
	check(err)
	defer shipping.Close()
	billing, err := inboxmiddleware.NewInbox(pool, inboxmiddleware.Config{Schema: "billing"}, nil)
	check(err)
	defer billing.Close()
	trouble := errors.New("no tax rate yet")
	sendInvoice := func(context.Context, *OrderPlaced) error { return trouble }

	receiver, err := inboxmiddleware.NewReceiver(inboxmiddleware.ReceiverConfig{}, nil)
	check(err)
	check(receiver.Register(shipping, events, inboxmiddleware.On("shipping.book", bookShipment)))
	check(receiver.Register(billing, events, inboxmiddleware.On("billing.invoice", sendInvoice)))
	fmt.Println("bind:", receiver.Names())

	msg, err := events.Marshal(OrderPlaced{OrderID: "o-1"})
	check(err)
	fmt.Println("first delivery:", receiver.Handle(msg))
	trouble = nil
	fmt.Println("second delivery:", receiver.Handle(msg))
	printShipments(pool)
	// Output:
	// bind: [ordering.order-placed]
	// first delivery: billing.invoice: no tax rate yet
	// second delivery: <nil>
	// shipments: [o-1]
}

func shopDatabase() *pgxpool.Pool {
	ctx := context.Background()
	pool, err := pgxpool.New(ctx, testenv.ExampleURL())
	check(err)
	check(pgmill.Migrate(ctx, pool, pgmill.DefaultSchema, "billing"))
	_, err = pool.Exec(ctx, `create table shipments (order_id text)`)
	check(err)
	return pool
}

func printShipments(pool *pgxpool.Pool) {
	var orders []string
	check(pool.QueryRow(context.Background(), `select array(table shipments)`).Scan(&orders))
	fmt.Println("shipments:", orders)
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
