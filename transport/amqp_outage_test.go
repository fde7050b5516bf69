package transport_test

import (
	"context"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/testenv"
	tt "github.com/pgmill/pgmill/internal/transporttest"
	"github.com/pgmill/pgmill/transport"
)

func TestAMQPFrozenBrokerIsAnOutageAndCloseEnds(t *testing.T) {
	w := onAMQP(t)
	proxy := startProxy(t, testenv.AMQPURL(t))
	w.Tune = func(c *transport.Config) { c.AMQP.URL = transport.Secret(proxy.URL() + "?heartbeat=0") }
	r := w.Open(w.Service).On(w.Topic, func(*message.Message) error { return nil }).Consume()
	require.NoError(t, r.Publisher().Publish(w.Topic, tt.Event("1", "k")))

	proxy.Silence()
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	msg := tt.Event("2", "k")
	msg.SetContext(ctx)
	err := r.Publisher().Publish(w.Topic, msg)

	require.ErrorIs(t, err, context.DeadlineExceeded)
	assert.True(t, pgerr.IsOutage(err))
	closed := make(chan error)
	go func() { closed <- r.Close() }()
	assert.NoError(t, tt.Receive(t, closed))
	assert.ErrorIs(t, r.Publisher().Publish(w.Topic, tt.Event("3", "k")), pgmill.ErrClosed)
}

func TestAMQPQuorumKeepsOrderThroughARestart(t *testing.T) {
	w := onAMQP(t)
	w.Tune = func(c *transport.Config) {
		c.AMQP.Quorum, c.Consumer.MaxDeliveries, c.Consumer.MaxRetryDelay = true, 100_000, 100*time.Millisecond
	}
	tried := make(chan struct{}, 100_000)
	first := w.Open(w.Service).On(w.Topic, func(*message.Message) error {
		tried <- struct{}{}
		return assert.AnError
	}).Consume()
	require.NoError(t, first.Publisher().Publish(w.Topic, sequence(0, 600)...))
	tt.Receive(t, tried)

	first.Stop()

	got := make(chan *message.Message, 600)
	w.Open(w.Service).On(w.Topic, tt.Collect(got)).Consume()
	expectNumbers(t, got, 0, 600)
}

func TestAMQPBacklogStaysInTheBrokerAndInOrder(t *testing.T) {
	w := onAMQP(t)
	const total = 7000
	w.Tune = func(c *transport.Config) { c.AMQP.Quorum = true }
	w.pauseQueue()
	r := w.Open(w.Service).On(w.Topic, tt.Apply("unused")).Consume()
	require.NoError(t, r.Publisher().Publish(w.Topic, sequence(0, total)...))
	w.awaitQueued(4000)

	// Each gives back what it has fetched.
	for range 2 {
		r.Stop()
		r = w.Open(w.Service).On(w.Topic, tt.Apply("unused")).Consume()
	}
	r.Stop()
	require.Less(t, w.queued(), total)

	// No message is held for as long as the broker's timeout, room or not.
	w.Tune = func(c *transport.Config) { c.AMQP.Quorum, c.AMQP.ConsumerTimeout = true, 200*time.Millisecond }
	w.Open(w.Service).On(w.Topic, tt.Apply("unused")).Consume()
	w.expectQueuedInOrder(total)
}

func TestAMQPStoresOnceAndInOrderThroughLostConnections(t *testing.T) {
	t.Parallel()
	for name, quorum := range map[string]bool{"classic": false, "quorum": true} {
		t.Run(name, func(t *testing.T) {
			w := onAMQP(t)
			const rounds, each = 6, 400
			w.pauseQueue()
			publisher, direct := w.Open(w.Service+"-billing").Publisher(), w.Pool
			broker, database := startProxy(t, testenv.AMQPURL(t)), startProxy(t, w.Pool.Config().ConnString())
			w.Tune = func(c *transport.Config) { c.AMQP.URL, c.AMQP.Quorum = transport.Secret(broker.URL()), quorum }
			w.Pool = testenv.Connect(t, database.URL())
			for range 2 {
				w.Open(w.Service).On(w.Topic, tt.Apply("unused")).Consume()
			}
			w.Pool = direct

			for round := range rounds {
				if round%2 == 0 {
					database.Cut()
				}
				require.NoError(t, publisher.Publish(w.Topic, sequence(round*each, (round+1)*each)...))
				broker.Cut()
				broker.Resume()
				database.Resume()
				w.awaitQueued(round*each + 1)
			}

			w.expectQueuedInOrder(rounds * each)
		})
	}
}

func TestAMQPStartsWhileTheBrokerIsDown(t *testing.T) {
	w := onAMQP(t)
	proxy := startProxy(t, testenv.AMQPURL(t))
	w.Tune = func(c *transport.Config) {
		c.AMQP.URL, c.AMQP.DisableStartupCheck = transport.Secret(proxy.URL()), true
	}
	proxy.Cut()
	r := w.Open(w.Service).On(w.Topic, tt.Apply("book"), w.Inbox.Middleware("book")).Start()
	w.Commit(w.Topic, tt.Event("1", "k"), tt.Event("2", "k"))
	require.Error(t, r.Check(t.Context()))
	assert.True(t, pgerr.IsOutage(r.Publisher().Publish(w.Other, tt.Event("direct", ""))))

	proxy.Resume()

	w.AwaitEffects("book", "1", "2")
	assert.NoError(t, r.Check(t.Context()))
}

func TestAMQPPublishesWhileTheDatabaseIsDown(t *testing.T) {
	w := onAMQP(t)
	got := make(chan *message.Message, 2)
	w.Open(w.Service).On(w.Topic, tt.Collect(got)).Consume()
	database := startProxy(t, w.Pool.Config().ConnString())
	w.Pool = testenv.Connect(t, database.URL())
	publisher := w.Open(w.Service + "-billing").Publisher()
	require.NoError(t, publisher.Publish(w.Topic, sequence(0, 1)...))

	database.Cut()

	require.NoError(t, publisher.Publish(w.Topic, sequence(1, 2)...))
	expectNumbers(t, got, 0, 2)
	assert.True(t, pgerr.IsOutage(publisher.Publish(w.Other, tt.Event("has nowhere to be kept", ""))))
}

func TestAMQPWrongPasswordFailsOpenWithoutShowing(t *testing.T) {
	w := onAMQP(t)
	uri, err := amqp.ParseURI(testenv.AMQPURL(t))
	require.NoError(t, err)
	uri.Password = "hunter2"
	config := w.Config(w.Service)
	config.AMQP.URL = transport.Secret(uri.String())

	_, err = transport.Open(t.Context(), w.Pool, config, nil)

	require.ErrorContains(t, err, "amqp.url")
	assert.NotContains(t, err.Error(), "hunter2")
}

func TestAMQPRestartWhileForwardingLosesNothing(t *testing.T) {
	w := onAMQP(t)
	const total, keys = 3000, 50
	broker, err := testenv.StartRabbitMQ(t.Context())
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, broker.Close()) })
	w.Tune = func(c *transport.Config) {
		c.AMQP.URL, c.Consumer.MaxDeliveries, c.Forwarder.BatchSize, c.Forwarder.MaxAttempts = transport.Secret(broker.URL()), 1, 20, 1
	}
	var next [keys]atomic.Int64
	var arrived atomic.Int64
	r := w.Open(w.Service).On(w.Topic, func(msg *message.Message) error {
		n, _ := strconv.ParseInt(msg.UUID, 10, 64)
		assert.LessOrEqual(t, n/keys, next[n%keys].Load(), "message %d overtook another", n)
		if next[n%keys].CompareAndSwap(n/keys, n/keys+1) {
			arrived.Add(1)
		}
		return nil
	}).Consume()
	messages := make([]*message.Message, total)
	for n := range messages {
		messages[n] = tt.Event(strconv.Itoa(n), strconv.Itoa(n%keys))
	}
	w.Commit(w.Topic, messages...)

	r.Forward()
	testenv.Eventually(t, "the first messages", func() bool { return arrived.Load() > 100 })
	require.NoError(t, broker.Kill())
	var waiting int
	require.NoError(t, w.Pool.QueryRow(t.Context(), `select count(*) from pgmill.outbox`).Scan(&waiting))
	require.Positive(t, waiting, "the broker went down too late to prove anything")
	require.NoError(t, broker.Start(t.Context()))

	testenv.Eventually(t, "every message", func() bool { return arrived.Load() == total })
}

func TestAMQPReplicaCutOffFromPostgresLetsAnotherReceive(t *testing.T) {
	t.Parallel()
	for name, quorum := range map[string]bool{"classic": false, "quorum": true} {
		t.Run(name, func(t *testing.T) {
			w := onAMQP(t)
			w.Tune = func(c *transport.Config) { c.AMQP.Quorum, c.Consumer.Lease = quorum, 2*time.Second }
			w.pauseQueue()
			direct, database := w.Pool, startProxy(t, w.Pool.Config().ConnString())
			w.Pool = testenv.Connect(t, database.URL())
			w.Open(w.Service).On(w.Topic, tt.Apply("unused")).Consume()
			w.Pool = direct
			healthy := w.Open(w.Service).On(w.Topic, tt.Apply("unused")).Consume()

			database.Cut()
			defer database.Resume()
			require.NoError(t, healthy.Publisher().Publish(w.Topic, sequence(0, 600)...))

			w.expectQueuedInOrder(600)
		})
	}
}
