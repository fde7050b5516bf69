// Package storefront takes orders over HTTP. It confirms one that has both its
// stock and its payment, and cancels one that does not get both.
package storefront

import (
	"context"
	_ "embed"
	"errors"
	"net/http"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/_examples/shop/contracts"
	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/service"
)

// Tables is SQL that creates the storefront's tables if they are missing.
//
//go:embed tables.sql
var Tables string

// paymentTimeout is how long an order waits for its payment.
const paymentTimeout = 15 * time.Minute

type storefront struct {
	svc  *service.Service
	pool *pgxpool.Pool
}

// Register adds the storefront's handlers to svc, and its page to mux.
func Register(svc *service.Service, pool *pgxpool.Pool, mux *http.ServeMux) {
	s := storefront{svc: svc, pool: pool}
	service.On(svc, "storefront.note-stock", s.noteStock)
	service.On(svc, "storefront.note-payment", s.notePayment)
	service.On(svc, "storefront.cancel-short", s.cancelShort)
	service.On(svc, "storefront.cancel-declined", s.cancelDeclined)
	service.OnBatch(svc, "storefront.note-shipments", noteShipments)
	service.Handle(svc, s.expire)
	s.route(mux)
}

func timeoutID(order contracts.Order) string { return "timeout:" + order.OrderID }

func (s storefront) startTimeout(ctx context.Context, order contracts.Order) error {
	return s.svc.Send(ctx, contracts.ExpireOrder{Order: order}, service.After(paymentTimeout), service.ID(timeoutID(order)))
}

// stopTimeout leaves a timeout that has already begun to run. The order's row
// then decides which came first.
func (s storefront) stopTimeout(ctx context.Context, order contracts.Order) error {
	if err := s.svc.Cancel(ctx, timeoutID(order)); !errors.Is(err, intentstore.ErrStarted) {
		return err
	}
	return nil
}

func (s storefront) noteStock(ctx context.Context, e *contracts.StockReserved) error {
	return s.advance(ctx, e.Order, true, false)
}

func (s storefront) notePayment(ctx context.Context, e *contracts.PaymentCaptured) error {
	if err := s.stopTimeout(ctx, e.Order); err != nil {
		return err
	}
	return s.advance(ctx, e.Order, false, true)
}

// advance confirms the order on the second of its two successes. They come from
// two services, so either may arrive first.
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
	return s.svc.Publish(ctx, contracts.OrderConfirmed{Order: order})
}

func (s storefront) cancelShort(ctx context.Context, e *contracts.StockShort) error {
	return s.cancel(ctx, e.Order, contracts.Shortage)
}

func (s storefront) cancelDeclined(ctx context.Context, e *contracts.PaymentDeclined) error {
	return s.cancel(ctx, e.Order, contracts.Declined)
}

func (s storefront) expire(ctx context.Context, c *contracts.ExpireOrder) error {
	return s.cancel(ctx, c.Order, contracts.Unpaid)
}

func (s storefront) cancel(ctx context.Context, order contracts.Order, cause contracts.Cause) error {
	if err := s.stopTimeout(ctx, order); err != nil {
		return err
	}
	changed, err := pgmill.Tx(ctx).Exec(ctx, `
		update storefront.orders set status = 'cancelled', cause = $2 where id = $1 and status = 'placed' and not paid`,
		order.OrderID, cause)
	if err != nil || changed.RowsAffected() == 0 {
		return err
	}
	return s.svc.Publish(ctx, contracts.OrderCancelled{Order: order, Cause: cause})
}

func noteShipments(ctx context.Context, events []*contracts.ShipmentBooked) error {
	var updates pgx.Batch
	for _, e := range events {
		updates.Queue(`update storefront.orders set shipment = $2 where id = $1`, e.OrderID, e.Shipment)
	}
	return pgmill.Tx(ctx).SendBatch(ctx, &updates).Close()
}
