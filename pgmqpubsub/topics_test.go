package pgmqpubsub_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/pgmqpubsub"
)

func TestTopicsReachEveryBoundQueueOnce(t *testing.T) {
	t.Parallel()
	withTopics(t, func(pool *pgxpool.Pool) {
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
	})
}

func TestUnroutedMessagesAreKeptUntilRoutedAgain(t *testing.T) {
	t.Parallel()
	withTopics(t, func(pool *pgxpool.Pool) {
		admin, all := pgmqpubsub.NewAdmin(pool), pgmqpubsub.Filter{}
		none, err := admin.Unrouted(t.Context(), all)
		require.NoError(t, err)
		assert.Empty(t, none)

		pub := newPublisher(t, pool, pubConfig{Topics: true})
		for i, name := range []string{"placed", "paid", "placed", "unwanted"} {
			require.NoError(t, pub.Publish(name, series(1, 4)[i]))
		}
		require.NoError(t, newPublisher(t, pool, pubConfig{Topics: true, Unrouted: pgmqpubsub.DropUnrouted}).Publish("placed", keyed("dropped", "")))
		require.ErrorIs(t, newPublisher(t, pool, pubConfig{Topics: true, Unrouted: pgmqpubsub.RefuseUnrouted}).Publish("placed", keyed("refused", "")), pgmqpubsub.ErrUnrouted)

		sub := newSubscriber(t, pool, subConfig{Queue: "late", Bindings: []string{"paid", "placed"}})
		require.NoError(t, sub.SubscribeInitialize(""))
		n, err := admin.Reroute(t.Context(), all)
		require.NoError(t, err)
		assert.EqualValues(t, 3, n)
		assert.Equal(t, []string{"0/0", "0/1", "0/2"}, ids(drain(t, sub, "")))

		left, err := admin.Unrouted(t.Context(), all)
		require.NoError(t, err)
		require.Len(t, left, 1)
		assert.Equal(t, []any{"unwanted", pgmqpubsub.Unrouted}, []any{left[0].Topic, left[0].State})
		n, err = admin.DiscardUnrouted(t.Context(), pgmqpubsub.Filter{Topic: "unwanted"})
		require.NoError(t, err)
		assert.EqualValues(t, 1, n)
	})
}

func TestRollingDeployUnbindsOnlyWhatNoInstanceHandles(t *testing.T) {
	t.Parallel()
	withTopics(t, func(pool *pgxpool.Pool) {
		instance := func(bindings ...string) *pgmqpubsub.Subscriber {
			sub := newSubscriber(t, pool, subConfig{Queue: "shop", Bindings: bindings, UnbindAfter: 3 * time.Second})
			subscribe(t, sub, "")
			return sub
		}
		bound := func(want ...string) func() bool {
			return func() bool {
				return slices.Equal(want, scalar[[]string](t, pool, `select array(select pattern from pgmq.topic_bindings order by 1)`))
			}
		}
		old := instance("both", "old")
		instance("both", "new")
		exec(t, pool, `select pgmq.bind_topic('forgotten', 'shop'), pgmq.bind_topic('wild.*', 'shop')`)

		testenv.Eventually(t, "the forgotten name is unbound", bound("both", "new", "old", "wild.*"))
		require.NoError(t, old.Close())
		testenv.Eventually(t, "the old instance's name is unbound", bound("both", "new", "wild.*"))
	})
}

func TestTwoTopicsCannotCompeteForOneQueue(t *testing.T) {
	t.Parallel()
	sub := newSubscriber(t, testenv.Pool(t), subConfig{Queue: "shop"})
	subscribe(t, sub, "placed")
	_, err := sub.Subscribe(t.Context(), "paid")
	assert.ErrorIs(t, err, pgmill.ErrConfig)
}
