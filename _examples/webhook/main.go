// Webhook forwards an outbox to an HTTP endpoint, whose URL is its argument.
// DATABASE_URL names any Postgres; pgmq is not needed.
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"net/http"
	"os"
	"os/signal"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/outboxforwarder"
)

// client follows no redirect, which would turn the POST into a GET without its body.
var client = &http.Client{CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}

// webhook posts each message to url. It may post one twice, under the same key.
func webhook(url string) outboxforwarder.Func {
	return func(ctx context.Context, topic string, msg *message.Message) error {
		request, err := http.NewRequestWithContext(ctx, http.MethodPost, url, bytes.NewReader(msg.Payload))
		if err != nil {
			return err
		}
		request.Header.Set("Content-Type", msg.Metadata.Get("contentType"))
		request.Header.Set("Idempotency-Key", msg.UUID)
		request.Header.Set("Event-Name", topic)
		response, err := client.Do(request)
		if err != nil {
			return err
		}
		defer response.Body.Close()

		switch code := response.StatusCode; {
		case code/100 == 2:
			return nil
		case code == http.StatusBadRequest, code == http.StatusUnprocessableEntity:
			// The message itself is at fault, so it is parked for an operator.
			return pgmill.Permanent(fmt.Errorf("the endpoint refused the message with status %d", code))
		default:
			return fmt.Errorf("the endpoint answered with status %d", code)
		}
	}
}

func run(ctx context.Context, args []string) error {
	if len(args) != 1 {
		return errors.New("usage: webhook URL")
	}
	pool, err := pgxpool.New(ctx, os.Getenv("DATABASE_URL"))
	if err != nil {
		return err
	}
	defer pool.Close()
	if err := pgmill.Migrate(ctx, pool); err != nil {
		return err
	}
	forwarder, err := outboxforwarder.NewForwarder(pool, outboxforwarder.Config{
		Destinations: []outboxforwarder.Destination{{Name: "webhook", Publisher: webhook(args[0])}},
	}, watermill.NewStdLogger(false, false))
	if err != nil {
		return err
	}
	fmt.Println(`forwarding; try: select pgmill.publish('billing.invoice-paid', '{"invoice": 1}')`)
	return forwarder.Run(ctx)
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	if err := run(ctx, os.Args[1:]); err != nil {
		log.Fatal(err)
	}
}
