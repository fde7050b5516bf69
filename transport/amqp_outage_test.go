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

func TestAMQPLostConnectionCancelsTheHandlerAndUsesNoAttempt(t *testing.T) {
	w := amqpWorld(t)
	w.open(w.service).on(w.topic, apply("unused")).consume().stop()
	proxy := startProxy(t, testenv.AMQPURL(t))
	w.tune = func(c *transport.Config) {
		c.AMQP.URL, c.AMQP.DisableStartupCheck, c.Consumer.MaxDeliveries = transport.Secret(proxy.URL()), true, 1
	}
	proxy.Cut()
	var tries atomic.Int32
	w.open(w.service).on(w.topic, func(msg *message.Message) error {
		if tries.Add(1) > 1 {
			return apply("book")(msg)
		}
		proxy.Cut()
		proxy.Resume()
		<-msg.Context().Done()
		return msg.Context().Err()
	}, w.inbox.Middleware("book")).start()
	proxy.Resume()

	w.commit(w.topic, event("1", "k"), event("2", "k"))

	w.awaitEffects("book", "1", "2")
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
	const total, keys = 10_000, 50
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
