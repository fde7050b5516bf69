package transport_test

import (
	"context"
	"database/sql"
	"testing"

	"github.com/ThreeDotsLabs/watermill"
	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	wsql "github.com/ThreeDotsLabs/watermill-sql/v3/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/trace"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/outboxforwarder"
	"github.com/pgmill/pgmill/transport"
)

// closing has a test close what a constructor returns.
func closing[C interface{ Close() error }](c C, err error) func(*testing.T) C {
	return func(t *testing.T) C {
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, c.Close()) })
		return c
	}
}

func (w *world) stockDB() *sql.DB { return closing(sql.Open("pgx", w.pool.Config().ConnString()))(w.t) }

func (w *world) stockSQLPublisher(schema wsql.DefaultPostgreSQLSchema) message.Publisher {
	return closing(wsql.NewPublisher(w.stockDB(), wsql.PublisherConfig{SchemaAdapter: schema, AutoInitializeSchema: true}, nil))(w.t)
}

func (w *world) stockSQLSubscriber(schema wsql.DefaultPostgreSQLSchema, group string) message.Subscriber {
	return closing(wsql.NewSubscriber(w.stockDB(), wsql.SubscriberConfig{
		ConsumerGroup: group, SchemaAdapter: schema, OffsetsAdapter: wsql.DefaultPostgreSQLOffsetsAdapter{}, InitializeSchema: true,
	}, nil))(w.t)
}

// acked returns a stock subscriber's messages, which it acks.
func acked(t *testing.T, subscriber message.Subscriber, topic string) <-chan *message.Message {
	messages, err := subscriber.Subscribe(t.Context(), topic)
	require.NoError(t, err)
	got := make(chan *message.Message, 100)
	go func() {
		for msg := range messages {
			msg.Ack()
			got <- msg
		}
	}()
	return got
}

func TestStockSQLServiceIsANeighbourOnAnyTransport(t *testing.T) {
	t.Parallel()
	for _, name := range []string{transport.Local, transport.PGMQQueue, transport.PGMQTopics, transport.AMQP, transport.SQL} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newWorld(t, name)
			stock := wsql.DefaultPostgreSQLSchema{}
			fromUs := acked(t, w.stockSQLSubscriber(stock, "stock"), w.other)
			require.NoError(t, w.stockSQLPublisher(stock).Publish(w.topic, sequence(0, 5)...))
			w.tune = func(c *transport.Config) {
				c.Neighbours = []transport.Neighbour{{Subscriber: w.stockSQLSubscriber(stock, w.service), Topics: []string{w.topic}}}
				c.Forwarder.Destinations = []outboxforwarder.Destination{{Name: "stock", Publisher: w.stockSQLPublisher(stock)}}
			}

			r := w.open(w.service).on(w.topic, func(msg *message.Message) error {
				if msg.UUID == "2" {
					return assert.AnError
				}
				return apply("book")(msg)
			}, w.inbox.Middleware("book")).start()
			w.commit(w.other, sequence(0, 5)...)

			w.awaitEffects("book", "0", "1", "3", "4")
			letter := awaitEntries(t, r.DeadLetters(), 1)[0]
			assert.Equal(t, []any{"2", w.topic, 3}, []any{letter.MessageID, letter.Topic, letter.Attempts})
			expectNumbers(t, fromUs, 0, 5)
		})
	}
}

func TestStockSQLServiceCanShareTheLog(t *testing.T) {
	w := sqlWorld(t)
	log := wsql.DefaultPostgreSQLSchema{GenerateMessagesTableName: func(string) string { return "pgmill.sql_messages" }}
	got := make(chan *message.Message, 2)
	r := w.open(w.service).on(w.topic, collect(got)).consume()
	stock, named := w.stockSQLPublisher(log), event("0", "k")
	named.Metadata["name"] = w.topic

	require.ErrorContains(t, stock.Publish(w.topic, event("nameless", "k")), `set its "name" metadata`)
	require.NoError(t, stock.Publish(w.topic, named))
	require.NoError(t, r.Publisher().Publish(w.topic, event("1", "k")))

	expectNumbers(t, got, 0, 2)
	expectNumbers(t, acked(t, w.stockSQLSubscriber(log, ""), "log"), 0, 2)
}

func TestStockAMQPPubSubNeedsNoSetUp(t *testing.T) {
	w := amqpWorld(t)
	config := wamqp.NewDurablePubSubConfig(testenv.AMQPURL(t), wamqp.GenerateQueueNameConstant(w.service+"-billing"))
	fromUs := acked(t, closing(wamqp.NewSubscriber(config, nil))(t), w.other)
	stock := closing(wamqp.NewPublisher(config, nil))(t)
	got := make(chan *message.Message, 8)
	r := w.open(w.service).on(w.topic, collect(got)).on(w.other, collect(got)).consume()

	require.NoError(t, stock.Publish(w.topic, sequence(0, 3)...))
	expectNumbers(t, got, 0, 3)
	messages := sequence(3, 6)
	messages[1].Metadata["version"] = "2"
	require.NoError(t, r.Publisher().Publish(w.other, messages...))

	expectNumbers(t, fromUs, 3, 6)
	expectNumbers(t, got, 3, 6)
}

func TestAMQPLeavesAnotherKindOfExchangeWithTheTopicsNameAlone(t *testing.T) {
	w := amqpWorld(t)
	require.NoError(t, w.channel().ExchangeDeclare(w.topic, "direct", true, false, false, false, nil))
	got := make(chan *message.Message, 1)
	r := w.open(w.service).on(w.topic, collect(got)).consume()

	require.NoError(t, r.Publisher().Publish(w.topic, sequence(0, 1)...))

	expectNumbers(t, got, 0, 1)
}

func TestStockAMQPQueueIsANeighbourOfTwoReplicas(t *testing.T) {
	t.Parallel()
	w := newWorld(t, transport.PGMQQueue)
	w.cleanUpBroker()
	theirs, ours := w.service+".error", w.service // Queues that are cleaned up.
	config := wamqp.NewDurableQueueConfig(testenv.AMQPURL(t))
	fromUs := acked(t, closing(wamqp.NewSubscriber(config, nil))(t), theirs)
	stock := closing(wamqp.NewPublisher(config, nil))(t)
	w.tune = func(c *transport.Config) {
		c.Neighbours = []transport.Neighbour{{Subscriber: closing(wamqp.NewSubscriber(config, nil))(t), Topics: []string{ours}, ByName: true}}
		c.Forwarder.Destinations = []outboxforwarder.Destination{{Name: "stock", Publisher: stock}}
	}
	got := make(chan *message.Message, 60)
	first := w.open(w.service).on(w.topic, collect(got)).consume()
	w.open(w.service).on(w.topic, collect(got)).start()
	messages := sequence(0, 60)
	for _, msg := range messages {
		msg.Metadata["name"] = w.topic
	}

	require.NoError(t, stock.Publish(ours, messages...))
	expectNumbers(t, got, 0, 10)
	first.stop()
	w.commit(theirs, sequence(0, 3)...)

	expectNumbers(t, got, 10, 60)
	expectNumbers(t, fromUs, 0, 3)
}

func TestNeighbourThatCannotWorkIsRefused(t *testing.T) {
	w := sqlWorld(t)
	pubSub := gochannel.NewGoChannel(gochannel.Config{}, nil)
	defer pubSub.Close()
	good := transport.Neighbour{Subscriber: pubSub, Topics: []string{w.other}}
	for _, neighbours := range [][]transport.Neighbour{{{Topics: good.Topics}}, {{Subscriber: pubSub}}, {good, good}} {
		require.ErrorIs(t, transport.Config{Neighbours: neighbours}.Validate(), pgmill.ErrConfig)
	}
	w.tune = func(c *transport.Config) { c.Neighbours = []transport.Neighbour{good} }
	r := w.open(w.service).on(w.topic, apply("book"))

	assert.ErrorContains(t, r.Run(t.Context(), r.router), "no handler is subscribed")
}

func TestStoredMessageIsHandledInThePublishersTrace(t *testing.T) {
	t.Parallel()
	inTrace := func(ctx context.Context, id byte) context.Context {
		return trace.ContextWithSpanContext(ctx, trace.NewSpanContext(trace.SpanContextConfig{TraceID: trace.TraceID{id}, SpanID: trace.SpanID{id}}))
	}
	for _, name := range []string{transport.AMQP, transport.SQL} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newWorld(t, name)
			pubSub := gochannel.NewGoChannel(gochannel.Config{}, watermill.NopLogger{})
			t.Cleanup(func() { assert.NoError(t, pubSub.Close()) })
			w.tune = func(c *transport.Config) {
				c.Neighbours = []transport.Neighbour{{Subscriber: pubSub, Topics: []string{w.topic}}}
			}
			got := make(chan *message.Message, 1)
			r := w.open(w.service).on(w.topic, collect(got))
			r.ctx = inTrace(r.ctx, 1)
			r.consume()

			require.NoError(t, r.Publisher().Publish(w.topic, message.NewMessageWithContext(inTrace(t.Context(), 2), "traced", nil)))
			assert.Equal(t, trace.TraceID{2}, trace.SpanContextFromContext(receive(t, got).Context()).TraceID())

			require.NoError(t, pubSub.Publish(w.topic, event("not traced", "")))
			msg := receive(t, got)
			assert.NotEqual(t, trace.TraceID{1}, trace.SpanContextFromContext(msg.Context()).TraceID())
			assert.NotContains(t, msg.Metadata, "traceparent")
		})
	}
}
