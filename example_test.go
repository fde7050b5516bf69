package pgmill_test

import (
	"context"
	"fmt"
	"log"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/outboxforwarder"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func ExampleWithTx() {
	ctx := context.Background()
	pool, err := pgxpool.New(ctx, testenv.ExampleURL())
	check(err)
	defer pool.Close()
	check(pgmill.Migrate(ctx, pool))
	outbox, err := outboxforwarder.NewPublisher(pool, outboxforwarder.PublisherConfig{}, nil)
	check(err)

	tx, err := pool.Begin(ctx)
	check(err)
	msg := message.NewMessageWithContext(pgmill.WithTx(ctx, tx), "message-1", []byte(`{}`))
	check(outbox.Publish("ordering.order-placed", msg))
	check(tx.Commit(ctx))

	var rows int
	check(pool.QueryRow(ctx, `select count(*) from pgmill.outbox`).Scan(&rows))
	fmt.Println(rows)
	// Output: 1
}
