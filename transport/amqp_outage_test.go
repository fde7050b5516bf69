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
	"github.com/pgmill/pgmill/transport"
)

func startProxy(t *testing.T, url string) *testenv.Proxy {
	proxy, err := testenv.StartProxy(url)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, proxy.Close()) })
	return proxy
}

func TestAMQPFrozenBrokerIsAnOutageAndCloseEnds(t *testing.T) {
	w := amqpWorld(t)
	proxy := startProxy(t, testenv.AMQPURL(t))
	w.tune = func(c *transport.Config) { c.AMQP.URL = transport.Secret(proxy.URL() + "?heartbeat=0") }
	r := w.open(w.service).on(w.topic, func(*message.Message) error { return nil }).consume()
	require.NoError(t, r.Publisher().Publish(w.topic, event("1", "k")))

	proxy.Silence()
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	msg := event("2", "k")
	msg.SetContext(ctx)
	err := r.Publisher().Publish(w.topic, msg)

	require.ErrorIs(t, err, context.DeadlineExceeded)
	assert.True(t, pgerr.IsOutage(err))
	closed := make(chan error)
	go func() { closed <- r.Close() }()
	assert.NoError(t, receive(t, closed))
	assert.ErrorIs(t, r.Publisher().Publish(w.topic, event("3", "k")), pgmill.ErrClosed)
}

// sequence returns the events from and up to a number, all of one key.
func sequence(from, to int) (messages []*message.Message) {
	for n := from; n < to; n++ {
		messages = append(messages, event(strconv.Itoa(n), "k"))
	}
	return messages
}

// expectNumbers expects the events from and up to a number, in order.
func expectNumbers(t *testing.T, got <-chan *message.Message, from, to int) {
	t.Helper()
	for n := from; n < to; n++ {
		require.Equal(t, strconv.Itoa(n), receive(t, got).UUID)
	}
}

func (w *world) execute(query string, args ...any) {
	w.t.Helper()
	_, err := w.pool.Exec(w.t.Context(), query, args...)
	require.NoError(w.t, err)
}

func (w *world) number(query string, args ...any) (n int) {
	w.t.Helper()
	require.NoError(w.t, w.pool.QueryRow(w.t.Context(), query, args...).Scan(&n))
	return n
}

func (w *world) queued() int { return w.number(`select count(*) from pgmill.queue`) }

func (w *world) awaitQueued(least int) {
	w.t.Helper()
	testenv.Eventually(w.t, strconv.Itoa(least)+" queued messages", func() bool { return w.queued() >= least })
}

func (w *world) pauseQueue() {
	w.execute(`insert into pgmill.pauses (kind, name) values ('queue', $1)`, w.service)
}

// expectQueuedInOrder expects the queue to hold the numbers below total, once each and in order.
func (w *world) expectQueuedInOrder(total int) {
	w.t.Helper()
	w.awaitQueued(total)
	assert.Zero(w.t, w.number(`select count(*) from (
		select headers->>'messageId' as id, row_number() over (order by msg_id) - 1 as place from pgmill.queue) as q where id <> place::text`))
}

func TestAMQPQuorumKeepsOrderThroughARestart(t *testing.T) {
	w := amqpWorld(t)
	w.tune = func(c *transport.Config) {
		c.AMQP.Quorum, c.Consumer.MaxDeliveries, c.Consumer.MaxRetryDelay = true, 100_000, 100*time.Millisecond
	}
	tried := make(chan struct{}, 100_000)
	first := w.open(w.service).on(w.topic, func(*message.Message) error {
		tried <- struct{}{}
		return assert.AnError
	}).consume()
	require.NoError(t, first.Publisher().Publish(w.topic, sequence(0, 600)...))
	receive(t, tried)

	first.stop()

	got := make(chan *message.Message, 600)
	w.open(w.service).on(w.topic, collect(got)).consume()
	expectNumbers(t, got, 0, 600)
}

func TestAMQPBacklogStaysInTheBrokerAndInOrder(t *testing.T) {
	w := amqpWorld(t)
	const total = 6000
	w.tune = func(c *transport.Config) { c.AMQP.Quorum = true }
	w.pauseQueue()
	r := w.open(w.service).on(w.topic, apply("unused")).consume()
	require.NoError(t, r.Publisher().Publish(w.topic, sequence(0, total)...))
	w.awaitQueued(4000)

	// Each gives back what it has fetched.
	for range 2 {
		r.stop()
		r = w.open(w.service).on(w.topic, apply("unused")).consume()
	}
	r.stop()
	require.Less(t, w.queued(), total)

	// No message is held for as long as the broker's timeout, room or not.
	w.tune = func(c *transport.Config) { c.AMQP.Quorum, c.AMQP.ConsumerTimeout = true, 200*time.Millisecond }
	w.open(w.service).on(w.topic, apply("unused")).consume()
	w.expectQueuedInOrder(total)
}

func TestAMQPStoresOnceAndInOrderThroughLostConnections(t *testing.T) {
	t.Parallel()
	for name, quorum := range map[string]bool{"classic": false, "quorum": true} {
		t.Run(name, func(t *testing.T) {
			w := amqpWorld(t)
			const rounds, each = 6, 400
			w.pauseQueue()
			publisher, direct := w.open(w.service+"-billing").Publisher(), w.pool
			broker, database := startProxy(t, testenv.AMQPURL(t)), startProxy(t, w.pool.Config().ConnString())
			w.tune = func(c *transport.Config) { c.AMQP.URL, c.AMQP.Quorum = transport.Secret(broker.URL()), quorum }
			w.pool = testenv.Connect(t, database.URL())
			for range 2 {
				w.open(w.service).on(w.topic, apply("unused")).consume()
			}
			w.pool = direct

			for round := range rounds {
				if round%2 == 0 {
					database.Cut()
				}
				require.NoError(t, publisher.Publish(w.topic, sequence(round*each, (round+1)*each)...))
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
	w := amqpWorld(t)
	proxy := startProxy(t, testenv.AMQPURL(t))
	w.tune = func(c *transport.Config) {
		c.AMQP.URL, c.AMQP.DisableStartupCheck = transport.Secret(proxy.URL()), true
	}
	proxy.Cut()
	r := w.open(w.service).on(w.topic, apply("book"), w.inbox.Middleware("book")).start()
	w.commit(w.topic, event("1", "k"), event("2", "k"))
	require.Error(t, r.Check(t.Context()))
	assert.True(t, pgerr.IsOutage(r.Publisher().Publish(w.other, event("direct", ""))))

	proxy.Resume()

	w.awaitEffects("book", "1", "2")
	assert.NoError(t, r.Check(t.Context()))
}

func TestAMQPPublishesWhileTheDatabaseIsDown(t *testing.T) {
	w := amqpWorld(t)
	got := make(chan *message.Message, 2)
	w.open(w.service).on(w.topic, collect(got)).consume()
	database := startProxy(t, w.pool.Config().ConnString())
	w.pool = testenv.Connect(t, database.URL())
	publisher := w.open(w.service + "-billing").Publisher()
	require.NoError(t, publisher.Publish(w.topic, sequence(0, 1)...))

	database.Cut()

	require.NoError(t, publisher.Publish(w.topic, sequence(1, 2)...))
	expectNumbers(t, got, 0, 2)
	assert.True(t, pgerr.IsOutage(publisher.Publish(w.other, event("has nowhere to be kept", ""))))
}

func TestAMQPWrongPasswordFailsOpenWithoutShowing(t *testing.T) {
	w := amqpWorld(t)
	uri, err := amqp.ParseURI(testenv.AMQPURL(t))
	require.NoError(t, err)
	uri.Password = "hunter2"
	config := w.config(w.service)
	config.AMQP.URL = transport.Secret(uri.String())

	_, err = transport.Open(t.Context(), w.pool, config, nil)

	require.ErrorContains(t, err, "amqp.url")
	assert.NotContains(t, err.Error(), "hunter2")
}

func TestAMQPRestartWhileForwardingLosesNothing(t *testing.T) {
	w := amqpWorld(t)
	const total, keys = 3000, 50
	broker, err := testenv.StartRabbitMQ(t.Context())
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, broker.Close()) })
	w.tune = func(c *transport.Config) {
		c.AMQP.URL, c.Consumer.MaxDeliveries, c.Forwarder.BatchSize, c.Forwarder.MaxAttempts = transport.Secret(broker.URL()), 1, 20, 1
	}
	var next [keys]atomic.Int64
	var arrived atomic.Int64
	r := w.open(w.service).on(w.topic, func(msg *message.Message) error {
		n, _ := strconv.ParseInt(msg.UUID, 10, 64)
		assert.LessOrEqual(t, n/keys, next[n%keys].Load(), "message %d overtook another", n)
		if next[n%keys].CompareAndSwap(n/keys, n/keys+1) {
			arrived.Add(1)
		}
		return nil
	}).consume()
	messages := make([]*message.Message, total)
	for n := range messages {
		messages[n] = event(strconv.Itoa(n), strconv.Itoa(n%keys))
	}
	w.commit(w.topic, messages...)

	r.forward()
	testenv.Eventually(t, "the first messages", func() bool { return arrived.Load() > 100 })
	require.NoError(t, broker.Kill())
	var waiting int
	require.NoError(t, w.pool.QueryRow(t.Context(), `select count(*) from pgmill.outbox`).Scan(&waiting))
	require.Positive(t, waiting, "the broker went down too late to prove anything")
	require.NoError(t, broker.Start(t.Context()))

	testenv.Eventually(t, "every message", func() bool { return arrived.Load() == total })
}
