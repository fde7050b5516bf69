// Command nats forwards an outbox into NATS JetStream, a transport that pgmill
// knows only as a message.Publisher. It embeds the NATS server, and starts a
// Postgres of its own unless DATABASE_URL names a server.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/outboxforwarder"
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

	got, err := roundTrip(ctx, pool, []byte(`{"order": "o-1"}`), []byte(`{"order": "o-2"}`))
	for _, msg := range got {
		fmt.Printf("from JetStream: %s %s\n", msg.UUID, msg.Payload)
	}
	return err
}

// roundTrip writes payloads to the outbox, and returns what JetStream then delivers.
func roundTrip(ctx context.Context, pool *pgxpool.Pool, payloads ...[]byte) (got []*message.Message, err error) {
	dir, err := os.MkdirTemp("", "pgmill-nats")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	broker, err := startBroker(dir)
	if err != nil {
		return nil, err
	}
	defer broker.close()

	if err := write(ctx, pool, payloads); err != nil {
		return nil, err
	}
	forwarder, err := outboxforwarder.NewForwarder(pool, outboxforwarder.Config{
		Destinations: []outboxforwarder.Destination{{Name: "nats", Publisher: broker.publisher}},
	}, nil)
	if err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(ctx)
	ended := make(chan error)
	go func() { ended <- forwarder.Run(ctx) }()
	got, err = broker.read(ctx, len(payloads))
	stop()
	return got, errors.Join(err, <-ended)
}

// write commits the payloads to the outbox, under one key.
func write(ctx context.Context, pool *pgxpool.Pool, payloads [][]byte) error {
	if err := pgmill.Migrate(ctx, pool); err != nil {
		return err
	}
	outbox, err := outboxforwarder.NewPublisher(pool, outboxforwarder.PublisherConfig{}, nil)
	if err != nil {
		return err
	}
	return pgmill.InTx(ctx, pool, func(ctx context.Context, _ pgx.Tx) error {
		for _, payload := range payloads {
			msg := message.NewMessageWithContext(ctx, "", payload)
			msg.Metadata.Set("aggregateId", "customer-1")
			if err := outbox.Publish(topic, msg); err != nil {
				return err
			}
		}
		return nil
	})
}
