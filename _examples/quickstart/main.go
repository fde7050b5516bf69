// Quickstart writes an order and its event in one transaction, and books the
// order's shipment exactly once. DATABASE_URL names a Postgres that has pgmq. On
// one that has not, set PGMILL_TRANSPORT=sql.
package main

import (
	"context"
	"crypto/rand"
	"fmt"
	"log"
	"os"
	"os/signal"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/envelopemarshal"
	"github.com/pgmill/pgmill/service"
	"github.com/pgmill/pgmill/transport"
)

type OrderPlaced struct {
	OrderID string `json:"orderId"`
}

var contracts = envelopemarshal.MustNew(envelopemarshal.Contract[OrderPlaced]("ordering.order-placed", 1))

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	pool, err := pgxpool.New(ctx, os.Getenv("DATABASE_URL"))
	check(err)
	svc, err := service.New(ctx, pool, contracts, transport.Config{Service: "shop"})
	check(err)
	service.On(svc, "book-shipment", bookShipment)
	check(placeOrder(ctx, pool, svc, rand.Text()))
	check(svc.Run(ctx))
}

const tables = `
	create table if not exists orders (id text primary key);
	create table if not exists shipments (order_id text not null)`

// placeOrder commits the order and its event together, or neither.
func placeOrder(ctx context.Context, pool *pgxpool.Pool, svc *service.Service, id string) error {
	return pgmill.InTx(ctx, pool, func(ctx context.Context, tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, tables); err != nil {
			return err
		}
		if _, err := tx.Exec(ctx, `insert into orders (id) values ($1)`, id); err != nil {
			return err
		}
		return svc.Publish(ctx, OrderPlaced{OrderID: id})
	})
}

// bookShipment writes in the inbox's transaction, so a repeated event books nothing.
func bookShipment(ctx context.Context, event *OrderPlaced) error {
	fmt.Println("booking a shipment for order", event.OrderID)
	_, err := pgmill.Tx(ctx).Exec(ctx, `insert into shipments (order_id) values ($1)`, event.OrderID)
	return err
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
