package pgmqpubsub_test

import (
	"context"
	"errors"
	"strconv"
	"sync"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/pgmqpubsub"
)

func TestPublishCommitsAndRollsBackWithTheTransaction(t *testing.T) {
	t.Parallel()
	// The transaction holds the only connection, and the queue is yet to be made.
	pool := testenv.Pool(t, func(c *pgxpool.Config) { c.MaxConns = 1 })
	db := stdlib.OpenDBFromPool(pool)
	t.Cleanup(func() { require.NoError(t, db.Close()) })

	for _, commit := range []bool{false, true} {
		id := strconv.FormatBool(commit)
		_ = pgmill.InTx(t.Context(), pool, func(ctx context.Context, _ pgx.Tx) error {
			// A second publisher must not hang on the first one's open insert.
			for range 2 {
				require.NoError(t, newPublisher(t, pool, pubConfig{}).Publish(topic, under(ctx, keyed("pgx "+id, ""))))
			}
			if !commit {
				return errors.New("changed my mind")
			}
			return nil
		})

		tx, err := db.BeginTx(t.Context(), nil)
		require.NoError(t, err)
		ctx := pgmill.WithSQLTx(t.Context(), tx)
		require.NoError(t, newPublisher(t, pool, pubConfig{}).Publish(topic, under(ctx, keyed("sql "+id, "")), under(ctx, keyed("sql "+id, ""))))
		if commit {
			require.NoError(t, tx.Commit())
		} else {
			require.NoError(t, tx.Rollback())
		}
	}
	assert.Equal(t, []string{"pgx true", "pgx true", "sql true", "sql true"}, ids(drain(t, newSubscriber(t, pool, subConfig{}), topic)))
}

func TestTransactionOnAnotherDatabaseIsNeverJoined(t *testing.T) {
	t.Parallel()
	url := testenv.URL(t)
	queues, business := testenv.Connect(t, url), testenv.Pool(t)
	exec(t, business, `select pgmq.create('orders')`)
	pub := newPublisher(t, queues, pubConfig{})

	require.NoError(t, pgmill.InTx(t.Context(), business, func(ctx context.Context, _ pgx.Tx) error {
		require.ErrorIs(t, pub.Publish(topic, under(ctx, keyed("refused", ""))), pgmill.ErrOtherDatabase)
		return pub.Publish(topic, under(pgmill.WithoutTx(ctx), keyed("independent", "")))
	}))
	require.NoError(t, pgmill.InTx(t.Context(), testenv.Connect(t, url), func(ctx context.Context, _ pgx.Tx) error {
		require.ErrorIs(t, pub.Publish(topic, under(ctx, keyed("mixed", "")), keyed("contexts", "")), pgmill.ErrConfig)
		return pub.Publish(topic, under(ctx, keyed("other pool", "")))
	}))
	assert.Equal(t, []string{"independent", "other pool"}, ids(drain(t, newSubscriber(t, queues, subConfig{}), topic)))
	assert.Zero(t, scalar[int](t, business, `select count(*) from pgmq.q_orders`))
}

func TestRefusedInputLeavesTheTransactionUsable(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	pub := newPublisher(t, pool, pubConfig{MaxMessageBytes: 100})
	strict := newPublisher(t, pool, pubConfig{DisableQueueCreation: true})

	require.NoError(t, pgmill.InTx(t.Context(), pool, func(ctx context.Context, _ pgx.Tx) error {
		large, badDelay := keyed("large", ""), keyed("bad delay", "")
		large.Payload = make([]byte, 100)
		badDelay.Metadata.Set("_watermill_delayed_until", "tomorrow")
		require.ErrorIs(t, pub.Publish(topic, under(ctx, keyed("with large", "")), under(ctx, large)), pgmill.ErrTooLarge)
		require.ErrorContains(t, pub.Publish(topic, under(ctx, badDelay)), "_watermill_delayed_until")
		require.ErrorIs(t, strict.Publish("absent", under(ctx, keyed("1", ""))), pgmqpubsub.ErrQueueMissing)
		return pub.Publish(topic, under(ctx, keyed("fine", "")))
	}))
	assert.Equal(t, []string{"fine"}, ids(drain(t, newSubscriber(t, pool, subConfig{}), topic)))

	require.NoError(t, pub.Close())
	assert.ErrorIs(t, pub.Publish(topic, keyed("late", "")), pgmill.ErrClosed)
}

func TestRoutingToNamedQueues(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	byKey := func(_ string, msg *message.Message) ([]string, error) {
		if key := msg.Metadata.Get("aggregateId"); key != "" {
			return []string{key, key}, nil
		}
		return nil, nil
	}
	require.NoError(t, newPublisher(t, pool, pubConfig{Queue: "a"}).Publish("first", keyed("1", "")))
	require.NoError(t, newPublisher(t, pool, pubConfig{Queues: []string{"a", "b"}}).Publish("second", keyed("2", "")))
	chooser := newPublisher(t, pool, pubConfig{QueuesFor: byKey})
	require.NoError(t, chooser.Publish("third", keyed("3", "b"), keyed("4", "a"), keyed("5", "b")))
	require.ErrorContains(t, chooser.Publish("third", keyed("6", "a"), keyed("7", "")), "named no queue")
	require.ErrorIs(t, chooser.Publish("third", keyed("8", `a"; drop table x; --`)), pgmill.ErrConfig)

	a := drain(t, newSubscriber(t, pool, subConfig{Queue: "a"}), "")
	assert.Equal(t, []string{"1", "2", "4"}, ids(a))
	assert.Equal(t, "second", pgmqpubsub.Topic(a[1]))
	assert.Equal(t, []string{"2", "3", "5"}, ids(drain(t, newSubscriber(t, pool, subConfig{Queue: "b"}), "")))
}

func TestPublishReachesAllQueuesOrNone(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	exec(t, pool, `select pgmq.create('a'), pgmq.create('b')`)
	exec(t, pool, `alter table pgmq.q_b add check (false)`)
	require.Error(t, newPublisher(t, pool, pubConfig{Queues: []string{"a", "b"}}).Publish(topic, keyed("1", "")))
	assert.Zero(t, scalar[int](t, pool, `select count(*) from pgmq.q_a`))
}

func TestAwkwardTopicsStayApart(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	pub, sub := newPublisher(t, pool, pubConfig{}), newSubscriber(t, pool, subConfig{})
	long := "a-very-long-topic-name-that-is-well-past-the-limit-of-pgmq-"
	topics := []string{
		"orders", "Orders", "orders_pkey", "orders_vt_idx", "orders.placed", "orders_placed", "orders-placed", "", "unrouted",
		long + "1", long + "2", "заказы", "'; drop table pgmq.meta; --", "a\x00b", "\xff", pgmqpubsub.QueueName("Orders"),
	}
	for i, name := range topics {
		require.NoError(t, pub.Publish(name, keyed(strconv.Itoa(i), "")))
	}
	for i, name := range topics {
		msgs := drain(t, sub, name)
		require.Equal(t, []string{strconv.Itoa(i)}, ids(msgs), "topic %q", name)
		assert.Equal(t, name, pgmqpubsub.Topic(msgs[0]))
	}
}

func TestGatheredCallersDoNotFailEachOther(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	pub := newPublisher(t, pool, pubConfig{})
	require.NoError(t, pub.Publish(topic, keyed("first", "")))
	exec(t, pool, `alter table pgmq.q_orders add check (headers->>'aggregateId' <> 'bad')`)

	// The lock makes the calls pile up.
	lock, err := pool.Begin(t.Context())
	require.NoError(t, err)
	_, err = lock.Exec(t.Context(), `lock pgmq.q_orders`)
	require.NoError(t, err)
	var callers sync.WaitGroup
	for i := range 100 {
		callers.Go(func() {
			if i%10 == 0 {
				assert.Error(t, pub.Publish(topic, keyed("refused", "bad")))
			} else {
				assert.NoError(t, pub.Publish(topic, keyed("good", "")))
			}
		})
	}
	testenv.Eventually(t, "both lanes wait for the lock", func() bool {
		return scalar[int](t, pool, `select count(*) from pg_stat_activity where datname = current_database() and wait_event_type = 'Lock'`) == 2
	})
	impatient, cancel := context.WithTimeout(t.Context(), 20*soon)
	defer cancel()
	require.ErrorIs(t, pub.Publish(topic, under(impatient, keyed("cancelled", ""))), context.DeadlineExceeded)
	require.NoError(t, lock.Commit(t.Context()))
	callers.Wait()

	assert.Equal(t, 91, scalar[int](t, pool, `select count(*) from pgmq.q_orders`))
	assert.Less(t, scalar[int](t, pool, `select count(distinct xmin::text) from pgmq.q_orders`), 80, "calls share transactions")
}

func TestManyInstancesCreateOneQueueAtOnce(t *testing.T) {
	t.Parallel()
	url := testenv.URL(t)
	var instances sync.WaitGroup
	for range 8 {
		pub := newPublisher(t, testenv.Connect(t, url), pubConfig{})
		instances.Go(func() { assert.NoError(t, pub.Publish(topic, keyed("1", ""))) })
	}
	instances.Wait()
	assert.Equal(t, 8, scalar[int](t, testenv.Connect(t, url), `select queue_length from pgmq.metrics('orders')`))
}
