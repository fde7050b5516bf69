package pgmqpubsub_test

import (
	"context"
	"fmt"
	"sync"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/pgmq"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/pgmqpubsub"
)

func sideOf(t *testing.T, pool *pgxpool.Pool) *sidepool.Pool {
	t.Helper()
	side := sidepool.Open(pool)
	t.Cleanup(side.Close)
	return side
}

func faults(t *testing.T, pool *pgxpool.Pool) (problems []string) {
	t.Helper()
	found, err := pgmq.Faults(t.Context(), sideOf(t, pool))
	require.NoError(t, err)
	for _, fault := range found {
		problems = append(problems, fault.Problem)
	}
	return problems
}

func TestUnusableQueueFailsSubscribeWithTheCause(t *testing.T) {
	t.Parallel()
	owner := testenv.Pool(t)
	cases := []struct{ cause, change string }{
		{"row-level security", `alter table pgmq.q_%[1]s enable row level security`},
		{"row-level security", `alter table pgmq.q_%[1]s enable row level security; create policy part on pgmq.q_%[1]s using (msg_id > 5)`},
		{"row-level security", `alter table pgmq.a_%[1]s enable row level security`},
		{"partitioned", `alter table pgmq.q_%[1]s rename to x_%[1]s; create table pgmq.q_%[1]s (like pgmq.x_%[1]s) partition by range (enqueued_at)`},
		{"partitioned", `alter table pgmq.a_%[1]s rename to x_%[1]s; create table pgmq.a_%[1]s (like pgmq.x_%[1]s) partition by range (msg_id)`},
		{"column headers", `alter table pgmq.q_%[1]s drop headers`},
		{"column message", `alter table pgmq.a_%[1]s alter message type text`},
		{"index on msg_id", `alter table pgmq.q_%[1]s drop constraint q_%[1]s_pkey`},
		{`"tenant"`, `alter table pgmq.a_%[1]s add tenant int not null`},
		{"grant select, update, delete", `revoke all on pgmq.q_%[1]s from public`},
	}
	for i, c := range cases {
		exec(t, owner, fmt.Sprintf(`select pgmq.create('%[1]s'); grant all on pgmq.q_%[1]s, pgmq.a_%[1]s to public;`+c.change, fmt.Sprint("odd", i)))
	}
	pool := asRole(t, owner, "")
	sub := newSubscriber(t, pool, subConfig{})
	for i, c := range cases {
		_, err := sub.Subscribe(t.Context(), fmt.Sprint("odd", i))
		require.ErrorIs(t, err, pgmqpubsub.ErrUnusable, c.change)
		assert.ErrorContains(t, err, c.cause)
	}
	assert.Len(t, faults(t, pool), len(cases)-1)
	for _, queue := range []string{"odd0", "odd5", "odd9"} {
		_, err := pgmqpubsub.NewPublisher(pool, pubConfig{Queue: queue}, nil)
		assert.ErrorIs(t, err, pgmqpubsub.ErrUnusable, queue)
	}
}

func TestPolicyThatHidesNothingIsNoObstacle(t *testing.T) {
	t.Parallel()
	exercise(t, asRole(t, testenv.Pool(t), ordersGrants+`alter table pgmq.q_orders enable row level security;
		create policy whole on pgmq.q_orders to %[1]q using (true)`), subConfig{})
}

func TestMetaAndTablesAreBroughtToAgree(t *testing.T) {
	eitherWay(t, func(t *testing.T, pool *pgxpool.Pool) {
		bind(t, pool, "emptied", topic)
		exec(t, pool, `select pgmq.create('unlisted'), pgmq.create('halved'), pgmq.create('unused1'), pgmq.create('unused2');
			drop table pgmq.q_emptied, pgmq.a_emptied, pgmq.a_halved, pgmq.q_unused1, pgmq.a_unused1;
			delete from pgmq.meta where queue_name in ('unlisted', 'unused2')`)
		assert.Len(t, faults(t, pool), 5)

		subs := []*pgmqpubsub.Subscriber{bind(t, pool, "unlisted", topic), bind(t, pool, "halved", topic)}
		require.NoError(t, newPublisher(t, pool, pubConfig{Topics: true}).Publish(topic, keyed("1", "")))
		for _, sub := range append(subs, bind(t, pool, "emptied")) {
			assert.Equal(t, []string{"1"}, ids(drain(t, sub, "")))
		}
		mended, err := pgmq.MendAll(t.Context(), sideOf(t, pool))
		require.NoError(t, err)
		assert.Equal(t, "[unused1 unused2]", fmt.Sprint(mended))
		assert.Empty(t, faults(t, pool))
	})
}

func TestQueuesAreKeptOutOfTheExtension(t *testing.T) {
	t.Parallel()
	pool := testenv.Connect(t, testenv.ExtensionURL(t))
	// As in pgmq 1.5.1, a queue becomes part of the extension, which pg_dump leaves out.
	exec(t, pool, `alter function pgmq.create rename to create_apart;
		create function pgmq.create(name text) returns void language plpgsql as $$ begin
			perform pgmq.create_apart(name);
			execute format('alter extension pgmq add table pgmq.q_%1$s; alter extension pgmq add table pgmq.a_%1$s;
				alter extension pgmq add sequence pgmq.q_%1$s_msg_id_seq', name);
		end $$;
		select pgmq.create('by_hand')`)
	members := func() []string {
		return scalar[[]string](t, pool, `select array(select relname::text from pg_depend join pg_class c on c.oid = objid
			where deptype = 'e' and relname ~ '^[qa]_' order by relname collate "C")`)
	}
	bind(t, pool, "shop", topic)
	require.NoError(t, newPublisher(t, pool, pubConfig{Topics: true}).Publish("unwanted", keyed("1", "")))
	assert.Equal(t, []string{"a_by_hand", "q_by_hand", "q_by_hand_msg_id_seq"}, members())
	assert.Contains(t, fmt.Sprint(faults(t, pool)), `pg_dump leaves out queue "by_hand"`)

	_, err := pgmq.MendAll(t.Context(), sideOf(t, asRole(t, pool, "")))
	require.ErrorContains(t, err, "by_hand")
	_, err = pgmq.MendAll(t.Context(), sideOf(t, pool))
	require.NoError(t, err)
	assert.Empty(t, members())
	assert.Empty(t, faults(t, pool))
}

func TestLargeBodiesAreCompressedWithLZ4WhereTheServerHasIt(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	require.NoError(t, newPublisher(t, pool, pubConfig{}).Publish(topic, message.NewMessage("1", make([]byte, 1<<16))))
	best := scalar[string](t, pool, `select case when 'lz4' = any(enumvals) then 'lz4' else 'pglz' end from pg_settings where name = 'default_toast_compression'`)
	assert.Equal(t, best, scalar[string](t, pool, `select pg_column_compression(message) from pgmq.q_orders`))
}

func TestCorrectedMessageColumnWins(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	const spaced = `{ "b": 1e2, "a": "\u0041" }`
	require.NoError(t, newPublisher(t, pool, pubConfig{}).Publish(topic,
		message.NewMessage("json", []byte(`{"currency":"EURO"}`)), message.NewMessage("broken", []byte(`{"currency":`)), message.NewMessage("untouched", []byte(spaced))))
	exec(t, pool, `update pgmq.q_orders set message = '{"currency": "EUR"}' where msg_id < 3`)
	var payloads []string
	for _, msg := range drain(t, newSubscriber(t, pool, subConfig{}), topic) {
		payloads = append(payloads, string(msg.Payload))
	}
	assert.Equal(t, []string{`{"currency": "EUR"}`, `{"currency": "EUR"}`, spaced}, payloads)
}

func TestEachPublishRunsOnAConnectionPreparedForItsCaller(t *testing.T) {
	t.Parallel()
	type tenant struct{}
	pool := testenv.Pool(t, func(c *pgxpool.Config) {
		c.PrepareConn = func(ctx context.Context, conn *pgx.Conn) (bool, error) {
			name, _ := ctx.Value(tenant{}).(string)
			_, err := conn.Exec(ctx, `select set_config('app.tenant', $1, false)`, name)
			return true, err
		}
	})
	exec(t, pool, `select pgmq.create('orders'); alter table pgmq.q_orders add tenant text default current_setting('app.tenant')`)
	pub := newPublisher(t, pool, pubConfig{})
	var callers sync.WaitGroup
	for _, msg := range series(40, 1) {
		callers.Go(func() {
			assert.NoError(t, pub.Publish(topic, under(context.WithValue(t.Context(), tenant{}, msg.UUID), msg)))
		})
	}
	callers.Wait()
	assert.Equal(t, 40, scalar[int](t, pool, `select count(*) from pgmq.q_orders where tenant = headers->>'messageId'`))
}

func TestPoolFromNew2(t *testing.T) {
	t.Parallel()
	pool, err := pgxpool.New2(t.Context(), testenv.URL(t), pgxpool.Options{})
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	exercise(t, pool, subConfig{Queue: topic})
}

func TestPublisherReplacesReadOnlyConnections(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t, func(c *pgxpool.Config) { c.MaxConns = 1 })
	pub := newPublisher(t, pool, pubConfig{})
	require.NoError(t, pub.Publish(topic, keyed("1", "")))
	exec(t, pool, `set default_transaction_read_only = on`)
	require.ErrorContains(t, pub.Publish(topic, keyed("refused", "")), "read-only")
	require.NoError(t, pub.Publish(topic, keyed("2", "")))
	assert.Equal(t, []string{"1", "2"}, queued(t, pool, topic))
}
