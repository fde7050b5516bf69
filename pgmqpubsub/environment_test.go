package pgmqpubsub_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/pgmqpubsub"
)

// exercise goes through every statement that named queues use and, if config names
// the queue, those of topics.
func exercise(t *testing.T, pool *pgxpool.Pool, config subConfig) {
	t.Helper()
	config.Lease, config.RetryDelay, config.MaxDeliveries, config.ArchiveRetention = 2*time.Second, soon, 2, time.Hour
	handled := make(chan *message.Message, 10)
	consume(t, pool, config, func(msg *message.Message) error {
		switch msg.UUID {
		case "bad":
			return assert.AnError
		case "renewed":
			time.Sleep(config.Lease / 2)
		}
		handled <- msg
		return nil
	})

	pub := newPublisher(t, pool, pubConfig{})
	binary, delayed := keyed("binary", "a"), keyed("delayed", "b")
	binary.Payload = []byte{0, 0xff, '\'', '\\'}
	delayed.Metadata.Set("_watermill_delayed_for", "1ms")
	require.NoError(t, pub.Publish(topic, keyed("bad", "a")))
	require.NoError(t, pub.Publish(topic, binary, keyed("renewed", "a")))
	assert.Equal(t, binary.Payload, receive(t, handled).Payload)
	assert.Equal(t, "renewed", receive(t, handled).UUID)
	require.NoError(t, pgx.BeginFunc(t.Context(), pool, func(tx pgx.Tx) error {
		return pub.Publish(topic, under(pgmill.WithTx(t.Context(), tx), delayed))
	}))
	assert.Equal(t, "delayed", receive(t, handled).UUID)

	// No hint comes with this one.
	waitUntilEmpty(t, pool)
	time.Sleep(200 * time.Millisecond)
	exec(t, pool, `select pgmq.send('orders', '"foreign"'::jsonb)`)
	assert.Equal(t, `"foreign"`, string(receive(t, handled).Payload))

	if config.Queue != "" {
		byTopic := newPublisher(t, pool, pubConfig{Topics: true})
		require.NoError(t, byTopic.Publish("later", keyed("unrouted", "a")))
		bind(t, pool, config.Queue, "later")
		require.NoError(t, byTopic.Publish("later", keyed("routed", "a")))
		require.NoError(t, pgmill.InTx(t.Context(), pool, func(ctx context.Context, _ pgx.Tx) error {
			return byTopic.Publish("later", under(ctx, keyed("joined", "a")))
		}))
		assert.Equal(t, []string{"unrouted", "routed", "joined"}, ids([]*message.Message{receive(t, handled), receive(t, handled), receive(t, handled)}))
	}

	assert.Len(t, deadLetters(t, pool), 1)
	n, err := pgmqpubsub.NewAdmin(pool).DiscardDeadLetters(t.Context(), pgmqpubsub.Filter{Before: time.Now().Add(time.Hour)})
	require.NoError(t, err)
	assert.EqualValues(t, 1, n)
}

func TestEveryQueryMode(t *testing.T) {
	t.Parallel()
	for mode := pgx.QueryExecModeCacheStatement; mode <= pgx.QueryExecModeSimpleProtocol; mode++ {
		t.Run(mode.String(), func(t *testing.T) {
			t.Parallel()
			exercise(t, testenv.Pool(t, func(c *pgxpool.Config) { c.ConnConfig.DefaultQueryExecMode = mode }), subConfig{Queue: topic})
		})
	}
}

func TestEveryWayOfWaking(t *testing.T) {
	t.Parallel()
	for name, config := range map[string]subConfig{"long poll": {LongPollTimeout: time.Second}, "poll": {PollInterval: 10 * soon}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			exercise(t, testenv.Pool(t), config)
		})
	}
}

func TestBehindATransactionPooler(t *testing.T) {
	t.Parallel()
	bouncer, err := testenv.StartPgBouncer(t.Context(), testenv.URL(t))
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, bouncer.Close()) })
	exercise(t, testenv.Connect(t, bouncer.URL(), func(c *pgxpool.Config) { c.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeExec }), subConfig{Queue: topic})
}

func TestPgmqAsAnExtension(t *testing.T) {
	t.Parallel()
	pool := testenv.Connect(t, testenv.ExtensionURL(t))
	exercise(t, pool, subConfig{})
	in, err := pgmqpubsub.NewAdmin(pool).Installation(t.Context())
	require.NoError(t, err)
	assert.Equal(t, pgmqpubsub.Installation{Version: "1.11.1", Topics: true}, in)
}

func TestSerializableAsTheDefaultIsolation(t *testing.T) {
	t.Parallel()
	exercise(t, testenv.Pool(t, func(c *pgxpool.Config) {
		c.ConnConfig.RuntimeParams["default_transaction_isolation"] = "serializable"
	}), subConfig{Queue: topic})
}

// asRole returns a pool for a new role, after the owner has run setUp with %[1]q for the role.
func asRole(t *testing.T, owner *pgxpool.Pool, setUp string) *pgxpool.Pool {
	t.Helper()
	role := "app_" + watermill.NewShortUUID()
	exec(t, owner, fmt.Sprintf(`create role %[1]q; grant usage on schema pgmq to %[1]q; grant select on pgmq.meta to %[1]q;`+setUp, role))
	t.Cleanup(func() {
		_, err := owner.Exec(context.Background(), fmt.Sprintf(`drop owned by %q; drop role %[1]q`, role))
		require.NoError(t, err)
	})
	return testenv.Connect(t, owner.Config().ConnString(), func(c *pgxpool.Config) { c.ConnConfig.RuntimeParams["role"] = role })
}

const (
	ordersGrants = `select pgmq.create('orders'); grant select, insert, update, delete on pgmq.q_orders, pgmq.a_orders to %[1]q;`
	bindGrants   = `do $$ begin if to_regclass('pgmq.topic_bindings') is not null then
		grant select, insert, delete on pgmq.topic_bindings to %[1]q; end if; end $$;`
)

func TestRoleWithOnlyTheDocumentedGrants(t *testing.T) {
	t.Parallel()
	exercise(t, asRole(t, testenv.Pool(t), ordersGrants), subConfig{})
}

func TestRoleWithOnlyTheDocumentedGrantsForTopics(t *testing.T) {
	eitherWay(t, func(t *testing.T, owner *pgxpool.Pool) {
		exercise(t, asRole(t, owner, ordersGrants+bindGrants+`select pgmq.create('unrouted'), pgmq.create('pgmill_subscriptions');
			grant select, insert, delete on pgmq.q_unrouted to %[1]q; grant select, delete on pgmq.a_unrouted to %[1]q;
			grant select, insert, update, delete on pgmq.a_pgmill_subscriptions to %[1]q`), subConfig{Queue: topic})
	})
}

func TestRoleThatCanOnlyCreateQueues(t *testing.T) {
	eitherWay(t, func(t *testing.T, owner *pgxpool.Pool) {
		exercise(t, asRole(t, owner, bindGrants+`grant create on schema pgmq to %[1]q; grant insert on pgmq.meta to %[1]q`), subConfig{Queue: topic})
	})
}

func TestRoleWithoutTheRecordUsesPgmqsTopicsOrIsToldWhatToDo(t *testing.T) {
	t.Parallel()
	owner := withTopics(t)
	pool := asRole(t, owner, ordersGrants+bindGrants)
	sub := bind(t, pool, topic, "placed")
	require.NoError(t, newPublisher(t, pool, pubConfig{Topics: true}).Publish("placed", keyed("1", "")))
	assert.Equal(t, []string{"1"}, queued(t, pool, topic))

	withoutTopics(t, owner)
	assert.ErrorContains(t, sub.SubscribeInitialize(""), "pgmq.create('pgmill_subscriptions')")
}

func TestIdleSubscriptionsShareOneConnection(t *testing.T) {
	t.Parallel()
	url := testenv.URL(t)
	observer := testenv.Connect(t, url)
	sub := newSubscriber(t, testenv.Connect(t, url, func(c *pgxpool.Config) { c.ConnConfig.RuntimeParams["application_name"] = "idler" }), subConfig{})
	var last <-chan *message.Message
	for i := range 20 {
		last = subscribe(t, sub, fmt.Sprint("idle_", i))
	}
	testenv.Eventually(t, "one connection is left", func() bool {
		return scalar[int](t, observer, `select count(*) from pg_stat_activity where datname = current_database() and application_name = 'idler'`) == 1
	})
	exec(t, observer, `select pgmq.send('idle_19', '{}'::jsonb)`)
	receive(t, last).Ack()
}

func TestStartUpCheckSaysWhatToDo(t *testing.T) {
	t.Parallel()
	bare := testenv.Connect(t, testenv.BareURL(t))
	_, err := pgmqpubsub.NewSubscriber(bare, subConfig{}, nil)
	require.ErrorIs(t, err, pgmqpubsub.ErrNotInstalled)
	assert.ErrorContains(t, err, bare.Config().ConnConfig.Database)
	assert.ErrorContains(t, err, "CREATE EXTENSION")
	newPublisher(t, bare, pubConfig{DisableStartupCheck: true})

	// An install is known by its functions, so taking some away makes an older one.
	pool := testenv.Pool(t)
	exec(t, pool, `drop function pgmq.send(text, jsonb, jsonb)`)
	_, err = pgmqpubsub.NewPublisher(pool, pubConfig{}, nil)
	require.ErrorIs(t, err, pgmqpubsub.ErrTooOld)
}

func TestBadConfigNamesItsField(t *testing.T) {
	t.Parallel()
	for field, config := range map[string]pubConfig{
		"Topics": {Queue: "a", Topics: true}, "Queues": {Queues: []string{"Orders"}},
		"Unrouted": {Unrouted: "lose"}, "MaxMessageBytes": {MaxMessageBytes: 1 << 30}, "pool": {},
	} {
		_, err := pgmqpubsub.NewPublisher(nil, config, nil)
		require.ErrorIs(t, err, pgmill.ErrConfig)
		assert.ErrorContains(t, err, field)
	}
	for field, config := range map[string]subConfig{
		"ConsumerGroup": {Queue: "a", ConsumerGroup: "b"}, "Bindings": {Queue: "a", Bindings: []string{"a..*"}}, "Queue": {Queue: "a_pkey"},
		"Lease": {Lease: 30}, "Concurrency": {Concurrency: -1}, "PollInterval": {PollInterval: 1, LongPollTimeout: 1}, "KeyHeader": {KeyHeader: "\x00"},
	} {
		_, err := pgmqpubsub.NewSubscriber(nil, config, nil)
		require.ErrorIs(t, err, pgmill.ErrConfig)
		assert.ErrorContains(t, err, field)
	}
}
