package pgmqpubsub_test

import (
	"context"
	"errors"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/pgmqpubsub"
)

func TestLongHandlerRunsOnceWhileItHoldsTheOnlyConnection(t *testing.T) {
	t.Parallel()
	url := testenv.URL(t)
	observer := testenv.Connect(t, url)
	require.NoError(t, newPublisher(t, observer, pubConfig{}).Publish(topic, keyed("slow", "a")))

	var runs atomic.Int32
	for range 2 {
		pool := testenv.Connect(t, url, func(c *pgxpool.Config) { c.MaxConns = 1 })
		consume(t, pool, subConfig{Lease: 2 * time.Second}, func(msg *message.Message) error {
			runs.Add(1)
			return pgmill.InTx(msg.Context(), pool, func(ctx context.Context, tx pgx.Tx) error {
				_, err := tx.Exec(ctx, `select pg_sleep(10)`)
				return err
			})
		})
	}
	waitUntilEmpty(t, observer)
	assert.EqualValues(t, 1, runs.Load())
}

func TestStaleWorkerIsCancelledAndChangesNothing(t *testing.T) {
	t.Parallel()
	for name, settle := range map[string]func(*message.Message) bool{"ack": (*message.Message).Ack, "nack": (*message.Message).Nack} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			pool := testenv.Pool(t)
			require.NoError(t, newPublisher(t, pool, pubConfig{}).Publish(topic, keyed("1", "a")))
			sub := newSubscriber(t, pool, subConfig{Lease: 2 * time.Second, MaxDeliveries: 1})
			msg := receive(t, subscribe(t, sub, topic))

			const row = `select to_jsonb(q)::text from pgmq.q_orders as q`
			exec(t, pool, `update pgmq.q_orders set read_ct = read_ct + 1, vt = now() + interval '1 hour'`)
			taken := scalar[string](t, pool, row)
			testenv.Eventually(t, "the handler is cancelled", func() bool { return msg.Context().Err() != nil })
			settle(msg)
			require.NoError(t, sub.Close())
			assert.Equal(t, taken, scalar[string](t, pool, row))
		})
	}
}

func TestAckForADroppedQueueDoesNotTouchItsSuccessor(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	pub := newPublisher(t, pool, pubConfig{})
	require.NoError(t, pub.Publish(topic, keyed("old", "a")))
	msgs := subscribe(t, newSubscriber(t, pool, subConfig{}), topic)
	old := receive(t, msgs)

	exec(t, pool, `select pgmq.drop_queue('orders')`)
	require.NoError(t, pub.Publish(topic, keyed("new", "a")))
	// The new message now has the old one's msg_id and read_ct.
	exec(t, pool, `select pgmq.read('orders', 0, 1)`)
	old.Ack()

	msg := receive(t, msgs)
	assert.Equal(t, "new", msg.UUID)
	msg.Ack()
}

func TestPlainNackDuringAnOutageUsesNoAttempt(t *testing.T) {
	t.Parallel()
	url := testenv.URL(t)
	proxy, err := testenv.StartProxy(url)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, proxy.Close()) })
	require.NoError(t, newPublisher(t, testenv.Connect(t, url), pubConfig{}).Publish(topic, keyed("1", "a")))
	logger := testenv.Logger(t)
	sub, err := pgmqpubsub.NewSubscriber(testenv.Connect(t, proxy.URL()), subConfig{MaxDeliveries: 1, RetryDelay: soon}, logger)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, sub.Close()) })
	msgs := subscribe(t, sub, topic)

	msg := receive(t, msgs)
	proxy.Cut()
	msg.Nack()
	testenv.Eventually(t, "the nack has met the outage", func() bool {
		return slices.ContainsFunc(logger.Errors(), func(line string) bool { return strings.Contains(line, "record finished") })
	})
	proxy.Resume()
	receive(t, msgs).Ack()
}

func TestCloseFinishesRunningHandlersAndHandsTheRestBack(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	require.NoError(t, newPublisher(t, pool, pubConfig{}).Publish(topic, series(50, 10)...))
	sub := newSubscriber(t, pool, subConfig{CloseTimeout: patience, Lease: time.Hour})
	msgs := subscribe(t, sub, topic)
	for range 100 {
		receive(t, msgs).Ack()
	}
	running := receive(t, msgs)

	closed := make(chan error)
	go func() { closed <- sub.Close() }()
	testenv.Eventually(t, "only the running message is leased", func() bool {
		return scalar[int](t, pool, `select count(*) from pgmq.q_orders where vt > now()`) == 1
	})
	require.NoError(t, running.Context().Err())
	running.Ack()
	require.NoError(t, receive(t, closed))

	_, open := <-msgs
	assert.False(t, open)
	assert.Equal(t, 101, scalar[int](t, pool, `select count(*) from pgmq.a_orders`))
	assert.Len(t, drain(t, newSubscriber(t, pool, subConfig{MaxDeliveries: 1}), topic), 399)
	_, err := sub.Subscribe(t.Context(), topic)
	assert.ErrorIs(t, err, pgmill.ErrClosed)
}

func TestCloseCancelsAHandlerThatOutstaysItsTimeout(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	require.NoError(t, newPublisher(t, pool, pubConfig{}).Publish(topic, keyed("1", "a")))
	started := make(chan bool)
	sub := consume(t, pool, subConfig{CloseTimeout: soon, MaxDeliveries: 1, Lease: time.Hour}, func(msg *message.Message) error {
		started <- true
		<-msg.Context().Done()
		return msg.Context().Err()
	})
	receive(t, started)
	require.NoError(t, sub.Close())
	assert.Equal(t, []string{"1"}, ids(drain(t, newSubscriber(t, pool, subConfig{}), topic)))
}

func TestHandlerThatTurnsSlowLeavesItsPrefetchToOthers(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	require.NoError(t, newPublisher(t, pool, pubConfig{}).Publish(topic, series(600, 1)...))
	msgs := subscribe(t, newSubscriber(t, pool, subConfig{Lease: time.Hour}), topic)
	for range 200 {
		receive(t, msgs).Ack()
	}
	stuck := receive(t, msgs)
	defer stuck.Ack()

	other := subscribe(t, newSubscriber(t, pool, subConfig{}), topic)
	for range 399 {
		receive(t, other).Ack()
	}
}

func TestPrefetchIsBoundedInBytes(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	msgs := series(60, 1)
	for _, msg := range msgs {
		msg.Payload = make([]byte, 100_000)
	}
	require.NoError(t, newPublisher(t, pool, pubConfig{}).Publish(topic, msgs...))
	n, err := newSubscriber(t, pool, subConfig{PrefetchBytes: 500_000}).ConsumeOnce(t.Context(), topic, func(*message.Message) error { return nil })
	require.NoError(t, err)
	assert.Positive(t, n)
	assert.LessOrEqual(t, n, 6)
}

func init() {
	testenv.RegisterChild("dies on the killer", func(args []string) error {
		pool, err := pgxpool.New(context.Background(), args[0])
		if err != nil {
			return err
		}
		sub, err := pgmqpubsub.NewSubscriber(pool, subConfig{Lease: 500 * time.Millisecond, MaxDeliveries: 2}, nil)
		if err != nil {
			return err
		}
		for left := 1; left > 0 && err == nil; time.Sleep(10 * soon) {
			_, err = sub.ConsumeOnce(context.Background(), topic, func(msg *message.Message) error {
				if msg.UUID == "killer" {
					os.Exit(3)
				}
				return nil
			})
			err = errors.Join(err, pool.QueryRow(context.Background(), `select count(*) from pgmq.q_orders`).Scan(&left))
		}
		return err
	})
}

func TestMessageThatKillsItsProcessEndsAsTheOnlyDeadLetter(t *testing.T) {
	t.Parallel()
	url := testenv.URL(t)
	pool := testenv.Connect(t, url)
	require.NoError(t, newPublisher(t, pool, pubConfig{}).Publish(topic, slices.Insert(series(20, 1), 0, keyed("killer", "k"))...))

	deaths := 0
	for testenv.StartChild(t, "dies on the killer", url).Wait() != nil {
		deaths++
		require.LessOrEqual(t, deaths, 4)
	}
	dead := deadLetters(t, pool)
	require.Len(t, dead, 1)
	assert.Equal(t, "killer", dead[0].Message.UUID)
	assert.Contains(t, dead[0].Reason, "process died")
	assert.Equal(t, 21, scalar[int](t, pool, `select count(*) from pgmq.a_orders`))
}
