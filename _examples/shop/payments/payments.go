// Package payments charges an order once its stock is reserved. The charge is a
// durable intent: it is recorded with the event that called for it, and resumed
// until the provider has answered.
package payments

import (
	"context"
	_ "embed"

	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/_examples/shop/contracts"
	"github.com/pgmill/pgmill/_examples/shop/service"
	"github.com/pgmill/pgmill/envelopemarshal"
	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/intentstore"
)

// Provider takes money from cards.
type Provider interface {
	// Charge takes the money at most once for each key, however often it is
	// called. After an error it may or may not have done so.
	Charge(ctx context.Context, key, card string, cents int) (accepted bool, err error)
}

//go:embed tables.sql
var tables string

// Service returns the payments service.
func Service(provider Provider) service.Service {
	p := &payments{provider: provider}
	return service.Service{Name: "payments", Tables: tables, Setup: p.setup}
}

type payments struct {
	provider Provider
	events   *cqrs.EventBus
	commands *cqrs.CommandBus
}

type chargeCard struct {
	contracts.Order
	Card  string `json:"card"`
	Cents int    `json:"cents"`
}

var commands = envelopemarshal.MustNew(envelopemarshal.Contract[chargeCard]("payments.charge-card", 1))

func (p *payments) setup(kit *service.Kit) ([]inboxmiddleware.Handler, error) {
	// The router closes the runner, as it does any subscriber.
	runner, err := intentstore.NewRunner(kit.Pool, kit.Config.Intents, kit.Logger)
	if err != nil {
		return nil, err
	}
	kit.Router.AddConsumerHandler("payments.charge", "payments.charge-card", runner, runner.Handler(p.charge))
	p.events = kit.Events
	p.commands, err = cqrs.NewCommandBusWithConfig(runner, cqrs.CommandBusConfig{
		Marshaler: commands, GeneratePublishTopic: commands.CommandBusTopic,
	})
	return []inboxmiddleware.Handler{
		inboxmiddleware.On("payments.open", p.open),
		inboxmiddleware.On("payments.note-stock", p.noteStock),
		inboxmiddleware.On("payments.void", void),
	}, err
}

func (p *payments) open(ctx context.Context, e *contracts.OrderPlaced) error {
	return p.chargeIfReady(ctx, e.Order, pgmill.Tx(ctx).QueryRow(ctx, `
		insert into payments.payments (order_id, cents, card) values ($1, $2, $3)
		on conflict (order_id) do update set cents = $2, card = $3`+returningReadiness, e.OrderID, e.Cents, e.Card))
}

func (p *payments) noteStock(ctx context.Context, e *contracts.StockReserved) error {
	return p.chargeIfReady(ctx, e.Order, pgmill.Tx(ctx).QueryRow(ctx, `
		insert into payments.payments (order_id, reserved) values ($1, true)
		on conflict (order_id) do update set reserved = true`+returningReadiness, e.OrderID))
}

// The order and its reservation come from two outboxes, so either may arrive first.
const returningReadiness = `
	returning reserved and cents is not null and status = 'pending', coalesce(card, ''), coalesce(cents, 0)`

// chargeIfReady records the intent in the inbox's transaction.
func (p *payments) chargeIfReady(ctx context.Context, order contracts.Order, readiness pgx.Row) error {
	var ready bool
	command := chargeCard{Order: order}
	if err := readiness.Scan(&ready, &command.Card, &command.Cents); err != nil || !ready {
		return err
	}
	return p.commands.Send(ctx, command)
}

// charge runs in the transaction that completes the intent. The provider is
// outside that transaction, so the order's id is its idempotency key.
func (p *payments) charge(msg *message.Message) error {
	ctx := msg.Context()
	var command chargeCard
	if err := commands.Unmarshal(msg, &command); err != nil {
		return err
	}
	accepted, err := p.provider.Charge(ctx, command.OrderID, command.Card, command.Cents)
	switch {
	case err != nil:
		return err
	case accepted:
		return p.settle(ctx, command.OrderID, "captured", contracts.PaymentCaptured{Order: command.Order})
	default:
		return p.settle(ctx, command.OrderID, "declined", contracts.PaymentDeclined{Order: command.Order})
	}
}

func (p *payments) settle(ctx context.Context, orderID, status string, event any) error {
	if _, err := pgmill.Tx(ctx).Exec(ctx, `update payments.payments set status = $2 where order_id = $1`, orderID, status); err != nil {
		return err
	}
	return p.events.Publish(ctx, event)
}

func void(ctx context.Context, e *contracts.OrderCancelled) error {
	_, err := pgmill.Tx(ctx).Exec(ctx, `
		insert into payments.payments as p (order_id, status) values ($1, 'voided')
		on conflict (order_id) do update set status = 'voided' where p.status = 'pending'`, e.OrderID)
	return err
}
