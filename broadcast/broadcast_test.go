package broadcast

import (
	"bytes"
	"context"
	"errors"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func database(t *testing.T) *pgxpool.Pool {
	t.Helper()
	pool := testenv.Connect(t, testenv.BareURL(t))
	require.NoError(t, pgmill.Migrate(t.Context(), pool))
	return pool
}

func open(t *testing.T, pool *pgxpool.Pool, config Config) *PubSub {
	t.Helper()
	p, err := New(pool, config, testenv.Logger(t))
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, p.Close()) })
	return p
}

func subscribe(t *testing.T, p *PubSub, topic string) <-chan *message.Message {
	t.Helper()
	messages, err := p.Subscribe(t.Context(), topic)
	require.NoError(t, err)
	return messages
}

func publish(ctx context.Context, t *testing.T, p *PubSub, topic string, ids ...string) {
	t.Helper()
	var msgs []*message.Message
	for _, id := range ids {
		msgs = append(msgs, message.NewMessageWithContext(ctx, id, nil))
	}
	require.NoError(t, p.Publish(topic, msgs...))
}

func receive(t *testing.T, messages <-chan *message.Message) *message.Message {
	t.Helper()
	select {
	case msg, ok := <-messages:
		require.True(t, ok, "the subscription has ended")
		return msg
	case <-time.After(time.Minute):
		require.FailNow(t, "no message came")
		return nil
	}
}

const missed = "(missed)"

// next acks n messages and returns their ids.
func next(t *testing.T, messages <-chan *message.Message, n int) (ids []string) {
	t.Helper()
	for range n {
		msg := receive(t, messages)
		if ids = append(ids, msg.UUID); Missed(msg) {
			ids[len(ids)-1] = missed
		}
		msg.Ack()
	}
	return ids
}

func TestEverySubscriptionOfEveryReplicaGetsItsTopicsInOrder(t *testing.T) {
	t.Parallel()
	pool, ctx := database(t), t.Context()
	here, there := open(t, pool, Config{}), open(t, testenv.Connect(t, pool.Config().ConnString()), Config{})
	publish(ctx, t, here, "a", "history")
	first, second, both := subscribe(t, here, "a"), subscribe(t, there, "a"), subscribe(t, there, "a,b")

	publish(ctx, t, here, "a", "1", "2")
	publish(ctx, t, there, "b", "3")
	publish(ctx, t, open(t, pool, Config{Service: "other"}), "a", "of another service")
	publish(ctx, t, there, "a", "4")

	assert.Equal(t, []string{"1", "2", "4"}, next(t, first, 3))
	assert.Equal(t, []string{"1", "2", "4"}, next(t, second, 3))
	assert.Equal(t, []string{"1", "2", "3", "4"}, next(t, both, 4))
}

func TestAnInboxKeepsABroadcastFromNoReplica(t *testing.T) {
	t.Parallel()
	pool := database(t)
	p := open(t, pool, Config{})
	inbox, err := inboxmiddleware.NewInbox(pool, inboxmiddleware.Config{}, nil)
	require.NoError(t, err)
	defer inbox.Close()
	var handled atomic.Int32
	var replicas sync.WaitGroup
	defer replicas.Wait()
	for range 2 {
		router := message.NewDefaultRouter(nil)
		defer router.Close()
		router.AddPlugin(inbox.Plugin())
		router.AddConsumerHandler("evict", "a", p, func(*message.Message) error { handled.Add(1); return nil })
		replicas.Go(func() { assert.NoError(t, router.Run(t.Context())) })
		<-router.Running()
	}
	publish(t.Context(), t, p, "a", "1")
	testenv.Eventually(t, "both replicas to get it", func() bool { return handled.Load() == 2 })
}

func TestOnlyWhatCommitsIsDeliveredHoweverLate(t *testing.T) {
	t.Parallel()
	pool, ctx := database(t), t.Context()
	p := open(t, pool, Config{})
	messages := subscribe(t, p, "a")

	db := stdlib.OpenDBFromPool(pool)
	defer db.Close()
	late, err := db.BeginTx(ctx, nil)
	require.NoError(t, err)
	defer late.Rollback()
	publish(pgmill.WithSQLTx(ctx, late), t, p, "a", "late")
	require.Error(t, pgmill.InTx(ctx, pool, func(ctx context.Context, _ pgx.Tx) error {
		publish(ctx, t, p, "a", "rolled back")
		return errors.New("no")
	}))
	publish(ctx, t, p, "a", "prompt")
	assert.Equal(t, []string{"prompt"}, next(t, messages, 1))

	require.NoError(t, late.Commit())
	assert.Equal(t, []string{"late"}, next(t, messages, 1))
}

func TestLargeAndAwkwardMessagesCrossATransactionPooler(t *testing.T) {
	t.Parallel()
	pool := database(t)
	pooler, err := testenv.StartPgBouncer(t.Context(), pool.Config().ConnString())
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, pooler.Close()) })
	for _, mode := range []pgx.QueryExecMode{pgx.QueryExecModeExec, pgx.QueryExecModeSimpleProtocol, pgx.QueryExecModeCacheDescribe} {
		pooled := testenv.Connect(t, pooler.URL(), func(c *pgxpool.Config) { c.ConnConfig.DefaultQueryExecMode = mode })
		p, topic := open(t, pooled, Config{}), "it's; "+mode.String()
		messages := subscribe(t, p, topic)
		for _, from := range []*PubSub{open(t, pool, Config{}), p} {
			sent := message.NewMessage("id", bytes.Repeat([]byte{0, 0xff, '\''}, 100_000))
			sent.Metadata.Set("odd", "\x00\xff")
			require.NoError(t, from.Publish(topic, sent))
			got := receive(t, messages)
			assert.True(t, bytes.Equal(sent.Payload, got.Payload))
			assert.Equal(t, "\x00\xff", got.Metadata["odd"])
			got.Ack()
		}
		_, err := p.prune(t.Context())
		assert.NoError(t, err)
	}
}

func TestSlowSubscriptionIsToldAndHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	p := open(t, database(t), Config{})
	slow, quick := subscribe(t, p, "a"), subscribe(t, p, "a")
	const size = 4 << 20
	for i := range maxWaitingBytes/size + 2 {
		require.NoError(t, p.Publish("a", message.NewMessage(strconv.Itoa(i), make([]byte, size))))
		assert.Equal(t, []string{strconv.Itoa(i)}, next(t, quick, 1))
	}
	assert.Equal(t, []string{"0", missed, "17"}, next(t, slow, 3))
}

func TestMessageThatIsAlwaysNackedCountsAsMissed(t *testing.T) {
	t.Parallel()
	p := open(t, database(t), Config{})
	messages := subscribe(t, p, "a")
	publish(t.Context(), t, p, "a", "bad", "good")
	for range maxOffers {
		msg := receive(t, messages)
		assert.Equal(t, "bad", msg.UUID)
		msg.Nack()
	}
	assert.Equal(t, []string{missed, "good"}, next(t, messages, 2))
}

func TestLostConnectionIsToldAndCaughtUp(t *testing.T) {
	t.Parallel()
	pool := database(t)
	proxy, err := testenv.StartProxy(pool.Config().ConnString())
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, proxy.Close()) })
	logger := testenv.Logger(t)
	p, err := New(testenv.Connect(t, proxy.URL()), Config{}, logger)
	require.NoError(t, err)
	defer p.Close()
	messages := subscribe(t, p, "a")

	proxy.Cut()
	testenv.Eventually(t, "the reader to notice", func() bool { return logger.Has("Cannot read broadcasts") })
	publish(t.Context(), t, open(t, pool, Config{}), "a", "meanwhile")
	proxy.Resume()
	assert.ElementsMatch(t, []string{missed, "meanwhile"}, next(t, messages, 2))
}

func TestMessagesGoAfterTwoRoundsAndOnlyAReaderThatSleptThroughThemIsBehind(t *testing.T) {
	t.Parallel()
	pool, ctx := database(t), t.Context()
	p := open(t, pool, Config{})
	count := func(table string) (n int) {
		require.NoError(t, pool.QueryRow(ctx, `select count(*) from pgmill.`+table).Scan(&n))
		return n
	}
	testenv.Eventually(t, "the first round", func() bool { return count("broadcast_round") == 1 })
	nextRound := func() {
		_, err := pool.Exec(ctx, `update pgmill.broadcast_round set began_at = began_at - interval '1 hour'`)
		require.NoError(t, err)
		_, err = p.prune(ctx)
		require.NoError(t, err)
	}
	keepsUp := func(r *reader) bool {
		last := r.at
		_, err := r.read(ctx)
		require.NoError(t, err)
		return r.at.follows(last)
	}
	awake, asleep := &reader{pubsub: p}, &reader{pubsub: p}
	keepsUp(awake)
	keepsUp(asleep)

	long, err := pool.Begin(ctx)
	require.NoError(t, err)
	defer long.Rollback(ctx)
	publish(pgmill.WithTx(ctx, long), t, p, "a", "of a long transaction")
	publish(ctx, t, p, "a", "prompt")
	nextRound()
	assert.Equal(t, 1, count("broadcasts"))
	assert.True(t, keepsUp(awake))

	require.NoError(t, long.Commit(ctx))
	nextRound()
	assert.Equal(t, 1, count("broadcasts"), "a message's time starts at its commit")
	assert.True(t, keepsUp(awake))
	assert.False(t, keepsUp(asleep))

	nextRound()
	assert.Zero(t, count("broadcasts"))
}

func TestFurtherSubscriptionsNeedNoDatabaseAndLeaveNothing(t *testing.T) {
	t.Parallel()
	proxy, err := testenv.StartProxy(database(t).Config().ConnString())
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, proxy.Close()) })
	p := open(t, testenv.Connect(t, proxy.URL()), Config{})
	ctx, leave := context.WithCancel(t.Context())
	defer leave()
	var all []<-chan *message.Message
	for i := range 1000 {
		messages, err := p.Subscribe(ctx, "order."+strconv.Itoa(i))
		require.NoError(t, err)
		all = append(all, messages)
		proxy.Cut()
	}
	leave()
	for _, messages := range all {
		for msg := range messages {
			assert.True(t, Missed(msg))
		}
	}
	assert.Nil(t, p.reader)
}

func TestMisuseIsRefusedAndLeavesTheTransactionUsable(t *testing.T) {
	t.Parallel()
	pool, ctx := database(t), t.Context()
	_, err := New(pool, Config{Schema: "missing"}, nil)
	require.ErrorIs(t, err, pgmill.ErrNotMigrated)
	_, err = New(nil, Config{}, nil)
	require.ErrorIs(t, err, pgmill.ErrConfig)

	p := open(t, pool, Config{MaxMessageBytes: 100})
	messages := subscribe(t, p, "a")
	require.NoError(t, pgmill.InTx(ctx, pool, func(ctx context.Context, _ pgx.Tx) error {
		for _, topic := range []string{"", "a,b", "\x00"} {
			assert.ErrorIs(t, p.Publish(topic, message.NewMessageWithContext(ctx, "1", nil)), pgmill.ErrConfig)
		}
		assert.ErrorIs(t, p.Publish("a", message.NewMessageWithContext(ctx, "1", make([]byte, 101))), pgmill.ErrTooLarge)
		publish(ctx, t, p, "a", "fine")
		return nil
	}))
	assert.Equal(t, []string{"fine"}, next(t, messages, 1))

	require.NoError(t, p.Close())
	_, ok := <-messages
	assert.False(t, ok)
	_, err = p.Subscribe(ctx, "a")
	assert.ErrorIs(t, err, pgmill.ErrClosed)
	assert.ErrorIs(t, p.Publish("a", message.NewMessage("1", nil)), pgmill.ErrClosed)
}
