package intentstore_test

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/internal/testenv"
)

type ShipOrder struct{ OrderID string }

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func examplePool(ctx context.Context) *pgxpool.Pool {
	pool, err := pgxpool.New(ctx, testenv.ExampleURL())
	check(err)
	check(pgmill.Migrate(ctx, pool))
	_, err = pool.Exec(ctx, `create table orders (id text); create table shipments (order_id text)`)
	check(err)
	return pool
}

// start runs a router, and returns a function that stops it.
func start(ctx context.Context, router *message.Router) (stop func()) {
	done := make(chan error)
	go func() { done <- router.Run(ctx) }()
	<-router.Running()
	return func() { check(errors.Join(router.Close(), <-done)) }
}

func Example() {
	ctx := context.Background()
	pool := examplePool(ctx)
	defer pool.Close()
	router, err := message.NewRouter(message.RouterConfig{}, watermill.NopLogger{})
	check(err)
	shipped := make(chan string, 1)

	runner, err := intentstore.NewRunner(pool, intentstore.Config{}, nil)
	check(err)
	defer runner.Close()

	processor, err := cqrs.NewCommandProcessorWithConfig(router, cqrs.CommandProcessorConfig{
		Marshaler: cqrs.JSONMarshaler{},
		GenerateSubscribeTopic: func(p cqrs.CommandProcessorGenerateSubscribeTopicParams) (string, error) {
			return p.CommandName, nil
		},
		SubscriberConstructor: func(cqrs.CommandProcessorSubscriberConstructorParams) (message.Subscriber, error) {
			return runner, nil
		},
	})
	check(err)
	handler, err := processor.AddHandler(cqrs.NewCommandHandler("ship", func(ctx context.Context, c *ShipOrder) error {
		_, err := pgmill.Tx(ctx).Exec(ctx, `insert into shipments values ($1)`, c.OrderID)
		shipped <- c.OrderID
		return err
	}))
	check(err)
	handler.AddMiddleware(runner.Middleware)
	defer start(ctx, router)()

	bus, err := cqrs.NewCommandBusWithConfig(runner, cqrs.CommandBusConfig{
		Marshaler: cqrs.JSONMarshaler{},
		GeneratePublishTopic: func(p cqrs.CommandBusGeneratePublishTopicParams) (string, error) {
			return p.CommandName, nil
		},
	})
	check(err)
	check(pgmill.InTx(ctx, pool, func(ctx context.Context, tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, `insert into orders values ('o-1')`); err != nil {
			return err
		}
		return bus.Send(ctx, ShipOrder{OrderID: "o-1"})
	}))

	fmt.Println("shipped", <-shipped)
	// Output: shipped o-1
}

func ExampleRunner_Handler() {
	ctx := context.Background()
	pool := examplePool(ctx)
	defer pool.Close()
	router, err := message.NewRouter(message.RouterConfig{}, watermill.NopLogger{})
	check(err)
	charge := func(msg *message.Message) error {
		return intentstore.SetResult(msg.Context(), []byte("receipt for "+string(msg.Payload)))
	}

	runner, err := intentstore.NewRunner(pool, intentstore.Config{}, nil)
	check(err)
	defer runner.Close()
	router.AddConsumerHandler("charge", "charges", runner, runner.Handler(charge))

	check(runner.SetPolicy("charges", intentstore.Policy{MaxAttempts: 10, Timeout: 5 * time.Second, Rate: 5}))
	defer start(ctx, router)()

	receipt, err := runner.Call(ctx, "charges", message.NewMessage(watermill.NewUUID(), []byte("o-1")))
	check(err)
	fmt.Println(string(receipt))
	// Output: receipt for o-1
}

func ExampleRunner_Cancel() {
	ctx := context.Background()
	pool := examplePool(ctx)
	defer pool.Close()
	runner, err := intentstore.NewRunner(pool, intentstore.Config{}, nil)
	check(err)
	defer runner.Close()

	msg := message.NewMessageWithContext(ctx, "trial:42", []byte(`{"user": 42}`))
	intentstore.After(msg, 14*24*time.Hour)
	check(runner.Publish("end-trial", msg))

	found, err := runner.Cancel(ctx, "trial:42")
	check(err)
	fmt.Println(found)
	// Output: true
}

func ExampleRunner_Schedule() {
	ctx := context.Background()
	pool := examplePool(ctx)
	defer pool.Close()
	runner, err := intentstore.NewRunner(pool, intentstore.Config{}, nil)
	check(err)
	defer runner.Close()

	err = runner.Schedule(intentstore.Schedule{
		Name: "invoices", Spec: "0 3 * * *", Zone: "Europe/Paris",
		Topic: "run-invoices", Message: message.NewMessage("", []byte(`{}`)),
	})
	fmt.Println(err)
	// Output: <nil>
}

func Example_transport() {
	ctx := context.Background()
	pool := examplePool(ctx)
	defer pool.Close()
	router, err := message.NewRouter(message.RouterConfig{}, watermill.NopLogger{})
	check(err)
	pubSub := gochannel.NewGoChannel(gochannel.Config{}, nil)
	rendered := make(chan string, 1)
	render := func(msg *message.Message) error { rendered <- string(msg.Payload); return nil }

	runner, err := intentstore.NewRunner(pool, intentstore.Config{Transport: pubSub}, nil)
	check(err)
	defer runner.Close()
	router.AddConsumerHandler("render", "reports", pubSub, runner.Handler(render))
	defer start(ctx, router)()

	msg := message.NewMessage(watermill.NewUUID(), []byte("annual report"))
	intentstore.MarkHeavy(msg)
	check(runner.Publish("reports", msg))

	fmt.Println("rendered", <-rendered)
	// Output: rendered annual report
}

func ExampleStore_Return() {
	ctx := context.Background()
	pool := examplePool(ctx)
	defer pool.Close()

	store, err := intentstore.NewStore(pool, intentstore.StoreConfig{})
	check(err)
	defer store.Close()

	check(store.Record(ctx, intentstore.Command{ID: "c-1", Topic: "ship"}))
	first := intentstore.HandOver{ID: "c-1"}
	check(store.RecordFailure(ctx, first, errors.New("no such address")))
	check(store.Keep(ctx, first))

	kept, err := store.List(ctx, intentstore.Filter{State: intentstore.Kept})
	check(err)
	for _, intent := range kept {
		fmt.Println(intent.ID, intent.LastFailure)
		check(store.Return(ctx, intent.ID))
	}
	// Output: c-1 no such address
}
