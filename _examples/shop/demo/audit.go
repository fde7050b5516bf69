package demo

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/pgmill/pgmill/_examples/shop/provider"
	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/outboxforwarder"
	"github.com/pgmill/pgmill/transport"
)

// ErrUnbalanced means that a rule of [Shop.Audit] is broken.
var ErrUnbalanced = errors.New("the books do not balance")

// booksSQL lays every service's records of an order side by side.
const booksSQL = `
	with lines as (
		select id as order_id, sku, quantity
		from storefront.orders, jsonb_to_recordset(lines) as line (sku text, quantity integer)
	), books as (
		select order_id, accepted, o.status, cause, o.card, o.cents, p.status as payment, charged, reservation, ordered,
			coalesce(shipments, 0) as shipments
		from demo.answers
		full join (select id as order_id, * from storefront.orders) as o using (order_id)
		full join payments.payments as p using (order_id)
		full join (select key as order_id, cents as charged from provider.charges) as c using (order_id)
		full join (select order_id, count(*) as shipments from fulfilment.shipments group by 1) as s using (order_id)
		full join (select order_id, jsonb_object_agg(sku, quantity) as reservation from fulfilment.reservations group by 1) as r using (order_id)
		full join (select order_id, jsonb_object_agg(sku, quantity) as ordered from lines group by 1) as l using (order_id)
	)`

// rules are what must hold. Each query returns what breaks its rule. They say
// "is not true", so that a missing record breaks a rule too.
var rules = []struct{ rule, offenders string }{
	{"every accepted order is confirmed or cancelled", `
		select order_id from books where accepted and status in ('confirmed', 'cancelled') is not true`},
	{"a rolled-back order left nothing anywhere", `
		select order_id from books where accepted is not true
		and (status is not null or payment is not null or charged is not null or reservation is not null or shipments > 0)`},
	{"a confirmed order has exactly one shipment, of what was ordered", `
		select order_id from books where status = 'confirmed' and (shipments = 1 and reservation = ordered) is not true`},
	{"a confirmed order has exactly one charge, of its total", `
		select order_id from books where status = 'confirmed' and (payment = 'captured' and charged = cents) is not true`},
	{"a cancelled order has no shipment, no charge and no stock", `
		select order_id from books where status = 'cancelled' and (shipments > 0 or charged is not null or reservation is not null)`},
	{"a cancelled order states its true cause", `
		select order_id from books where status = 'cancelled' and case cause
			when 'declined' then payment = 'declined' and card = '` + provider.DeclinedCard + `'
			when 'shortage' then payment = 'voided' and ordered ?| array(
				select sku from lines join fulfilment.stock using (sku) group by sku, received having sum(quantity) > received)
		end is not true`},
	{"stock received is stock available plus stock sold", `
		select sku from fulfilment.stock
		where received <> available + (select coalesce(sum((ordered->>sku)::integer), 0) from books where status = 'confirmed')`},
}

// Audit prints each rule with its verdict, and returns [ErrUnbalanced] if any is
// broken. It is for a shop that has come to rest after [Shop.Drill].
func (s *Shop) Audit(ctx context.Context) error {
	var broken []string
	verdict := func(rule string, holds bool, detail string) {
		if holds {
			s.printf("ok       %s\n", rule)
			return
		}
		s.printf("FAILED   %s: %s\n", rule, detail)
		broken = append(broken, rule)
	}
	for _, r := range rules {
		var offenders []string
		if err := s.Pool.QueryRow(ctx, booksSQL+` select array(`+r.offenders+`)`).Scan(&offenders); err != nil {
			return fmt.Errorf("check that %s: %w", r.rule, err)
		}
		verdict(r.rule, len(offenders) == 0, fmt.Sprintf("broken by %d, such as %q", len(offenders), offenders[:min(3, len(offenders))]))
	}
	left, err := s.countLeft(ctx)
	if err != nil {
		return err
	}
	verdict("nothing is left waiting or set aside", left == leftovers{}, fmt.Sprintf("%+v", left))

	if len(broken) > 0 {
		return fmt.Errorf("%w; it is not so that %s", ErrUnbalanced, strings.Join(broken, ", nor that "))
	}
	s.printf("\nThe books balance.\n")
	return nil
}

// leftovers counts outbox rows and intents that are waiting, and all that is set aside.
type leftovers struct{ waiting, parked, kept, deadLetters, unrouted int }

func (s *Shop) countLeft(ctx context.Context) (left leftovers, err error) {
	for _, name := range services {
		if err := errors.Join(s.countInSchema(ctx, name, &left), s.countInTransport(ctx, name, &left)); err != nil {
			return left, fmt.Errorf("count what %s has left: %w", name, err)
		}
	}
	return left, nil
}

func (s *Shop) countInSchema(ctx context.Context, schema string, left *leftovers) error {
	outbox, err := outboxforwarder.NewAdmin(s.Pool, schema)
	if err != nil {
		return err
	}
	store, err := intentstore.NewStore(s.Pool, intentstore.StoreConfig{Schema: schema})
	if err != nil {
		return err
	}
	defer store.Close()
	rows, rowsErr := outbox.Stats(ctx)
	intents, intentsErr := store.Count(ctx, intentstore.Filter{})
	left.waiting += int(rows.Pending) + intents.Open
	left.parked += int(rows.Parked)
	left.kept += intents.Kept
	return errors.Join(rowsErr, intentsErr)
}

func (s *Shop) countInTransport(ctx context.Context, name string, left *leftovers) error {
	config := s.config
	config.Service = name
	t, err := transport.Open(ctx, s.Pool, config, nil)
	if err != nil {
		return err
	}
	defer t.Close()
	dead, deadErr := t.DeadLetters().Count(ctx)
	unrouted, unroutedErr := t.Unrouted().Count(ctx)
	left.deadLetters += dead
	if config.Transport != transport.AMQP {
		left.unrouted = 0 // The services share one shelf.
	}
	left.unrouted += unrouted
	return errors.Join(deadErr, unroutedErr)
}
