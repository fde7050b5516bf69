package transport_test

import (
	"context"
	"fmt"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/outboxforwarder"
	"github.com/pgmill/pgmill/transport"
)

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func examplePool(ctx context.Context) *pgxpool.Pool {
	pool, err := pgxpool.New(ctx, testenv.ExampleURL())
	check(err)
	check(pgmill.Migrate(ctx, pool))
	return pool
}

// A service that publishes through its outbox and handles in its inbox. It runs
// unchanged on any transport.
func Example() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	pool := examplePool(ctx)
	defer pool.Close()
	config, err := transport.Parse([]byte("service: shipping\ntransport: pgmq-queue"), nil)
	check(err)

	outbox, err := outboxforwarder.NewPublisher(pool, config.Outbox, nil)
	check(err)
	check(pgmill.InTx(ctx, pool, func(ctx context.Context, _ pgx.Tx) error {
		return outbox.Publish("ordering.order-placed", message.NewMessageWithContext(ctx, watermill.NewUUID(), []byte("order 42")))
	}))

	inbox, err := inboxmiddleware.NewInbox(pool, config.Inbox, nil)
	check(err)
	defer inbox.Close()
	router := message.NewDefaultRouter(nil)
	book := func(msg *message.Message) error {
		fmt.Println("booking", string(msg.Payload))
		stop()
		return nil
	}

	t, err := transport.Open(ctx, pool, config, nil)
	check(err)
	defer t.Close()

	router.AddConsumerHandler("book", "ordering.order-placed", t.Subscriber(), book).
		AddMiddleware(inbox.Middleware("shipping.book"))

	forwarder, err := t.NewForwarder()
	check(err)
	defer forwarder.Close()

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return t.Run(ctx, router) })
	group.Go(func() error { return forwarder.Run(ctx) })
	check(group.Wait())
	// Output: booking order 42
}

func ExampleLoad() {
	config, err := transport.Load("testdata/pgmill.yaml")
	check(err)
	config.Consumer.Concurrency = 16
	fmt.Println(config.Service, config.Consumer.RetryDelay, config.AMQP.URL)
	// Output: fulfilment 10s [redacted]
}

func ExampleTransport_Unrouted() {
	ctx := context.Background()
	pool := examplePool(ctx)
	defer pool.Close()
	t, err := transport.Open(ctx, pool, transport.Config{Transport: transport.SQL}, nil)
	check(err)
	defer t.Close()
	check(t.Publisher().Publish("ordering.order-plaecd", message.NewMessage("42", nil)))

	entries, err := t.Unrouted().List(ctx, 100)
	check(err)
	for _, e := range entries {
		fmt.Println(e.MessageID, e.Topic)
	}
	discarded, err := t.Unrouted().Discard(ctx, transport.Selection{Refs: []string{entries[0].Ref}})
	check(err)

	fmt.Println(discarded, "discarded")
	// Output:
	// 42 ordering.order-plaecd
	// 1 discarded
}

func ExampleRegister() {
	check(transport.Register("memory", func(
		_ context.Context, _ *pgxpool.Pool, _ transport.Config, logger watermill.LoggerAdapter,
	) (transport.Custom, error) {
		pubSub := gochannel.NewGoChannel(gochannel.Config{}, logger)
		return transport.Custom{Publisher: pubSub, Subscriber: pubSub}, nil
	}))

	config, err := transport.Parse([]byte("transport: memory"), nil)
	check(err)
	fmt.Println(config.Transport)
	// Output: memory
}
