package pgmqpubsub_test

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/pgmq"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/pgmqpubsub"
)

func TestTopicsReachEveryBoundQueueOnce(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	service := newSubscriber(t, pool, subConfig{Queue: "fulfilment", Bindings: []string{"ordering.*", "ordering.placed", "odd topic!"}})
	group := newSubscriber(t, pool, subConfig{ConsumerGroup: "audit"})
	require.NoError(t, service.SubscribeInitialize(""))
	require.NoError(t, group.SubscribeInitialize("#"))

	pub := newPublisher(t, pool, pubConfig{Topics: true})
	delayed := keyed("delayed", "")
	delayed.Metadata.Set("_watermill_delayed_for", "1h")
	require.NoError(t, pub.Publish("ordering.placed", keyed("1", ""), delayed, keyed("2", "")))
	require.NoError(t, pgmill.InTx(t.Context(), pool, func(ctx context.Context, _ pgx.Tx) error {
		return pub.Publish("odd topic!", under(ctx, keyed("3", "")))
	}))
	require.NoError(t, pub.Publish("billing.paid", keyed("4", "")))

	msgs := drain(t, service, "")
	require.Equal(t, []string{"1", "2", "3"}, ids(msgs))
	assert.Equal(t, "odd topic!", pgmqpubsub.Topic(msgs[2]))
	assert.Equal(t, []string{"1", "2", "3", "4"}, ids(drain(t, group, "#")))
}

// withoutTopics makes the database's pgmq one from before topics, and returns
// the upgrade that brings them.
func withoutTopics(t *testing.T, pool *pgxpool.Pool) (upgrade func()) {
	t.Helper()
	exec(t, pool, `drop table if exists pgmq.topic_bindings`)
	return func() {
		exec(t, pool, `create table pgmq.topic_bindings (
			pattern text not null, queue_name text not null references pgmq.meta (queue_name) on delete cascade,
			bound_at timestamptz not null default now(),
			constraint topic_bindings_unique_pattern_queue unique (pattern, queue_name))`)
	}
}

// eitherWay runs a test with the bindings in pgmq's table, and in pgmill's record.
func eitherWay(t *testing.T, test func(t *testing.T, pool *pgxpool.Pool)) {
	t.Parallel()
	t.Run("as installed", func(t *testing.T) {
		t.Parallel()
		test(t, testenv.Pool(t))
	})
	t.Run("without topics", func(t *testing.T) {
		t.Parallel()
		pool := testenv.Pool(t)
		withoutTopics(t, pool)
		test(t, pool)
	})
}

// withTopics returns a database whose pgmq has a table of bindings.
func withTopics(t *testing.T) *pgxpool.Pool {
	t.Helper()
	pool := testenv.Pool(t)
	if !scalar[bool](t, pool, `select to_regclass('pgmq.topic_bindings') is not null`) {
		withoutTopics(t, pool)()
	}
	return pool
}

// bind returns a subscriber whose queue is bound, and which does not read it.
func bind(t *testing.T, pool *pgxpool.Pool, queue string, patterns ...string) *pgmqpubsub.Subscriber {
	t.Helper()
	sub := newSubscriber(t, pool, subConfig{Queue: queue, Bindings: patterns})
	require.NoError(t, sub.SubscribeInitialize(""))
	return sub
}

func queued(t *testing.T, pool *pgxpool.Pool, queue string) []string {
	t.Helper()
	return scalar[[]string](t, pool, `select array(select headers->>'messageId' from pgmq.q_`+queue+` order by msg_id)`)
}

func awaitBindings(t *testing.T, pool *pgxpool.Pool, queue string, want ...string) {
	t.Helper()
	side := sidepool.Open(pool)
	defer side.Close()
	testenv.Eventually(t, fmt.Sprint("the bindings are ", want), func() bool {
		routes, err := pgmq.ReadRoutes(t.Context(), side)
		require.NoError(t, err)
		var patterns []string
		for _, b := range routes.Bindings {
			if b.Queue.String() == queue {
				patterns = append(patterns, b.Pattern)
			}
		}
		return slices.Equal(want, patterns)
	})
}

func begin(t *testing.T, pool *pgxpool.Pool, isolation pgx.TxIsoLevel) (context.Context, pgx.Tx) {
	t.Helper()
	tx, err := pool.BeginTx(t.Context(), pgx.TxOptions{IsoLevel: isolation})
	require.NoError(t, err)
	t.Cleanup(func() { _ = tx.Rollback(context.Background()) })
	return pgmill.WithTx(t.Context(), tx), tx
}

func TestPatternsMatchAsPgmqsDo(t *testing.T) {
	eitherWay(t, func(t *testing.T, pool *pgxpool.Pool) {
		bind(t, pool, "tail", "a.#")
		bind(t, pool, "segment", "a.*")
		bind(t, pool, "inside", "a*")
		pub := newPublisher(t, pool, pubConfig{Topics: true})
		for _, name := range []string{"a", "ab", "a.b", "a.b.c", "axb", "b.a.b"} {
			require.NoError(t, pub.Publish(name, keyed(name, "")))
		}
		assert.Equal(t, []string{"a.b", "a.b.c"}, queued(t, pool, "tail"))
		assert.Equal(t, []string{"a.b"}, queued(t, pool, "segment"))
		assert.Equal(t, []string{"ab", "axb"}, queued(t, pool, "inside"))
		assert.Equal(t, []string{"a", "b.a.b"}, queued(t, pool, "unrouted"))
	})
}

func TestUnroutedMessagesGoOnToTheirFirstSubscriber(t *testing.T) {
	eitherWay(t, func(t *testing.T, pool *pgxpool.Pool) {
		pub := newPublisher(t, pool, pubConfig{Topics: true})
		for i, name := range []string{"placed", "paid", "placed", "unwanted"} {
			require.NoError(t, pub.Publish(name, series(1, 4)[i]))
		}
		delayed := keyed("delayed", "")
		delayed.Metadata.Set("_watermill_delayed_for", "1h")
		require.NoError(t, pub.Publish("paid", delayed))
		dropping := newPublisher(t, pool, pubConfig{Topics: true, Unrouted: pgmqpubsub.DropUnrouted})
		refusing := newPublisher(t, pool, pubConfig{Topics: true, Unrouted: pgmqpubsub.RefuseUnrouted})
		require.NoError(t, dropping.Publish("placed", keyed("dropped", "")))
		require.ErrorIs(t, refusing.Publish("placed", keyed("refused", "")), pgmqpubsub.ErrUnrouted)

		sub := bind(t, pool, "late", "paid", "placed")
		require.NoError(t, dropping.Publish("placed", keyed("not dropped", "0")))
		require.NoError(t, refusing.Publish("placed", keyed("not refused", "0")))
		msgs := drain(t, sub, "")
		require.Equal(t, []string{"0/0", "0/1", "0/2", "not dropped", "not refused"}, ids(msgs))
		assert.Equal(t, "paid", pgmqpubsub.Topic(msgs[1]))
		assert.Equal(t, []string{"delayed"}, queued(t, pool, "late"))
		assert.Equal(t, []string{"0/3"}, queued(t, pool, "unrouted"))
	})
}

func TestLargeUnroutedBacklogKeepsItsOrder(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	pub, msgs := newPublisher(t, pool, pubConfig{Topics: true}), series(1, 4500)
	for i, part := range slices.Collect(slices.Chunk(msgs, 500)) {
		require.NoError(t, pub.Publish([]string{"placed", "paid"}[i%2], part...))
	}
	bind(t, pool, "late", "p*")
	assert.Equal(t, ids(msgs), queued(t, pool, "late"))
}

func TestMessageThatCommitsAfterTheBindingStaysAhead(t *testing.T) {
	eitherWay(t, func(t *testing.T, pool *pgxpool.Pool) {
		slow, other := newPublisher(t, pool, pubConfig{Topics: true}), newPublisher(t, pool, pubConfig{Topics: true})
		ctx, tx := begin(t, pool, pgx.ReadCommitted)
		require.NoError(t, slow.Publish("placed", under(ctx, keyed("1", "a"))))
		bind(t, pool, "late", "placed", "paid")
		require.NoError(t, other.Publish("paid", keyed("other key", "b")))
		require.NoError(t, slow.Publish("paid", under(ctx, keyed("2", "a"))))
		require.NoError(t, tx.Commit(ctx))
		require.NoError(t, other.Publish("paid", keyed("3", "a")))
		assert.Equal(t, []string{"other key", "1", "2", "3"}, queued(t, pool, "late"))
	})
}

func TestMessageThatCommitsAfterTheBindingNeedsNoOtherToFollow(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	ctx, tx := begin(t, pool, pgx.ReadCommitted)
	require.NoError(t, newPublisher(t, pool, pubConfig{Topics: true}).Publish(topic, under(ctx, keyed("1", "a"))))
	msgs := subscribe(t, newSubscriber(t, pool, subConfig{ConsumerGroup: "late"}), topic)
	require.NoError(t, tx.Commit(ctx))
	receive(t, msgs).Ack()
}

func TestOpenTransactionNoticesTheFirstBindingEver(t *testing.T) {
	eitherWay(t, func(t *testing.T, pool *pgxpool.Pool) {
		pub := newPublisher(t, pool, pubConfig{Topics: true, Unrouted: pgmqpubsub.RefuseUnrouted})
		ctx, tx := begin(t, pool, pgx.ReadCommitted)
		require.ErrorIs(t, pub.Publish(topic, under(ctx, keyed("1", ""))), pgmqpubsub.ErrUnrouted)
		bind(t, pool, "late", topic)
		require.NoError(t, pub.Publish(topic, under(ctx, keyed("2", ""))))
		require.NoError(t, tx.Commit(ctx))
		assert.Equal(t, []string{"2"}, queued(t, pool, "late"))
	})
}

func TestBindingsThatNeverRestDoNotHoldUpAPublish(t *testing.T) {
	t.Parallel()
	owner := withTopics(t)
	bind(t, owner, "shop", topic)
	pool := testenv.Connect(t, owner.Config().ConnString(), func(c *pgxpool.Config) {
		c.PrepareConn = func(ctx context.Context, _ *pgx.Conn) (bool, error) {
			_, err := owner.Exec(ctx, `insert into pgmq.topic_bindings values (gen_random_uuid(), 'shop')`)
			return true, err
		}
	})
	pub := newPublisher(t, pool, pubConfig{Topics: true})
	require.NoError(t, pub.Publish(topic, keyed("1", "")))
	require.NoError(t, pub.Publish("unwanted", keyed("2", "")))
	assert.Equal(t, [][]string{{"1"}, {"2"}}, [][]string{queued(t, owner, "shop"), queued(t, owner, "unrouted")})
}

func TestOldSnapshotStillReachesANewBinding(t *testing.T) {
	eitherWay(t, func(t *testing.T, pool *pgxpool.Pool) {
		bind(t, pool, "early", topic)
		pub := newPublisher(t, pool, pubConfig{Topics: true})
		ctx, tx := begin(t, pool, pgx.RepeatableRead)
		require.NoError(t, pub.Publish(topic, under(ctx, keyed("1", "a"))))
		bind(t, pool, "late", topic)
		require.NoError(t, pub.Publish(topic, under(ctx, keyed("2", "a"))))
		require.NoError(t, tx.Commit(ctx))
		assert.Equal(t, []string{"1", "2"}, queued(t, pool, "early"))
		assert.Equal(t, []string{"2"}, queued(t, pool, "late"))
	})
}

func TestPublishesThatRaceTheBindingKeepTheirOrder(t *testing.T) {
	eitherWay(t, func(t *testing.T, pool *pgxpool.Pool) {
		const keys = 3
		pubs := []*pgmqpubsub.Publisher{newPublisher(t, pool, pubConfig{Topics: true}), newPublisher(t, pool, pubConfig{Topics: true})}
		var started, running sync.WaitGroup
		var bound atomic.Bool
		sent := make([][]string, keys)
		for key := range keys {
			started.Add(1)
			running.Go(func() {
				for n, after := 0, 0; after < 5; n++ {
					msg := keyed(fmt.Sprintf("%d/%d", key, n), fmt.Sprint(key))
					if n%3 == 0 {
						assert.NoError(t, pgmill.InTx(t.Context(), pool, func(ctx context.Context, _ pgx.Tx) error {
							return pubs[n%2].Publish(topic, under(ctx, msg))
						}))
					} else {
						assert.NoError(t, pubs[n%2].Publish(topic, msg))
					}
					if sent[key] = append(sent[key], msg.UUID); n == 5 {
						started.Done()
					}
					if bound.Load() {
						after++
					}
				}
			})
		}
		started.Wait()
		err := newSubscriber(t, pool, subConfig{Queue: "late", Bindings: []string{topic}}).SubscribeInitialize("")
		bound.Store(true)
		running.Wait()
		require.NoError(t, err)
		got := make([][]string, keys)
		for _, id := range queued(t, pool, "late") {
			got[id[0]-'0'] = append(got[id[0]-'0'], id)
		}
		assert.Equal(t, sent, got)
	})
}

func TestDroppedQueueTakesItsBindingsAlong(t *testing.T) {
	eitherWay(t, func(t *testing.T, pool *pgxpool.Pool) {
		for _, queue := range []string{"stays", "first", "second"} {
			bind(t, pool, queue, topic)
		}
		pub := newPublisher(t, pool, pubConfig{Topics: true})
		require.NoError(t, pub.Publish(topic, keyed("1", "")))
		exec(t, pool, `select pgmq.drop_queue('first')`)
		require.NoError(t, pub.Publish(topic, keyed("2", "")))
		exec(t, pool, `select pgmq.drop_queue('second')`)
		require.NoError(t, pgmill.InTx(t.Context(), pool, func(ctx context.Context, _ pgx.Tx) error {
			return pub.Publish(topic, under(ctx, keyed("3", "")))
		}))
		bind(t, pool, "first", "other")
		require.NoError(t, pub.Publish(topic, keyed("4", "")))
		assert.Equal(t, []string{"1", "2", "3", "4"}, queued(t, pool, "stays"))
		assert.Empty(t, queued(t, pool, "first"))
		assert.False(t, scalar[bool](t, pool, `select exists (select from pgmq.meta where queue_name = 'second')`))
	})
}

func TestUpgradingPgmqKeepsTheBindings(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	upgrade := withoutTopics(t, pool)
	bind(t, pool, "stopped", "orders", "wild.*")
	pub := newPublisher(t, pool, pubConfig{Topics: true})
	require.NoError(t, pub.Publish(topic, keyed("1", "")))
	subscribe(t, newSubscriber(t, pool, subConfig{Queue: "running", Bindings: []string{"other"}}), "")

	upgrade()
	exec(t, pool, `select pgmq.create('by_hand'); insert into pgmq.topic_bindings values ('orders', 'by_hand')`)
	require.NoError(t, pub.Publish(topic, keyed("2", "")))
	testenv.Eventually(t, "other clients see the bindings", func() bool {
		return scalar[int](t, pool, `select count(*) from pgmq.topic_bindings`) == 4
	})
	require.NoError(t, pub.Publish(topic, keyed("3", "")))
	exec(t, pool, `delete from pgmq.topic_bindings where queue_name = 'stopped'`)
	require.NoError(t, pub.Publish(topic, keyed("4", "")))
	assert.Equal(t, []string{"1", "2", "3"}, queued(t, pool, "stopped"))
	assert.Equal(t, []string{"2", "3", "4"}, queued(t, pool, "by_hand"))
}

func instance(t *testing.T, pool *pgxpool.Pool, bindings ...string) *pgmqpubsub.Subscriber {
	t.Helper()
	sub := newSubscriber(t, pool, subConfig{Queue: "shop", Bindings: bindings, UnbindAfter: 3 * time.Second})
	subscribe(t, sub, "")
	return sub
}

func TestRollingDeployUnbindsOnlyWhatNoInstanceHandles(t *testing.T) {
	eitherWay(t, func(t *testing.T, pool *pgxpool.Pool) {
		bind(t, pool, "shop", "forgotten", "wild.*")
		delayed := keyed("routed", "")
		delayed.Metadata.Set("_watermill_delayed_for", "1h")
		require.NoError(t, newPublisher(t, pool, pubConfig{Topics: true}).Publish("forgotten", delayed))
		old := instance(t, pool, "both", "old")
		instance(t, pool, "both", "new")
		awaitBindings(t, pool, "shop", "both", "new", "old", "wild.*")
		require.NoError(t, old.Close())
		awaitBindings(t, pool, "shop", "both", "new", "wild.*")
		assert.Equal(t, []string{"routed"}, queued(t, pool, "shop"))
	})
}

func TestOnlyWhatPgmillBoundIsUnboundAlsoUnderAPublication(t *testing.T) {
	t.Parallel()
	pool := withTopics(t)
	exec(t, pool, `create publication everything for all tables`)
	exec(t, pool, `select pgmq.create('shop');
		insert into pgmq.topic_bindings values ('by-hand', 'shop', now() - interval '1 day'), ('also-listed', 'shop', now())`)
	require.NoError(t, newSubscriber(t, pool, subConfig{ConsumerGroup: "audit"}).SubscribeInitialize(topic))
	bind(t, pool, "shop", "also-listed", "dropped")
	instance(t, pool, "kept")
	awaitBindings(t, pool, "shop", "also-listed", "by-hand", "kept")
}

func TestTwoTopicsCannotCompeteForOneQueue(t *testing.T) {
	t.Parallel()
	sub := newSubscriber(t, testenv.Pool(t), subConfig{Queue: "shop"})
	subscribe(t, sub, "placed")
	_, err := sub.Subscribe(t.Context(), "paid")
	assert.ErrorIs(t, err, pgmill.ErrConfig)
}
