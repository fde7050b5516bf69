package transport_test

import (
	"fmt"
	"strings"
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

func amqpWorld(t *testing.T) *world {
	t.Parallel()
	return newWorld(t, transport.AMQP)
}

// channel is a client of the shared broker that is not pgmill.
func (w *world) channel() *amqp.Channel {
	conn, err := amqp.Dial(testenv.AMQPURL(w.t))
	require.NoError(w.t, err)
	w.t.Cleanup(func() { _ = conn.Close() })
	ch, err := conn.Channel()
	require.NoError(w.t, err)
	return ch
}

func (w *world) cleanUpBroker() {
	ch := w.channel()
	w.t.Cleanup(func() {
		for _, suffix := range []string{"", ".error", ".unrouted", "-billing", "-billing.error", ":" + w.topic, ":" + w.other} {
			_, err := ch.QueueDelete(w.service+suffix, false, false, false)
			assert.NoError(w.t, err)
		}
		for _, suffix := range []string{".all", ".v1", ".v2", ".v7"} {
			assert.NoError(w.t, ch.ExchangeDelete(w.topic+suffix, false, false))
			assert.NoError(w.t, ch.ExchangeDelete(w.other+suffix, false, false))
		}
	})
}

func TestAMQPMessageIsPersistentOnItsVersionsExchange(t *testing.T) {
	w := amqpWorld(t)
	got := make(chan *message.Message, 1)
	r := w.open(w.service).on(w.topic, collect(got)).consume()
	ch := w.channel()
	tap, err := ch.QueueDeclare("", false, true, true, false, nil)
	require.NoError(t, err)
	require.NoError(t, ch.ExchangeDeclare(w.topic+".v7", "fanout", true, false, false, false, nil))
	require.NoError(t, ch.QueueBind(tap.Name, "", w.topic+".v7", false, nil))
	deliveries, err := ch.Consume(tap.Name, "", true, false, false, false, nil)
	require.NoError(t, err)
	msg := event("id-7", "k")
	msg.Metadata["version"], msg.Metadata["contentType"] = "7", "application/x-protobuf"

	require.NoError(t, r.Publisher().Publish(w.topic, msg))

	d := receive(t, deliveries)
	assert.Equal(t, []any{"id-7", "id-7", "application/x-protobuf", amqp.Persistent}, []any{d.MessageId, d.Headers["messageId"], d.ContentType, d.DeliveryMode})
	assert.Equal(t, "7", receive(t, got).Metadata["version"], "a subscriber gets versions that it has never heard of")
}

func TestAMQPReadsAnotherProducersMessage(t *testing.T) {
	w := amqpWorld(t)
	w.tune = func(c *transport.Config) { c.AMQP.Versions = 2 }
	got := make(chan *message.Message, 1)
	w.open(w.service).on(w.topic, collect(got)).consume()

	require.NoError(t, w.channel().Publish(w.topic+".v2", "any key", false, false, amqp.Publishing{
		MessageId: "foreign", ContentType: "text/plain", Body: []byte("hello"),
		Headers: amqp.Table{
			"version": int32(2), "urgent": true, "aggregateId": nil, "bytes": []byte("abc"),
			"at": time.Date(2026, 9, 13, 12, 0, 0, 0, time.UTC), "list": []any{amqp.Table{"count": int64(1)}},
		},
	}))

	msg := receive(t, got)
	assert.Equal(t, "foreign", msg.UUID)
	assert.Equal(t, message.Metadata{
		"messageId": "foreign", "contentType": "text/plain", "version": "2", "urgent": "true", "bytes": "abc",
		"at": "2026-09-13T12:00:00.0000000+00:00", "list": `[{"count":1}]`,
	}, msg.Metadata)
}

func TestAMQPQueueKindsKeepOrderAndDeadLetters(t *testing.T) {
	t.Parallel()
	for name, tune := range map[string]func(*transport.Config){
		"quorum":          func(c *transport.Config) { c.AMQP.Quorum = true },
		"queue per topic": func(c *transport.Config) { c.AMQP.QueuePerTopic = true },
	} {
		t.Run(name, func(t *testing.T) {
			w := amqpWorld(t)
			w.tune = tune
			var mended atomic.Bool
			r := w.open(w.service).on(w.topic+","+w.other, func(msg *message.Message) error {
				if msg.UUID == "2" && !mended.Load() {
					return assert.AnError
				}
				return apply("book")(msg)
			}, w.inbox.Middleware("book")).start()

			w.commit(w.other, event("1", "k"), event("2", "k"), event("3", "k"))
			w.awaitEffects("book", "1", "3")
			// RabbitMQ 4 drops a message from a quorum queue after 20 looks, by default.
			for range 22 {
				awaitEntries(t, r.DeadLetters(), 1)
			}
			mended.Store(true)
			testenv.Eventually(t, "the replay", func() bool {
				n, err := r.DeadLetters().Resend(t.Context(), transport.Selection{All: true})
				require.NoError(t, err)
				return n == 1
			})

			w.awaitEffects("book", "1", "3", "2")
		})
	}
}

func TestAMQPQueueOfAnotherKindFailsAtStart(t *testing.T) {
	w := amqpWorld(t)
	w.open(w.service).on(w.topic, apply("book")).consume().stop()
	w.tune = func(c *transport.Config) { c.AMQP.Quorum = true }
	r := w.open(w.service).on(w.topic, apply("book"))

	err := r.Run(t.Context(), r.router)

	require.ErrorIs(t, err, pgmill.ErrConfig)
	assert.ErrorContains(t, err, "amqp.quorum")
}

func TestAMQPRetryOutlastsTheConsumerTimeout(t *testing.T) {
	t.Parallel()
	for _, quorum := range []bool{false, true} {
		t.Run(fmt.Sprint("quorum=", quorum), func(t *testing.T) {
			w := amqpWorld(t)
			w.tune = func(c *transport.Config) {
				c.AMQP.Quorum, c.AMQP.ConsumerTimeout = quorum, 200*time.Millisecond
				c.Consumer.RetryDelay = time.Second
			}
			tries := make(chan *message.Message, 8)
			r := w.open(w.service).on(w.topic, func(msg *message.Message) error {
				if msg.UUID != "failing" {
					return apply("book")(msg)
				}
				tries <- msg
				return assert.AnError
			}, w.inbox.Middleware("book")).start()

			w.commit(w.topic, event("failing", "k"), event("2", "k"), event("3", "k"))

			w.awaitEffects("book", "2", "3")
			letter := awaitEntries(t, r.DeadLetters(), 1)[0]
			assert.Equal(t, 3, letter.Attempts)
			assert.Len(t, tries, 3, "being fetched again neither uses an attempt nor adds one")
			if quorum { // Only these queues count how often they got a message back.
				assert.NotEqual(t, receive(t, tries).Metadata["x-delivery-count"], letter.Metadata["x-delivery-count"])
			}
		})
	}
}

func TestAMQPDeclaresAgainWhatWasDeleted(t *testing.T) {
	w := amqpWorld(t)
	got := make(chan *message.Message, 64)
	r := w.open(w.service).on(w.topic, collect(got)).consume()
	require.NoError(t, r.Publisher().Publish(w.topic, event("before", "k")))
	receive(t, got)
	ch := w.channel()

	require.NoError(t, ch.ExchangeDelete(w.topic+".v1", false, false))
	_, err := ch.QueueDelete(w.service, false, false, false)
	require.NoError(t, err)
	require.NoError(t, r.Publisher().Publish(w.topic, event("after", "k")))

	testenv.Eventually(t, "the message", func() bool {
		_, err := r.Unrouted().Resend(t.Context(), transport.Selection{All: true})
		require.NoError(t, err)
		return len(got) > 0
	})
	assert.Equal(t, "after", receive(t, got).UUID)
}

func TestAMQPRefusalIsNoOutage(t *testing.T) {
	w := amqpWorld(t)
	r := w.open(w.service)
	ch := w.channel()
	full, err := ch.QueueDeclare("", false, true, true, false, amqp.Table{"x-max-length": 1, "x-overflow": "reject-publish"})
	require.NoError(t, err)
	require.NoError(t, ch.ExchangeDeclare(w.topic+".v1", "fanout", true, false, false, false, nil))
	require.NoError(t, ch.QueueBind(full.Name, "", w.topic+".v1", false, nil))
	require.NoError(t, r.Publisher().Publish(w.topic, event("fits", "k")))

	err = r.Publisher().Publish(w.topic, event("does not", "k"))
	require.ErrorContains(t, err, "refused")
	assert.False(t, pgerr.IsOutage(err))

	huge := event("huge", "k")
	huge.Metadata["note"] = strings.Repeat("x", 200<<10)
	err = r.Publisher().Publish(w.other, huge)
	require.ErrorIs(t, err, pgmill.ErrTooLarge)
	assert.True(t, pgmill.IsPermanent(err))
	assert.True(t, pgmill.IsPermanent(r.Publisher().Publish("amq.direct", event("reserved", "k"))))

	assert.NoError(t, r.Publisher().Publish(w.other, event("fine", "k")))
}
