// Package payments charges an order once its stock is reserved. The charge is a
// durable command: it is recorded with the event that called for it, and resumed
// until the provider has answered.
package payments

import (
	"context"
	_ "embed"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/_examples/shop/contracts"
	"github.com/pgmill/pgmill/service"
)

// Answer is what the provider says to a charge.
type Answer int

// The provider's answers.
const (
	// Unapproved waits for the card's owner, who may never approve the payment.
	Unapproved Answer = iota
	Accepted
	Declined
)

// Provider takes money from cards.
type Provider interface {
	// Charge takes the money at most once for each key, however often it is
	// called. After an error it may or may not have done so.
	Charge(ctx context.Context, key, card string, cents int) (Answer, error)
	// Void gives back what was taken under a key. No later charge with it takes anything.
	Void(ctx context.Context, key string) error
}

// Tables is SQL that creates the service's tables if they are missing.
//
//go:embed tables.sql
var Tables string

type payments struct {
	svc      *service.Service
	provider Provider
}

// Register adds the handlers of payments to svc.
func Register(svc *service.Service, provider Provider) {
	p := payments{svc: svc, provider: provider}
	service.On(svc, "payments.open", p.open)
	service.On(svc, "payments.note-stock", p.noteStock)
	service.On(svc, "payments.cancel", p.cancel)
	service.Handle(svc, p.charge, service.Attempts(10))
	service.Handle(svc, p.void, service.Attempts(10))
}

func (p payments) open(ctx context.Context, e *contracts.OrderPlaced) error {
	return p.chargeIfReady(ctx, e.Order, pgmill.Tx(ctx).QueryRow(ctx, `
		insert into payments.payments (order_id, cents, card) values ($1, $2, $3)
		on conflict (order_id) do update set cents = $2, card = $3`+returningReadiness, e.OrderID, e.Cents, e.Card))
}

func (p payments) noteStock(ctx context.Context, e *contracts.StockReserved) error {
	return p.chargeIfReady(ctx, e.Order, pgmill.Tx(ctx).QueryRow(ctx, `
		insert into payments.payments (order_id, reserved) values ($1, true)
		on conflict (order_id) do update set reserved = true`+returningReadiness, e.OrderID))
}

// The order and its reservation come from two services, so either may arrive first.
const returningReadiness = `
	returning reserved and cents is not null and status = 'pending', coalesce(card, ''), coalesce(cents, 0)`

// chargeIfReady records the command in the inbox's transaction.
func (p payments) chargeIfReady(ctx context.Context, order contracts.Order, readiness pgx.Row) error {
	var ready bool
	command := contracts.ChargeCard{Order: order}
	if err := readiness.Scan(&ready, &command.Card, &command.Cents); err != nil || !ready {
		return err
	}
	return p.svc.Send(ctx, command)
}

// charge runs in the transaction that completes the command. The provider is
// outside that transaction, so the order's id is its idempotency key.
func (p payments) charge(ctx context.Context, c *contracts.ChargeCard) error {
	answer, err := p.provider.Charge(ctx, c.OrderID, c.Card, c.Cents)
	switch {
	case err != nil || answer == Unapproved:
		return err
	case answer == Accepted:
		return p.settle(ctx, c.OrderID, "captured", contracts.PaymentCaptured{Order: c.Order})
	default:
		return p.settle(ctx, c.OrderID, "declined", contracts.PaymentDeclined{Order: c.Order})
	}
}

func (p payments) settle(ctx context.Context, orderID, status string, event any) error {
	changed, err := pgmill.Tx(ctx).Exec(ctx, `
		update payments.payments set status = $2 where order_id = $1 and status = 'pending'`, orderID, status)
	if err != nil || changed.RowsAffected() == 0 {
		return err
	}
	return p.svc.Publish(ctx, event)
}

// cancel also voids the charge of an order that timed out, since its money may
// have been taken just then, or be about to be.
func (p payments) cancel(ctx context.Context, e *contracts.OrderCancelled) error {
	_, err := pgmill.Tx(ctx).Exec(ctx, `
		insert into payments.payments as p (order_id, status) values ($1, 'voided')
		on conflict (order_id) do update set status = 'voided' where p.status <> 'declined'`, e.OrderID)
	if err != nil || e.Cause != contracts.Unpaid {
		return err
	}
	return p.svc.Send(ctx, contracts.VoidCharge{Order: e.Order})
}

func (p payments) void(ctx context.Context, c *contracts.VoidCharge) error {
	return p.provider.Void(ctx, c.OrderID)
}
