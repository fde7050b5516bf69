package demo

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/pgmill/pgmill/_examples/shop/contracts"
	"github.com/pgmill/pgmill/_examples/shop/provider"
	"github.com/pgmill/pgmill/admin"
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
		full join (select key as order_id, cents as charged from provider.charges where cents is not null) as c using (order_id)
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
			when 'unpaid' then payment = 'voided' and card = '` + provider.UnapprovedCard + `'
			when 'shortage' then payment = 'voided' and ordered ?| array(
				select sku from lines join fulfilment.stock using (sku) group by sku, received having sum(quantity) > received)
		end is not true`},
	{"an order that is never paid is cancelled by its timeout", `
		select order_id from books where card = '` + provider.UnapprovedCard + `' and (status = 'cancelled' and cause = 'unpaid') is not true`},
	{"the courier has collected every parcel", `
		select order_id from fulfilment.shipments where collected_at in (select at from fulfilment.collections) is not true`},
	{"each of the courier's collections happened once, with its own parcels", `
		select at::text from fulfilment.collections
		left join (select collected_at as at, count(*) as collected from fulfilment.shipments group by 1) as s using (at)
		group by at, collected having count(*) > 1 or sum(parcels) <> coalesce(collected, 0)`},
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
	verdict("an order's timeout is cancelled when its payment arrives, or it fails", left.timers == 0, fmt.Sprintf("%d still set", left.timers))
	verdict("nothing is left waiting or set aside", left.waiting+left.setAside == 0, fmt.Sprintf("%d waiting, %d set aside", left.waiting, left.setAside))

	if len(broken) > 0 {
		return fmt.Errorf("%w; it is not so that %s", ErrUnbalanced, strings.Join(broken, ", nor that "))
	}
	s.printf("\nThe books balance.\n")
	return nil
}

// leftovers counts the messages in the outbox, the queues and the intent store.
type leftovers struct{ waiting, timers, setAside int }

func (s *Shop) countLeft(ctx context.Context) (left leftovers, err error) {
	recurring := contracts.All.Name(contracts.CollectParcels{})
	for entry, err := range s.Admin.All(ctx, admin.Filter{}) {
		switch {
		case err != nil:
			return left, fmt.Errorf("count what is left: %w", err)
		case entry.State.SetAside():
			left.setAside++
		case entry.State == admin.Scheduled:
			left.timers++
		case entry.Topic != recurring: // There is always a next one.
			left.waiting++
		}
	}
	return left, nil
}
