// Package storefront takes orders over HTTP. It confirms one that has both its
// stock and its payment, and cancels one that cannot get either.
package storefront

import (
	"context"
	_ "embed"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/_examples/shop/contracts"
	"github.com/pgmill/pgmill/_examples/shop/live"
	"github.com/pgmill/pgmill/_examples/shop/service"
	"github.com/pgmill/pgmill/inboxmiddleware"
)

//go:embed tables.sql
var tables string

// Service is the storefront.
var Service = service.Service{Name: "storefront", Tables: tables, Setup: setup}

type storefront struct {
	pool   *pgxpool.Pool
	events *cqrs.EventBus
	logger watermill.LoggerAdapter
}

func setup(kit *service.Kit) ([]inboxmiddleware.Handler, error) {
	s := storefront{pool: kit.Pool, events: kit.Events, logger: kit.Logger}
	feed := live.NewFeed(kit.Pool, kit.Logger)
	kit.Go(feed.Run)
	s.route(kit.Mux, feed)
	return []inboxmiddleware.Handler{
		inboxmiddleware.On("storefront.note-stock", s.noteStock),
		inboxmiddleware.On("storefront.note-payment", s.notePayment),
		inboxmiddleware.On("storefront.cancel-short", s.cancelShort),
		inboxmiddleware.On("storefront.cancel-declined", s.cancelDeclined),
		inboxmiddleware.On("storefront.note-shipment", noteShipment, inboxmiddleware.Grouped()),
	}, nil
}

func (s storefront) noteStock(ctx context.Context, e *contracts.StockReserved) error {
	return s.advance(ctx, e.Order, true, false)
}

func (s storefront) notePayment(ctx context.Context, e *contracts.PaymentCaptured) error {
	return s.advance(ctx, e.Order, false, true)
}

// advance confirms the order on the second of its two successes. They come from
// two outboxes, so either may arrive first.
func (s storefront) advance(ctx context.Context, order contracts.Order, reserved, paid bool) error {
	var confirmed bool
	err := pgmill.Tx(ctx).QueryRow(ctx, `
		with changed as (
			update storefront.orders set reserved = reserved or $2, paid = paid or $3,
				status = case when (reserved or $2) and (paid or $3) then 'confirmed' else status end
			where id = $1 and status = 'placed'
			returning status)
		select exists (select from changed where status = 'confirmed')`, order.OrderID, reserved, paid).Scan(&confirmed)
	if err != nil || !confirmed {
		return err
	}
	return s.events.Publish(ctx, contracts.OrderConfirmed{Order: order})
}

func (s storefront) cancelShort(ctx context.Context, e *contracts.StockShort) error {
	return s.cancel(ctx, e.Order, contracts.Shortage)
}

func (s storefront) cancelDeclined(ctx context.Context, e *contracts.PaymentDeclined) error {
	return s.cancel(ctx, e.Order, contracts.Declined)
}

func (s storefront) cancel(ctx context.Context, order contracts.Order, cause contracts.Cause) error {
	changed, err := pgmill.Tx(ctx).Exec(ctx, `
		update storefront.orders set status = 'cancelled', cause = $2 where id = $1 and status = 'placed'`,
		order.OrderID, cause)
	if err != nil || changed.RowsAffected() == 0 {
		return err
	}
	return s.events.Publish(ctx, contracts.OrderCancelled{Order: order, Cause: cause})
}

func noteShipment(ctx context.Context, e *contracts.ShipmentBooked) error {
	_, err := pgmill.Tx(ctx).Exec(ctx, `update storefront.orders set shipment = $2 where id = $1`, e.OrderID, e.Shipment)
	return err
}
