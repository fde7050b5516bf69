package transport_test

import (
	"context"
	"crypto/rand"
	"database/sql"
	"strings"
	"testing"

	"github.com/ThreeDotsLabs/watermill"
	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	wsql "github.com/ThreeDotsLabs/watermill-sql/v3/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"github.com/jackc/pgx/v5/pgxpool"
	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/trace"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/testenv"
	tt "github.com/pgmill/pgmill/internal/transporttest"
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

func (w scene) stockDB() *sql.DB { return closing(sql.Open("pgx", w.Pool.Config().ConnString()))(w.T) }

func (w scene) stockSQLPublisher(schema wsql.DefaultPostgreSQLSchema) message.Publisher {
	return closing(wsql.NewPublisher(w.stockDB(), wsql.PublisherConfig{SchemaAdapter: schema, AutoInitializeSchema: true}, nil))(w.T)
}

func (w scene) stockSQLSubscriber(schema wsql.DefaultPostgreSQLSchema, group string) message.Subscriber {
	return closing(wsql.NewSubscriber(w.stockDB(), wsql.SubscriberConfig{
		ConsumerGroup: group, SchemaAdapter: schema, OffsetsAdapter: wsql.DefaultPostgreSQLOffsetsAdapter{}, InitializeSchema: true,
	}, nil))(w.T)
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
			w := newScene(t, name)
			stock := wsql.DefaultPostgreSQLSchema{}
			fromUs := acked(t, w.stockSQLSubscriber(stock, "stock"), w.Other)
			require.NoError(t, w.stockSQLPublisher(stock).Publish(w.Topic, sequence(0, 5)...))
			w.Tune = func(c *transport.Config) {
				c.Neighbours = []transport.Neighbour{{Subscriber: w.stockSQLSubscriber(stock, w.Service), Topics: []string{w.Topic}}}
				c.Forwarder.Destinations = []outboxforwarder.Destination{{Name: "stock", Publisher: w.stockSQLPublisher(stock)}}
			}

			r := w.Open(w.Service).On(w.Topic, func(msg *message.Message) error {
				if msg.UUID == "2" {
					return assert.AnError
				}
				return tt.Apply("book")(msg)
			}, w.Inbox.Middleware("book")).Start()
			w.Commit(w.Other, sequence(0, 5)...)

			w.AwaitEffects("book", "0", "1", "3", "4")
			letter := tt.AwaitEntries(t, r.DeadLetters(), 1)[0]
			assert.Equal(t, []any{"2", w.Topic, 3}, []any{letter.MessageID, letter.Topic, letter.Attempts})
			expectNumbers(t, fromUs, 0, 5)
		})
	}
}

func TestStockSQLServiceCanShareTheLog(t *testing.T) {
	w := onSQL(t)
	log := wsql.DefaultPostgreSQLSchema{GenerateMessagesTableName: func(string) string { return "pgmill.sql_messages" }}
	got := make(chan *message.Message, 2)
	r := w.Open(w.Service).On(w.Topic, tt.Collect(got)).Consume()
	stock, named := w.stockSQLPublisher(log), tt.Event("0", "k")
	named.Metadata["name"] = w.Topic

	require.ErrorContains(t, stock.Publish(w.Topic, tt.Event("nameless", "k")), `set its "name" metadata`)
	require.NoError(t, stock.Publish(w.Topic, named))
	require.NoError(t, r.Publisher().Publish(w.Topic, tt.Event("1", "k")))

	expectNumbers(t, got, 0, 2)
	expectNumbers(t, acked(t, w.stockSQLSubscriber(log, ""), "log"), 0, 2)
}

func TestStockAMQPPubSubNeedsNoSetUp(t *testing.T) {
	w := onAMQP(t)
	config := wamqp.NewDurablePubSubConfig(testenv.AMQPURL(t), wamqp.GenerateQueueNameConstant(w.Service+"-billing"))
	fromUs := acked(t, closing(wamqp.NewSubscriber(config, watermill.NopLogger{}))(t), w.Other)
	stock := closing(wamqp.NewPublisher(config, watermill.NopLogger{}))(t)
	got := make(chan *message.Message, 8)
	r := w.Open(w.Service).On(w.Topic, tt.Collect(got)).On(w.Other, tt.Collect(got)).Consume()

	require.NoError(t, stock.Publish(w.Topic, sequence(0, 3)...))
	expectNumbers(t, got, 0, 3)
	messages := sequence(3, 6)
	messages[1].Metadata["version"] = "2"
	require.NoError(t, r.Publisher().Publish(w.Other, messages...))

	expectNumbers(t, fromUs, 3, 6)
	expectNumbers(t, got, 3, 6)
}

func TestAMQPLeavesAnotherKindOfExchangeWithTheTopicsNameAlone(t *testing.T) {
	w := onAMQP(t)
	require.NoError(t, w.channel().ExchangeDeclare(w.Topic, "direct", true, false, false, false, nil))
	got := make(chan *message.Message, 1)
	r := w.Open(w.Service).On(w.Topic, tt.Collect(got)).Consume()

	require.NoError(t, r.Publisher().Publish(w.Topic, sequence(0, 1)...))

	expectNumbers(t, got, 0, 1)
}

func TestStockAMQPQueueIsANeighbourOfTwoReplicas(t *testing.T) {
	t.Parallel()
	w := newScene(t, transport.PGMQQueue)
	w.cleanUpBroker()
	theirs, ours := w.Service+".error", w.Service // Queues that are cleaned up.
	config := wamqp.NewDurableQueueConfig(testenv.AMQPURL(t))
	fromUs := acked(t, closing(wamqp.NewSubscriber(config, watermill.NopLogger{}))(t), theirs)
	stock := closing(wamqp.NewPublisher(config, watermill.NopLogger{}))(t)
	w.Tune = func(c *transport.Config) {
		c.Neighbours = []transport.Neighbour{{Subscriber: closing(wamqp.NewSubscriber(config, watermill.NopLogger{}))(t), Topics: []string{ours}, ByName: true}}
		c.Forwarder.Destinations = []outboxforwarder.Destination{{Name: "stock", Publisher: stock}}
	}
	got := make(chan *message.Message, 60)
	first := w.Open(w.Service).On(w.Topic, tt.Collect(got)).Consume()
	w.Open(w.Service).On(w.Topic, tt.Collect(got)).Start()
	messages := sequence(0, 60)
	for _, msg := range messages {
		msg.Metadata["name"] = w.Topic
	}

	require.NoError(t, stock.Publish(ours, messages...))
	expectNumbers(t, got, 0, 10)
	first.Stop()
	w.Commit(theirs, sequence(0, 3)...)

	expectNumbers(t, got, 10, 60)
	expectNumbers(t, fromUs, 0, 3)
}

func TestNeighbourThatCannotWorkIsRefused(t *testing.T) {
	w := onSQL(t)
	pubSub := gochannel.NewGoChannel(gochannel.Config{}, nil)
	defer pubSub.Close()
	good := transport.Neighbour{Subscriber: pubSub, Topics: []string{w.Other}}
	for _, neighbours := range [][]transport.Neighbour{{{Topics: good.Topics}}, {{Subscriber: pubSub}}, {good, good}} {
		require.ErrorIs(t, transport.Config{Neighbours: neighbours}.Validate(), pgmill.ErrConfig)
	}
	w.Tune = func(c *transport.Config) { c.Neighbours = []transport.Neighbour{good} }
	r := w.Open(w.Service).On(w.Topic, tt.Apply("book"))

	assert.ErrorContains(t, r.Run(t.Context(), r.Router), "no handler is subscribed")
}

func TestStoredMessageIsNotHandledInTheTraceOfRun(t *testing.T) {
	t.Parallel()
	inTrace := func(ctx context.Context, id byte) context.Context {
		return trace.ContextWithSpanContext(ctx, trace.NewSpanContext(trace.SpanContextConfig{TraceID: trace.TraceID{id}, SpanID: trace.SpanID{id}}))
	}
	for _, name := range []string{transport.PGMQQueue, transport.SQL} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newScene(t, name)
			pubSub := gochannel.NewGoChannel(gochannel.Config{}, watermill.NopLogger{})
			t.Cleanup(func() { assert.NoError(t, pubSub.Close()) })
			w.Tune = func(c *transport.Config) {
				c.Neighbours = []transport.Neighbour{{Subscriber: pubSub, Topics: []string{w.Topic}}}
			}
			got := make(chan *message.Message, 1)
			r := w.Open(w.Service).On(w.Topic, tt.Collect(got))
			ended := make(chan error)
			go func() { ended <- r.Run(inTrace(t.Context(), 1), r.Router) }()
			t.Cleanup(func() { assert.NoError(t, <-ended) })
			tt.Receive(t, r.Running())

			require.NoError(t, pubSub.Publish(w.Topic, tt.Event("not traced", "")))
			msg := tt.Receive(t, got)
			assert.NotEqual(t, trace.TraceID{1}, trace.SpanContextFromContext(msg.Context()).TraceID())
			assert.NotContains(t, msg.Metadata, "traceparent")
		})
	}
}

func TestRegisteredTransportWithOneTopicKeepsOrderAcrossTopics(t *testing.T) {
	t.Parallel()
	name := "one-topic-" + strings.ToLower(rand.Text())
	require.NoError(t, transport.Register(name, func(context.Context, *pgxpool.Pool, transport.Config, watermill.LoggerAdapter) (transport.Custom, error) {
		pubSub := gochannel.NewGoChannel(gochannel.Config{BlockPublishUntilSubscriberAck: true}, nil)
		return transport.Custom{Publisher: pubSub, Subscriber: pubSub, Topic: "events"}, nil
	}))
	w := newScene(t, name)
	got := make(chan *message.Message, 4)
	r := w.Open(w.Service).On(w.Topic, tt.Collect(got)).On(w.Other, tt.Collect(got)).Consume()

	require.NoError(t, r.Publisher().Publish("another.services-topic", tt.Event("not ours", "k")))
	for n := range 4 {
		require.NoError(t, r.Publisher().Publish([]string{w.Topic, w.Other}[n%2], sequence(n, n+1)...))
	}

	assert.Equal(t, message.Metadata{"messageId": "0", "aggregateId": "k"}, tt.Receive(t, got).Metadata)
	expectNumbers(t, got, 1, 4)
	assert.Zero(t, w.number(`select count(*) from pgmill.queue_archive`))
}
