package pgmqpubsub_test

import (
	"context"
	"fmt"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/pgmqpubsub"
)

func TestMain(m *testing.M) {
	// Watermill's TestReconnect leaves a goroutine of its own behind.
	testenv.Main(m, goleak.IgnoreTopFunction("github.com/ThreeDotsLabs/watermill/pubsub/tests.TestReconnect.func2"))
}

type (
	pubConfig = pgmqpubsub.PublisherConfig
	subConfig = pgmqpubsub.SubscriberConfig
)

const (
	topic    = "orders"
	patience = time.Minute
	soon     = 5 * time.Millisecond
)

func newPublisher(t *testing.T, pool *pgxpool.Pool, config pubConfig) *pgmqpubsub.Publisher {
	t.Helper()
	pub, err := pgmqpubsub.NewPublisher(pool, config, testenv.Logger(t))
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, pub.Close()) })
	return pub
}

func newSubscriber(t *testing.T, pool *pgxpool.Pool, config subConfig) *pgmqpubsub.Subscriber {
	t.Helper()
	sub, err := pgmqpubsub.NewSubscriber(pool, config, testenv.Logger(t))
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, sub.Close()) })
	return sub
}

func subscribe(t *testing.T, sub message.Subscriber, topic string) <-chan *message.Message {
	t.Helper()
	msgs, err := sub.Subscribe(context.Background(), topic)
	require.NoError(t, err)
	return msgs
}

// consume handles the topic's messages as a router with ReportErrors would.
func consume(t *testing.T, pool *pgxpool.Pool, config subConfig, handle message.NoPublishHandlerFunc) *pgmqpubsub.Subscriber {
	t.Helper()
	var handlers sync.WaitGroup
	t.Cleanup(handlers.Wait)
	sub := newSubscriber(t, pool, config)
	msgs := subscribe(t, sub, topic)
	run := pgmill.ReportErrors(func(msg *message.Message) ([]*message.Message, error) { return nil, handle(msg) })
	handlers.Go(func() {
		for msg := range msgs {
			handlers.Go(func() {
				if _, err := run(msg); err != nil {
					msg.Nack()
				}
				msg.Ack()
			})
		}
	})
	return sub
}

func receive[T any](t *testing.T, from <-chan T) T {
	t.Helper()
	select {
	case value, open := <-from:
		require.True(t, open, "the channel was closed")
		return value
	case <-time.After(patience):
		require.FailNow(t, "nothing arrived")
		panic("unreachable")
	}
}

// drain acks and returns what is ready in a topic's queue.
func drain(t *testing.T, sub *pgmqpubsub.Subscriber, topic string) (msgs []*message.Message) {
	t.Helper()
	for {
		n, err := sub.ConsumeOnce(t.Context(), topic, func(msg *message.Message) error {
			msgs = append(msgs, msg)
			return nil
		})
		require.NoError(t, err)
		if n == 0 {
			return msgs
		}
	}
}

func keyed(id, key string) *message.Message {
	msg := message.NewMessage(id, []byte(`{}`))
	msg.Metadata.Set("aggregateId", key)
	return msg
}

// series returns perKey messages for each of some keys, interleaved. An id is "key/number".
func series(keys, perKey int) (msgs []*message.Message) {
	for n := range perKey {
		for key := range keys {
			msgs = append(msgs, keyed(fmt.Sprintf("%d/%d", key, n), strconv.Itoa(key)))
		}
	}
	return msgs
}

func under(ctx context.Context, msg *message.Message) *message.Message {
	msg.SetContext(ctx)
	return msg
}

func ids(msgs []*message.Message) []string { return message.Messages(msgs).IDs() }

func exec(t *testing.T, pool *pgxpool.Pool, sql string, args ...any) {
	t.Helper()
	_, err := pool.Exec(t.Context(), sql, args...)
	require.NoError(t, err)
}

func scalar[T any](t *testing.T, pool *pgxpool.Pool, sql string, args ...any) (value T) {
	t.Helper()
	require.NoError(t, pool.QueryRow(t.Context(), sql, args...).Scan(&value))
	return value
}

func waitUntilEmpty(t *testing.T, pool *pgxpool.Pool) {
	t.Helper()
	testenv.Eventually(t, "the queue is empty", func() bool { return scalar[int](t, pool, `select count(*) from pgmq.q_orders`) == 0 })
}

func deadLetters(t *testing.T, pool *pgxpool.Pool) []pgmqpubsub.Entry {
	t.Helper()
	dead, err := pgmqpubsub.NewAdmin(pool).DeadLetters(t.Context(), pgmqpubsub.Filter{})
	require.NoError(t, err)
	return dead
}
