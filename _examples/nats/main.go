// Command nats registers NATS JetStream as a transport, and sends events over it
// from an outbox to a handler. It embeds the NATS server, and starts a Postgres of
// its own unless DATABASE_URL names a server.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/outboxforwarder"
	"github.com/pgmill/pgmill/transport"
)

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	defer cancel()
	postgres, err := testenv.StartPostgres(ctx)
	if err != nil {
		return err
	}
	defer postgres.Close()
	url, err := postgres.CreateBareDatabase(ctx)
	if err != nil {
		return err
	}
	pool, err := pgxpool.New(ctx, url)
	if err != nil {
		return err
	}
	defer pool.Close()

	natsURL, stop, err := startServer()
	if err != nil {
		return err
	}
	defer stop()

	err = transport.Register("jetstream", func(_ context.Context, _ *pgxpool.Pool, config transport.Config, logger watermill.LoggerAdapter) (transport.Custom, error) {
		return openJetStream(natsURL, "events", config.Service, logger)
	})
	if err != nil {
		return err
	}
	return ship(ctx, pool, os.Stdout, "o-1", "o-2")
}

const topic = "ordering.order-placed"

// ship places orders, and runs a service until it has handled them.
func ship(ctx context.Context, pool *pgxpool.Pool, out io.Writer, orders ...string) error {
	if err := place(ctx, pool, orders); err != nil {
		return err
	}
	t, err := transport.Open(ctx, pool, transport.Config{Service: "shipping", Transport: "jetstream"}, nil)
	if err != nil {
		return err
	}
	defer t.Close()
	forwarder, err := t.NewForwarder()
	if err != nil {
		return err
	}
	defer forwarder.Close()
	router, err := message.NewRouter(message.RouterConfig{}, nil)
	if err != nil {
		return err
	}

	ctx, done := context.WithCancel(ctx)
	defer done()
	router.AddConsumerHandler("ship", topic, t.Subscriber(), func(msg *message.Message) error {
		_, err := fmt.Fprintf(out, "shipping %s\n", msg.Payload)
		if string(msg.Payload) == orders[len(orders)-1] {
			done()
		}
		return err
	})
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return t.Run(ctx, router) })
	group.Go(func() error { return forwarder.Run(ctx) })
	return group.Wait()
}

// place commits the orders to the outbox, under one key.
func place(ctx context.Context, pool *pgxpool.Pool, orders []string) error {
	if err := pgmill.Migrate(ctx, pool); err != nil {
		return err
	}
	outbox, err := outboxforwarder.NewPublisher(pool, outboxforwarder.PublisherConfig{}, nil)
	if err != nil {
		return err
	}
	return pgmill.InTx(ctx, pool, func(ctx context.Context, _ pgx.Tx) error {
		for _, order := range orders {
			msg := message.NewMessageWithContext(ctx, "", []byte(order))
			msg.Metadata.Set("aggregateId", "customer-1")
			if err := outbox.Publish(topic, msg); err != nil {
				return err
			}
		}
		return nil
	})
}
