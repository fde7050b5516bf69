package transport_test

import (
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/testenv"
	tt "github.com/pgmill/pgmill/internal/transporttest"
	"github.com/pgmill/pgmill/transport"
)

// connection is a client of the shared broker that is not pgmill.
func (w scene) connection() *amqp.Connection {
	conn, err := amqp.Dial(testenv.AMQPURL(w.T))
	require.NoError(w.T, err)
	w.T.Cleanup(func() { _ = conn.Close() })
	return conn
}

func (w scene) channel() *amqp.Channel {
	ch, err := w.connection().Channel()
	require.NoError(w.T, err)
	return ch
}

func (w scene) cleanUpBroker() {
	ch := w.channel()
	w.T.Cleanup(func() {
		for _, suffix := range []string{"", ".error", ".unrouted", "-billing", "-billing.error", ":" + w.Topic, ":" + w.Other} {
			_, err := ch.QueueDelete(w.Service+suffix, false, false, false)
			assert.NoError(w.T, err)
		}
		for _, suffix := range []string{"", ".all", ".v1", ".v2", ".v7"} {
			assert.NoError(w.T, ch.ExchangeDelete(w.Topic+suffix, false, false))
			assert.NoError(w.T, ch.ExchangeDelete(w.Other+suffix, false, false))
		}
	})
}

func TestAMQPMessageIsPersistentOnItsVersionsExchange(t *testing.T) {
	w := onAMQP(t)
	got := make(chan *message.Message, 1)
	r := w.Open(w.Service).On(w.Topic, tt.Collect(got)).Consume()
	ch := w.channel()
	tap, err := ch.QueueDeclare("", false, true, true, false, nil)
	require.NoError(t, err)
	require.NoError(t, ch.ExchangeDeclare(w.Topic+".v7", "fanout", true, false, false, false, nil))
	require.NoError(t, ch.QueueBind(tap.Name, "", w.Topic+".v7", false, nil))
	deliveries, err := ch.Consume(tap.Name, "", true, false, false, false, nil)
	require.NoError(t, err)
	msg := tt.Event("id-7", "k")
	msg.Metadata["version"], msg.Metadata["contentType"] = "7", "application/x-protobuf"

	require.NoError(t, r.Publisher().Publish(w.Topic, msg))

	d := tt.Receive(t, deliveries)
	assert.Equal(t, []any{"id-7", "id-7", "application/x-protobuf", amqp.Persistent}, []any{d.MessageId, d.Headers["messageId"], d.ContentType, d.DeliveryMode})
	assert.Equal(t, "7", tt.Receive(t, got).Metadata["version"], "a subscriber gets versions that it has never heard of")
}

func TestAMQPReadsAnotherProducersMessage(t *testing.T) {
	w := onAMQP(t)
	w.Tune = func(c *transport.Config) { c.AMQP.Versions = 2 }
	got := make(chan *message.Message, 1)
	w.Open(w.Service).On(w.Topic, tt.Collect(got)).Consume()

	require.NoError(t, w.channel().Publish(w.Topic+".v2", "any key", false, false, amqp.Publishing{
		MessageId: "foreign", ContentType: "text/plain", Body: []byte("hello"),
		Headers: amqp.Table{
			"version": int32(2), "urgent": true, "aggregateId": nil, "bytes": []byte("abc"),
			"at": time.Date(2026, 9, 13, 12, 0, 0, 0, time.UTC), "list": []any{amqp.Table{"count": int64(1)}},
		},
	}))

	msg := tt.Receive(t, got)
	assert.Equal(t, "foreign", msg.UUID)
	assert.Equal(t, message.Metadata{
		"messageId": "foreign", "contentType": "text/plain", "version": "2", "urgent": "true", "bytes": "abc",
		"at": "2026-09-13T12:00:00.0000000+00:00", "list": `[{"count":1}]`,
	}, msg.Metadata)
}

func TestAMQPForeignMessageIsADeadLetterAndSurvivesItsReplay(t *testing.T) {
	t.Parallel()
	for name, tune := range map[string]func(*transport.Config){
		"quorum":          func(c *transport.Config) { c.AMQP.Quorum = true },
		"queue per topic": func(c *transport.Config) { c.AMQP.QueuePerTopic = true },
	} {
		t.Run(name, func(t *testing.T) {
			w := onAMQP(t)
			w.Tune = tune
			var mended atomic.Bool
			got := make(chan *message.Message, 1)
			r := w.Open(w.Service).On(w.Topic+","+w.Other, func(msg *message.Message) error {
				if !mended.Load() {
					return assert.AnError
				}
				return tt.Collect(got)(msg)
			}).Consume()
			huge := strings.Repeat("x", 128_000)

			require.NoError(t, w.channel().Publish(w.Other+".v1", "", false, false, amqp.Publishing{
				MessageId: "foreign", CorrelationId: "c-1", ReplyTo: "answers", Type: "Order", ContentEncoding: "gzip", AppId: "till",
				Headers: amqp.Table{"huge": huge, "x-delivery-count": int64(3)}, Body: []byte{0x1f, 0x8b, 0},
			}))

			assert.Equal(t, 3, tt.AwaitEntries(t, r.DeadLetters(), 1)[0].Attempts)
			mended.Store(true)
			_, err := r.DeadLetters().Resend(t.Context(), transport.Selection{All: true})
			require.NoError(t, err)
			msg := tt.Receive(t, got)
			assert.Equal(t, message.Payload{0x1f, 0x8b, 0}, msg.Payload)
			assert.Equal(t, message.Metadata{
				"messageId": "foreign", "correlation_id": "c-1", "replyTo": "answers", "type": "Order", "contentEncoding": "gzip", "appId": "till", "huge": huge,
			}, msg.Metadata)
		})
	}
}

func TestAMQPQueueOfAnotherKindFailsAtStart(t *testing.T) {
	w := onAMQP(t)
	w.Open(w.Service).On(w.Topic, tt.Apply("book")).Consume().Stop()
	w.Tune = func(c *transport.Config) { c.AMQP.Quorum = true }
	r := w.Open(w.Service).On(w.Topic, tt.Apply("book"))

	err := r.Run(t.Context(), r.Router)

	require.ErrorIs(t, err, pgmill.ErrConfig)
	assert.ErrorContains(t, err, "amqp.quorum")
}

func TestAMQPDeclaresAgainWhatWasDeleted(t *testing.T) {
	w := onAMQP(t)
	got := make(chan *message.Message, 64)
	r := w.Open(w.Service).On(w.Topic, tt.Collect(got)).Consume()
	require.NoError(t, r.Publisher().Publish(w.Topic, tt.Event("before", "k")))
	tt.Receive(t, got)
	ch := w.channel()

	require.NoError(t, ch.ExchangeDelete(w.Topic+".v1", false, false))
	_, err := ch.QueueDelete(w.Service, false, false, false)
	require.NoError(t, err)
	require.NoError(t, r.Publisher().Publish(w.Topic, tt.Event("after", "k")))

	assert.Equal(t, "after", tt.Receive(t, got).UUID)
}

func TestAMQPRefusalIsNoOutage(t *testing.T) {
	w := onAMQP(t)
	r := w.Open(w.Service)
	ch := w.channel()
	full, err := ch.QueueDeclare("", false, true, true, false, amqp.Table{"x-max-length": 1, "x-overflow": "reject-publish"})
	require.NoError(t, err)
	require.NoError(t, ch.ExchangeDeclare(w.Topic+".v1", "fanout", true, false, false, false, nil))
	require.NoError(t, ch.QueueBind(full.Name, "", w.Topic+".v1", false, nil))

	err = r.Publisher().Publish(w.Topic, tt.Event("fits", "k"), tt.Event("does not", "k"))
	results, _ := errors.AsType[failure.Each](err)
	require.Len(t, results, 2)
	require.NoError(t, results[0])
	require.ErrorContains(t, results[1], "refused")
	assert.False(t, pgerr.IsOutage(err))

	huge := tt.Event("huge", "k")
	huge.Metadata["note"] = strings.Repeat("x", 200<<10)
	err = r.Publisher().Publish(w.Other, huge)
	require.ErrorIs(t, err, pgmill.ErrTooLarge)
	assert.True(t, pgmill.IsPermanent(err))
	assert.True(t, pgmill.IsPermanent(r.Publisher().Publish("amq.direct", tt.Event("reserved", "k"))))

	assert.NoError(t, r.Publisher().Publish(w.Other, tt.Event("fine", "k")))
}

func TestAMQPMessageOverTheBrokersLimitIsTooLarge(t *testing.T) {
	w := onAMQP(t)
	config := w.Config(w.Service)
	config.AMQP.MaxMessageBytes, config.SQL.MaxMessageBytes = 1<<30, 1<<30
	require.ErrorContains(t, config.Validate(), "amqp.maxMessageBytes")
	require.ErrorContains(t, config.Validate(), "sql.maxMessageBytes")
	w.Tune = func(c *transport.Config) { c.AMQP.MaxMessageBytes = 64 << 20 }
	r := w.Open(w.Service)
	huge := message.NewMessage("huge", make([]byte, 16<<20+1))

	err := r.Publisher().Publish(w.Topic, huge, tt.Event("behind it", ""))

	if conn := w.connection(); strings.HasPrefix(conn.Properties["version"].(string), "3.") {
		require.NoError(t, err, "RabbitMQ 3 takes more than pgmill's cap")
		return
	}
	require.ErrorIs(t, err, pgmill.ErrTooLarge)
	assert.True(t, pgmill.IsPermanent(err))
	assert.False(t, pgerr.IsOutage(err))

	// Behind an unrouted message it is kept without being offered, and then must not hold up its topic.
	require.NoError(t, r.Publisher().Publish(w.Topic, tt.Event("1", ""), huge, tt.Event("2", "")))
	w.Open(w.Service+"-billing").On(w.Topic, tt.Apply("book"), w.Inbox.Middleware("book")).Consume()
	testenv.Eventually(t, "the refusal", func() bool {
		entries, err := r.Unrouted().List(t.Context(), 2)
		require.NoError(t, err)
		return len(entries) == 1 && strings.Contains(entries[0].Reason, "max_message_size")
	})
}

func TestAMQPDroppedTopicIsUnboundAndNothingElse(t *testing.T) {
	t.Parallel()
	for name, perTopic := range map[string]bool{"one queue": false, "queue per topic": true} {
		t.Run(name, func(t *testing.T) {
			w := onAMQP(t)
			w.Tune = func(c *transport.Config) { c.AMQP.QueuePerTopic, c.Consumer.RetireAfter = perTopic, time.Second }
			got := make(chan *message.Message, 1)
			w.Open(w.Service).On(w.Topic, tt.Collect(got)).On(w.Other, tt.Collect(got)).Consume().Stop()
			queue, ch := w.Service, w.channel()
			if perTopic {
				queue += ":" + w.Other
			}
			require.NoError(t, ch.QueueBind(queue, "by hand", w.Other+".v1", false, nil))
			r := w.Open(w.Service).On(w.Topic, tt.Collect(got))
			require.NoError(t, r.Publisher().Publish(w.Other, tt.Event("still wanted", "")))
			r.Consume()
			assert.Equal(t, "still wanted", tt.AwaitEntries(t, r.DeadLetters(), 1)[0].MessageID)

			second := tt.Event("", "")
			second.Metadata["version"] = "2"
			testenv.Eventually(t, "the topic to be unbound", func() bool {
				require.NoError(t, r.Publisher().Publish(w.Other, second))
				n, err := r.Unrouted().Count(t.Context())
				require.NoError(t, err)
				return n > 0
			})

			require.NoError(t, r.Publisher().Publish(w.Other, tt.Event("takes the operator's binding", "")))
			tt.AwaitEntries(t, r.Unrouted(), 1)
		})
	}
}
