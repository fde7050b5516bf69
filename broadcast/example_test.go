package broadcast_test

import (
	"context"
	"fmt"
	"log"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/broadcast"
	"github.com/pgmill/pgmill/internal/testenv"
)

func Example() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	pool, err := pgxpool.New(ctx, testenv.ExampleURL())
	check(err)
	defer pool.Close()
	check(pgmill.Migrate(ctx, pool))
	evict := func(key string) { fmt.Println("evicting", key); stop() }
	evictAll := func() { fmt.Println("evicting everything") }

	live, err := broadcast.New(pool, broadcast.Config{}, nil)
	check(err)
	defer live.Close()
	changes, err := live.Subscribe(ctx, "prices")
	check(err)

	check(pgmill.InTx(ctx, pool, func(ctx context.Context, tx pgx.Tx) error {
		// Change the price in tx, and then:
		return live.Publish("prices", message.NewMessageWithContext(ctx, "", []byte("sku-1")))
	}))

	for msg := range changes {
		if broadcast.Missed(msg) {
			evictAll()
		} else {
			evict(string(msg.Payload))
		}
		msg.Ack()
	}
	// Output: evicting sku-1
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
