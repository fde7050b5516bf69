package main

import (
	"os"
	"regexp"
	"strconv"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/_examples/shop/demo"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/transport"
)

func init() {
	testenv.RegisterChild("shop", func([]string) error {
		main()
		return nil
	})
}

func TestBooksBalanceOnEveryTransport(t *testing.T) {
	t.Parallel()
	for _, name := range transport.Names() {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			shop := testenv.StartChild(t, "shop", "demo", "-transport", name, "-orders", "100")
			for _, line := range []string{"Starting Postgres", "Started", "Placing", "        kill -9"} {
				shop.WaitLine(line)
			}
			assert.Equal(t, "Orders   100 placed: 96 committed, 4 rolled back", shop.WaitLine("Orders"))
			assert.Equal(t, "Ends     89 confirmed, 1 cancelled for a shortage, 4 for a declined card, 2 timed out", shop.WaitLine("Ends"))
			assert.Regexp(t, `89 shipments in \d+ collections, 89 charges`, shop.WaitLine("Effects"))
			assert.Regexp(t, `3 handlers failed once, \d\d events sent twice, 3 processes killed`, shop.WaitLine("Faults"))
			shop.WaitLine("The books balance.")
			require.NoError(t, shop.Wait())
		})
	}
}

func TestServicesNeverOutliveTheDemo(t *testing.T) {
	t.Parallel()
	for _, signal := range []os.Signal{os.Interrupt, os.Kill} {
		t.Run(signal.String(), func(t *testing.T) {
			t.Parallel()
			shop := testenv.StartChild(t, "shop", "demo", "-transport", transport.Local)
			pid, err := strconv.Atoi(regexp.MustCompile(`\d+`).FindString(shop.WaitLine("Started")))
			require.NoError(t, err)
			shop.WaitLine("Placing")
			require.NoError(t, syscall.Kill(pid, 0))
			shop.Signal(signal)
			require.Error(t, shop.Wait(), "a demo that was cut short has not balanced")
			testenv.Eventually(t, "the service to end", func() bool { return syscall.Kill(pid, 0) != nil })
		})
	}
}

// In the demo's plan, order-1 is confirmed, order-6 rolled back, order-11 declined and order-13 never paid.
var frauds = []struct{ name, commit, undo, rule string }{
	{"lost order", `insert into demo.answers values ('lost', true)`, `delete from demo.answers where order_id = 'lost'`, "every accepted order"},
	{
		"stuck order", `update storefront.orders set status = 'placed' where id = 'order-11'`,
		`update storefront.orders set status = 'cancelled' where id = 'order-11'`, "every accepted order",
	},
	{
		"event of a rolled-back order", `insert into payments.payments values ('order-6')`,
		`delete from payments.payments where order_id = 'order-6'`, "a rolled-back order",
	},
	{
		"missing shipment", `update fulfilment.shipments set order_id = 'order-2' where order_id = 'order-1'`,
		`update fulfilment.shipments set order_id = 'order-1'
		where id = (select min(id) from fulfilment.shipments where order_id = 'order-2')`, "exactly one shipment",
	},
	{
		"double charge", `update provider.charges set cents = cents * 2 where key = 'order-1'`,
		`update provider.charges set cents = cents / 2 where key = 'order-1'`, "exactly one charge",
	},
	{
		"charge of a cancelled order", `insert into provider.charges values ('order-11', 100)`,
		`delete from provider.charges where key = 'order-11'`, "no shipment, no charge",
	},
	{
		"false cause", `update storefront.orders set cause = 'shortage' where id = 'order-11'`,
		`update storefront.orders set cause = 'declined' where id = 'order-11'`, "true cause",
	},
	{
		"missing stock", `update fulfilment.stock set available = available - 1 where sku = 'rye'`,
		`update fulfilment.stock set available = available + 1 where sku = 'rye'`, "stock received",
	},
	{
		"timeout that never ran", `update storefront.orders set status = 'placed' where id = 'order-13'`,
		`update storefront.orders set status = 'cancelled' where id = 'order-13'`, "cancelled by its timeout",
	},
	{
		"timeout of an order that would have been paid", `update storefront.orders set card = 'card-good' where id = 'order-13'`,
		`update storefront.orders set card = 'card-unapproved' where id = 'order-13'`, "true cause",
	},
	{
		"forgotten parcel", `insert into fulfilment.shipments (order_id) values ('forgotten')`,
		`delete from fulfilment.shipments where order_id = 'forgotten'`, "collected every parcel",
	},
	{
		"repeated collection", `insert into fulfilment.collections values ('2000-01-01', 0), ('2000-01-01', 0)`,
		`delete from fulfilment.collections where at = '2000-01-01'`, "happened once",
	},
	{
		"miscounted collection", `update fulfilment.collections set parcels = parcels + 1`,
		`update fulfilment.collections set parcels = parcels - 1`, "its own parcels",
	},
	{"unsent event", `select pgmill.publish('payments.forgotten', '{}')`, `delete from pgmill.outbox`, "nothing is left"},
}

func TestAuditFindsEveryKindOfFraud(t *testing.T) {
	t.Parallel()
	shop, _ := open(t, transport.Local)
	require.NoError(t, shop.Drill(t.Context(), demo.MinOrders))
	for _, fraud := range frauds {
		_, err := shop.Pool.Exec(t.Context(), fraud.commit)
		require.NoError(t, err)
		err = shop.Audit(t.Context())
		assert.ErrorIs(t, err, demo.ErrUnbalanced, fraud.name)
		assert.ErrorContains(t, err, fraud.rule, fraud.name)

		_, err = shop.Pool.Exec(t.Context(), fraud.undo)
		require.NoError(t, err)
		require.NoError(t, shop.Audit(t.Context()), fraud.name)
	}
}

func TestDrillFailsIfAnInboxForgetsATimeoutStaysOrAMessageIsDead(t *testing.T) {
	t.Parallel()
	shop, out := open(t, transport.PGMQQueue)
	_, err := shop.Pool.Exec(t.Context(), `
		create function forget() returns trigger language plpgsql as $$
		begin
			delete from pgmill.inbox where consumer = 'fulfilment.ship';
			return null;
		end $$;
		create trigger forget after insert on fulfilment.shipments for each row execute function forget();

		create function repeat() returns trigger language plpgsql as $$
		begin
			insert into pgmill.outbox (service, topic, headers, payload) values (new.service, new.topic, new.headers, new.payload);
			return null;
		end $$;
		create trigger twice after insert on pgmill.outbox for each row
		when (pg_trigger_depth() = 0 and new.topic = 'storefront.order-confirmed' and new.headers->>'aggregateId' = 'order-1')
		execute function repeat();

		create function ignore() returns trigger language plpgsql as $$ begin return null; end $$;
		create trigger stay before delete on pgmill.intent_timers for each row
		when (old.aggregate_id = 'order-2') execute function ignore();

		select pgmill.publish('storefront.order-confirmed', '"no event"')`)
	require.NoError(t, err)

	require.ErrorIs(t, shop.Drill(t.Context(), demo.MinOrders), demo.ErrUnbalanced)
	assert.Contains(t, out.String(), "FAILED   a confirmed order has exactly one shipment")
	assert.Regexp(t, `FAILED   an order's timeout is cancelled .*: 1 still set`, out.String())
	assert.Contains(t, out.String(), "0 waiting, 1 set aside")
	assert.NotContains(t, out.String(), "The books balance")
}
