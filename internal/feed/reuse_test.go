package feed_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/pgmqpubsub"
)

var waysBack = map[string]string{
	"truncate": `truncate pgmq.q_orders restart identity`,
	"restart":  `delete from pgmq.q_orders; alter table pgmq.q_orders alter msg_id restart`,
	"setval":   `delete from pgmq.q_orders; select setval('pgmq.q_orders_msg_id_seq', 1, false)`,
	"recreate": `select pgmq.drop_queue('orders'); select pgmq.create('orders')`,
}

func TestOutcomeOfAnOldRowLeavesTheNewRowOfItsIDAlone(t *testing.T) {
	t.Parallel()
	for _, ack := range []bool{true, false} {
		url := testenv.URL(t)
		pool := testenv.Connect(t, url)
		exec(t, pool, `select pgmq.create('orders')`)
		send(t, pool, "orders", "held old", "")
		// It never looks again, and so only the fence can protect the new row.
		stale, err := pgmqpubsub.NewSubscriber(pool, pgmqpubsub.SubscriberConfig{PollInterval: time.Hour, Lease: longLease}, nil)
		require.NoError(t, err)
		msgs, err := stale.Subscribe(t.Context(), "orders")
		require.NoError(t, err)
		old := receive(t, msgs)

		exec(t, pool, waysBack["truncate"]+`; insert into pgmq.q_orders (vt, read_ct, message) values (now() + '1 hour', 1, '{}')`)
		const row = `select q::text from pgmq.q_orders q where msg_id = 1`
		before := scalar[string](t, pool, row)
		if ack {
			old.Ack()
		} else {
			old.Nack()
		}
		require.NoError(t, stale.Close())
		assert.Equal(t, before, scalar[string](t, pool, row))
	}
}

func TestBusyReaderFindsRowsWhoseIDsWentBack(t *testing.T) {
	t.Parallel()
	for name, back := range waysBack {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			pool := testenv.Pool(t)
			r := read(t, pool, "orders")
			send(t, pool, "orders", "held old", "k")
			old := receive(t, r.held)
			sendMany(t, pool, 50)
			awaitLeft(t, pool, 1)

			exec(t, pool, back)
			send(t, pool, "orders", "first", "k")
			send(t, pool, "orders", "second", "k")
			awaitLeft(t, pool, 0)
			assert.Equal(t, []string{"first", "second"}, r.ids()[51:])
			receive(t, old.Context().Done())
			old.Ack()
		})
	}
}

func TestRewriteOfTheTableInterruptsNothing(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	r := read(t, pool, "orders")
	send(t, pool, "orders", "held", "k")
	running := receive(t, r.held)
	exec(t, pool, `vacuum full pgmq.q_orders`)
	send(t, pool, "orders", "other", "")
	r.await("other")
	require.NoError(t, running.Context().Err())
	running.Ack()
	awaitLeft(t, pool, 0)
	assert.Equal(t, []string{"held", "other"}, r.ids())
}

func TestMessageHandledBeforeAFailoverIsDeliveredAgainBeforeItsSuccessor(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	primary, url := privateServer(t)
	standby, err := primary.StartStandby(ctx)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, standby.Close()) })
	pool := testenv.Connect(t, url)
	r := read(t, pool, "orders")
	send(t, pool, "orders", "held", "k")
	send(t, pool, "orders", "successor", "k")
	handled := receive(t, r.held)

	// The standby has the claim, but nothing that the handler may have committed,
	// and it will give out again the ids that the reader sees next.
	require.NoError(t, standby.CatchUp(ctx))
	require.NoError(t, standby.Disconnect(ctx))
	sendMany(t, pool, 100)
	awaitLeft(t, pool, 2)
	require.NoError(t, standby.TakeOver(ctx))
	handled.Ack()

	again := receive(t, r.held)
	assert.NotContains(t, r.ids(), "successor")
	again.Ack()
	pool = testenv.Connect(t, url)
	send(t, pool, "orders", "new", "")
	r.await("successor")
	r.await("new")
}

func privateServer(t *testing.T) (server *testenv.Postgres, url string) {
	t.Helper()
	server, err := testenv.StartPrivatePostgres(t.Context())
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, server.Close()) })
	url, err = server.CreateDatabase(t.Context())
	require.NoError(t, err)
	return server, url
}

func TestIdleReaderFindsTheRowsOfAnUnloggedQueueAfterACrash(t *testing.T) {
	t.Parallel()
	server, url := privateServer(t)
	pool := testenv.Connect(t, url)
	exec(t, pool, `select pgmq.create_unlogged('orders')`)
	r := read(t, pool, "orders")
	sendMany(t, pool, 20)
	awaitLeft(t, pool, 0)

	require.NoError(t, server.Crash())
	require.NoError(t, server.Start(t.Context()))
	pool = testenv.Connect(t, url)
	send(t, pool, "orders", "new", "")
	r.await("new")
	awaitLeft(t, pool, 0)
}
