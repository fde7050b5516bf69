// Direct enqueues a job in a business transaction, with no outbox: pgmq is in
// the same database, so the queue itself commits or rolls back with the data.
// DATABASE_URL names a Postgres that has pgmq.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/pgmqpubsub"
)

// signUp enqueues the welcome mail only if the account commits.
func signUp(ctx context.Context, pool *pgxpool.Pool, jobs message.Publisher, email string) error {
	return pgmill.InTx(ctx, pool, func(ctx context.Context, tx pgx.Tx) error {
		job := message.NewMessageWithContext(ctx, watermill.NewUUID(), []byte(email))
		if err := jobs.Publish("welcome-mails", job); err != nil {
			return err
		}
		_, err := tx.Exec(ctx, `insert into accounts (email) values ($1)`, email)
		return err
	})
}

func sendWelcomeMail(job *message.Message) error {
	fmt.Printf("welcome, %s\n", job.Payload)
	return nil
}

func run(ctx context.Context) error {
	pool, err := pgxpool.New(ctx, os.Getenv("DATABASE_URL"))
	if err != nil {
		return err
	}
	defer pool.Close()
	if _, err := pool.Exec(ctx, `create table if not exists accounts (email text primary key)`); err != nil {
		return err
	}

	logger := watermill.NewStdLogger(false, false)
	jobs, publisherErr := pgmqpubsub.NewPublisher(pool, pgmqpubsub.PublisherConfig{}, logger)
	subscriber, subscriberErr := pgmqpubsub.NewSubscriber(pool, pgmqpubsub.SubscriberConfig{}, logger)
	router, routerErr := message.NewRouter(message.RouterConfig{}, logger)
	if err := errors.Join(publisherErr, subscriberErr, routerErr); err != nil {
		return err
	}
	defer jobs.Close()
	router.AddMiddleware(pgmill.ReportErrors) // Gives a dead letter its reason.
	router.AddConsumerHandler("welcome", "welcome-mails", subscriber, sendWelcomeMail)

	// The second sign-up fails after it has published, and takes its job with it.
	for _, email := range []string{"first@example.com", "first@example.com", "second@example.com"} {
		if err := signUp(ctx, pool, jobs, email); err != nil {
			fmt.Println("rolled back:", err)
		}
	}
	return router.Run(ctx)
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	if err := run(ctx); err != nil {
		log.Fatal(err)
	}
}
