package feed_test

import (
	"fmt"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/outboxforwarder"
)

// obstacles each keep the first row of the orders queue from being changed, until removed.
var obstacles = map[string]func(*testing.T, *pgxpool.Pool) (remove func()){
	"lock": func(t *testing.T, pool *pgxpool.Pool) func() {
		return hold(t, pool, `select from pgmq.q_orders where msg_id = 1 for update`)
	},
	"refus": func(t *testing.T, pool *pgxpool.Pool) func() {
		exec(t, pool, `create function refuse() returns trigger language plpgsql as $$ begin raise 'refused'; end $$;
			create trigger refuse before update or delete on pgmq.q_orders for each row when (old.msg_id = 1) execute function refuse()`)
		return func() { exec(t, pool, `drop trigger refuse on pgmq.q_orders`) }
	},
}

func TestRowThatCannotBeAckedHoldsOnlyItsKey(t *testing.T) {
	t.Parallel()
	for cause, obstruct := range obstacles {
		t.Run(cause, func(t *testing.T) {
			t.Parallel()
			pool := testenv.Pool(t)
			r := read(t, pool, "orders")
			send(t, pool, "orders", "held", "k")
			first := receive(t, r.held)
			send(t, pool, "orders", "successor", "k")
			remove := obstruct(t, pool)

			sendMany(t, pool, 500)
			first.Ack()
			r.awaitLog(cause)
			sendMany(t, pool, 500)
			await(t, pool, `(select max(msg_id) from pgmq.q_orders) = 2`)
			remove()
			awaitLeft(t, pool, 0)
			assert.Len(t, r.ids(), 1002)
		})
	}
}

func TestRowThatCannotBeClaimedHoldsOnlyItsKey(t *testing.T) {
	t.Parallel()
	for cause, obstruct := range obstacles {
		t.Run(cause, func(t *testing.T) {
			t.Parallel()
			pool := testenv.Pool(t)
			exec(t, pool, `select pgmq.create('orders')`)
			send(t, pool, "orders", "first", "k")
			send(t, pool, "orders", "successor", "k")
			sendMany(t, pool, 200)
			remove := obstruct(t, pool)

			r := read(t, pool, "orders")
			awaitLeft(t, pool, 2)
			r.awaitLog(cause)
			remove()
			awaitLeft(t, pool, 0)
			assert.Equal(t, []string{"first", "successor"}, r.ids()[200:])
		})
	}
}

func TestLockedOutboxRowDoesNotStopDestinationsThatShareTheRows(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	require.NoError(t, pgmill.Migrate(t.Context(), pool))
	exec(t, pool, `select pgmill.publish('t', '{}') from generate_series(1, 50)`)
	release := hold(t, pool, `select from pgmill.outbox where id = 1 for update`)
	var sink message.Publisher = gochannel.NewGoChannel(gochannel.Config{}, nil)
	forwarder, err := outboxforwarder.NewForwarder(pool, outboxforwarder.Config{
		Destinations: []outboxforwarder.Destination{{Name: "a", Publisher: sink}, {Name: "b", Publisher: sink}},
	}, testenv.Logger(t))
	require.NoError(t, err)
	ended := make(chan error)
	go func() { ended <- forwarder.Run(t.Context()) }()

	await(t, pool, `(select count(*) from pgmill.outbox) = 1`)
	release()
	await(t, pool, `(select count(*) from pgmill.outbox) = 0`)
	require.NoError(t, forwarder.Close())
	require.NoError(t, <-ended)
}

func TestLockedTablesDoNotHoldUpAnotherQueue(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	r := read(t, pool, "orders", "a", "b", "c", "d", "e")
	release := hold(t, pool, `lock pgmq.q_a, pgmq.q_b, pgmq.q_c, pgmq.q_d, pgmq.q_e`)
	// All five wait at once, which is more than the side pool usually has connections for.
	await(t, pool, `(select count(distinct relation) from pg_locks l join pg_database d on d.oid = l.database
		where not granted and datname = current_database()) = 5`)
	for i := range 3 {
		send(t, pool, "orders", fmt.Sprint(i), "")
		r.await(fmt.Sprint(i))
	}
	release()
	send(t, pool, "a", "after", "")
	r.await("after")
}

func TestRowLevelSecurityIsReportedUnlessItAllowsEveryRow(t *testing.T) {
	t.Parallel()
	const allow = `create policy allow on pgmq.q_orders using (true)`
	for name, policies := range map[string]string{
		"none":        `select`,
		"some rows":   `create policy few on pgmq.q_orders using (msg_id < 0)`,
		"select only": `create policy few on pgmq.q_orders for select using (true)`,
		"restricted":  `create policy wide on pgmq.q_orders using (true); create policy few on pgmq.q_orders as restrictive using (msg_id < 0)`,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			url := testenv.URL(t)
			owner := testenv.Connect(t, url)
			exec(t, owner, `select pgmq.create('orders')`)
			r := read(t, asNewRole(t, url, ""), "orders")
			send(t, owner, "orders", "before", "")
			awaitLeft(t, owner, 0)

			exec(t, owner, `alter table pgmq.q_orders enable row level security; `+policies)
			send(t, owner, "orders", "hidden", "")
			r.awaitLog("row-level security")
			exec(t, owner, `drop policy if exists few on pgmq.q_orders; `+allow)
			awaitLeft(t, owner, 0)
		})
	}
}
