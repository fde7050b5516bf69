// Graphql serves a GraphQL subscription that sees every change of a price,
// whichever replica made it. Its argument is the address to listen on.
// DATABASE_URL names a Postgres that has pgmq, or set PGMILL_TRANSPORT=sql.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/broadcast"
	"github.com/pgmill/pgmill/envelopemarshal"
	"github.com/pgmill/pgmill/service"
	"github.com/pgmill/pgmill/transport"
)

const schema = `
	type Query { price(sku: String!): Int }
	type Mutation { setPrice(sku: String!, cents: Int!): Int! }
	type Subscription {
		"The price as it is now, and again after each change."
		watchPrice(sku: String!): Int
	}`

type PriceChanged struct {
	SKU string `json:"sku"`
}

var contracts = envelopemarshal.MustNew(envelopemarshal.Derived[PriceChanged]("prices"))

type resolver struct {
	pool  *pgxpool.Pool
	svc   *service.Service
	topic string
}

type product struct{ SKU string }

func (r *resolver) Price(ctx context.Context, p product) (cents *int32, err error) {
	err = r.pool.QueryRow(ctx, `select (select cents from prices where sku = $1)`, p.SKU).Scan(&cents)
	return cents, err
}

// SetPrice commits the price and its event together, or neither.
func (r *resolver) SetPrice(ctx context.Context, p struct {
	SKU   string
	Cents int32
}) (int32, error) {
	return p.Cents, pgmill.InTx(ctx, r.pool, func(ctx context.Context, tx pgx.Tx) error {
		if err := r.svc.Publish(ctx, PriceChanged{SKU: p.SKU}); err != nil {
			return err
		}
		_, err := tx.Exec(ctx, `insert into prices values ($1, $2) on conflict (sku) do update set cents = $2`, p.SKU, p.Cents)
		return err
	})
}

// WatchPrice subscribes before it first reads, so that no change can fall between
// the two. If a read fails the subscription ends, rather than show an old price.
func (r *resolver) WatchPrice(ctx context.Context, p product) (<-chan *int32, error) {
	ctx, stop := context.WithCancel(ctx)
	events, err := r.svc.Broadcasts().Subscribe(ctx, r.topic)
	if err != nil {
		stop()
		return nil, err
	}
	prices := make(chan *int32)
	go func() {
		defer close(prices)
		defer stop()
		for stale := true; stale; stale = awaitChange(events, p.SKU) {
			cents, err := r.Price(ctx, p)
			if err != nil {
				return
			}
			select {
			case prices <- cents:
			case <-ctx.Done():
			}
		}
	}()
	return prices, nil
}

// awaitChange returns true once the price may have changed, and false when the subscription ends.
func awaitChange(events <-chan *message.Message, sku string) bool {
	for msg := range events {
		var change PriceChanged
		stale := broadcast.Missed(msg) || contracts.Unmarshal(msg, &change) != nil || change.SKU == sku
		msg.Ack()
		if stale {
			return true
		}
	}
	return false
}

func run(ctx context.Context, args []string) error {
	if len(args) != 1 {
		return errors.New("usage: graphql ADDRESS, such as 127.0.0.1:8080")
	}
	pool, err := pgxpool.New(ctx, os.Getenv("DATABASE_URL"))
	if err != nil {
		return err
	}
	defer pool.Close()
	// The lock lets replicas start together.
	if _, err := pool.Exec(ctx, `select pg_advisory_xact_lock(hashtext('prices'));
		create table if not exists prices (sku text primary key, cents integer not null check (cents >= 0))`); err != nil {
		return err
	}
	svc, err := service.New(ctx, pool, contracts, transport.Config{Service: "prices"})
	if err != nil {
		return err
	}
	defer svc.Close()
	handler := newHandler(schema, &resolver{pool: pool, svc: svc, topic: service.Broadcast[PriceChanged](svc)})

	listener, err := net.Listen("tcp", args[0])
	if err != nil {
		return err
	}
	fmt.Println("serving GraphQL on", listener.Addr())
	server := &http.Server{Handler: handler, ReadHeaderTimeout: 10 * time.Second}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return errors.Join(svc.Run(ctx), server.Close()) })
	group.Go(func() error {
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			return err
		}
		return nil
	})
	return group.Wait()
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	if err := run(ctx, os.Args[1:]); err != nil {
		log.Fatal(err)
	}
}
