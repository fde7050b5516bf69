// Package fulfilment reserves an order's stock, all or nothing, and then ships
// or releases it. A recurring job hands the parcels to the courier.
package fulfilment

import (
	"context"
	_ "embed"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/_examples/shop/contracts"
	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/service"
)

// Tables is SQL that creates the warehouse's tables if they are missing.
//
//go:embed tables.sql
var Tables string

type warehouse struct{ svc *service.Service }

// Register adds the warehouse's handlers to svc.
func Register(svc *service.Service) {
	w := warehouse{svc: svc}
	service.On(svc, "fulfilment.reserve", w.reserve)
	service.On(svc, "fulfilment.ship", w.ship)
	service.On(svc, "fulfilment.release", release)
	service.Handle(svc, collect)
	svc.Schedule("courier", "@every 2s", contracts.CollectParcels{}) // A real one might be "0 17 * * 1-5".
}

func (w warehouse) reserve(ctx context.Context, e *contracts.OrderPlaced) error {
	available, err := lockStock(ctx, e.Lines)
	if err != nil {
		return err
	}
	for _, line := range e.Lines {
		if available[line.SKU] < line.Quantity {
			return w.svc.Publish(ctx, contracts.StockShort{Order: e.Order, SKU: line.SKU})
		}
	}
	_, err = pgmill.Tx(ctx).Exec(ctx, `
		with reserved as (
			insert into fulfilment.reservations (order_id, sku, quantity)
			select $1, sku, quantity from jsonb_to_recordset($2) as line (sku text, quantity integer)
			returning sku, quantity)
		update fulfilment.stock set available = available - quantity from reserved where stock.sku = reserved.sku`,
		e.OrderID, e.Lines)
	if err != nil {
		return err
	}
	return w.svc.Publish(ctx, contracts.StockReserved{Order: e.Order})
}

func (w warehouse) ship(ctx context.Context, e *contracts.OrderConfirmed) error {
	var id int64
	err := pgmill.Tx(ctx).QueryRow(ctx, `insert into fulfilment.shipments (order_id) values ($1) returning id`, e.OrderID).Scan(&id)
	if err != nil {
		return err
	}
	return w.svc.Publish(ctx, contracts.ShipmentBooked{Order: e.Order, Shipment: id})
}

func collect(ctx context.Context, _ *contracts.CollectParcels) error {
	at, _ := intentstore.Occurrence(ctx)
	_, err := pgmill.Tx(ctx).Exec(ctx, `
		with collected as (update fulfilment.shipments set collected_at = $1 where collected_at is null returning id)
		insert into fulfilment.collections (at, parcels) select $1, count(*) from collected`, at)
	return err
}

func release(ctx context.Context, e *contracts.OrderCancelled) error {
	tx := pgmill.Tx(ctx)
	rows, _ := tx.Query(ctx, `delete from fulfilment.reservations where order_id = $1 returning sku, quantity`, e.OrderID)
	lines, err := pgx.CollectRows(rows, pgx.RowToStructByPos[contracts.Line])
	if err != nil || len(lines) == 0 {
		return err
	}
	if _, err := lockStock(ctx, lines); err != nil {
		return err
	}
	_, err = tx.Exec(ctx, `
		update fulfilment.stock set available = available + quantity
		from jsonb_to_recordset($1) as line (sku text, quantity integer) where stock.sku = line.sku`, lines)
	return err
}

// lockStock returns what is available of the lines' products. It locks them in a
// fixed order, so that two orders cannot deadlock.
func lockStock(ctx context.Context, lines []contracts.Line) (map[string]int, error) {
	skus := make([]string, len(lines))
	for i, line := range lines {
		skus[i] = line.SKU
	}
	rows, _ := pgmill.Tx(ctx).Query(ctx, `select sku, available from fulfilment.stock where sku = any($1) order by sku for update`, skus)
	available := map[string]int{}
	var sku string
	var units int
	_, err := pgx.ForEachRow(rows, []any{&sku, &units}, func() error {
		available[sku] = units
		return nil
	})
	return available, err
}
