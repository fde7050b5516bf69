package outboxforwarder_test

import (
	"context"
	"database/sql"
	"slices"
	"testing"
	"time"

	wsql "github.com/ThreeDotsLabs/watermill-sql/v3/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/components/forwarder"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/outboxforwarder"
)

// stock is Watermill's own forwarder on watermill-sql.
type stock struct {
	t          *testing.T
	db         *sql.DB
	schema     wsql.DefaultPostgreSQLSchema
	subscriber *wsql.Subscriber
}

func newStock(t *testing.T, url string, schema wsql.DefaultPostgreSQLSchema) *stock {
	db := stdlib.OpenDBFromPool(testenv.Connect(t, url))
	t.Cleanup(func() { require.NoError(t, db.Close()) })
	subscriber, err := wsql.NewSubscriber(db, wsql.SubscriberConfig{
		ConsumerGroup: "forwarder", SchemaAdapter: schema, OffsetsAdapter: wsql.DefaultPostgreSQLOffsetsAdapter{},
		PollInterval: 5 * time.Millisecond, RetryInterval: 5 * time.Millisecond,
	}, testenv.Logger(t))
	require.NoError(t, err)
	require.NoError(t, subscriber.SubscribeInitialize("forwarder_topic"))
	return &stock{t, db, schema, subscriber}
}

func (s *stock) write(db wsql.ContextExecutor, msgs ...*message.Message) error {
	p, err := wsql.NewPublisher(db, wsql.PublisherConfig{SchemaAdapter: s.schema}, testenv.Logger(s.t))
	if err != nil {
		return err
	}
	return forwarder.NewPublisher(p, forwarder.PublisherConfig{}).Publish(topic, msgs...)
}

func (s *stock) run(to message.Publisher) {
	f, err := forwarder.NewForwarder(s.subscriber, to, testenv.Logger(s.t), forwarder.Config{})
	require.NoError(s.t, err)
	ended := make(chan error, 1)
	go func() { ended <- f.Run(context.Background()) }()
	receive(s.t, f.Running())
	s.t.Cleanup(func() {
		require.NoError(s.t, f.Close())
		require.NoError(s.t, receive(s.t, ended))
		require.NoError(s.t, s.subscriber.Close())
	})
}

func TestARollingMoveFromTheStockForwarderLosesAndRepeatsNothing(t *testing.T) {
	o := newOutbox(t)
	old, b, msgs := newStock(t, o.url(), wsql.DefaultPostgreSQLSchema{}), &broker{}, series(400, 3)
	old.run(b)
	require.NoError(t, old.write(old.db, msgs[:100]...))
	b.await(t, 100)

	// The stock forwarder stalls behind an open writer, so rows are pending.
	open, err := old.db.BeginTx(t.Context(), nil)
	require.NoError(t, err)
	defer open.Rollback()
	require.NoError(t, old.write(open, keyed("late", "late")))
	require.NoError(t, old.write(old.db, msgs[100:300]...))
	adopted := make(chan int64, 1)
	go func() {
		moved, err := o.admin.Adopt(t.Context(), outboxforwarder.Stock{})
		assert.NoError(t, err)
		adopted <- moved
	}()
	testenv.Eventually(t, "Adopt to wait for the writer", func() bool {
		return o.count(`select count(*) from pg_locks where relation = 'watermill_forwarder_topic'::regclass and not granted`) > 0
	})
	require.NoError(t, open.Commit())
	assert.EqualValues(t, 201, receive(t, adopted))

	o.run(to(b))
	for pair := range slices.Chunk(msgs[300:], 2) {
		require.NoError(t, old.write(old.db, pair[0]))
		o.write(pair[1])
	}
	moved, err := o.admin.Adopt(t.Context(), outboxforwarder.Stock{})
	require.NoError(t, err)
	assert.Zero(t, moved)
	o.settles(0, 0)
	assert.Equal(t, byKey(append(msgs, keyed("late", "late"))), byKey(b.messages()))
}

func TestAdoptedMessagesKeepTheirTopicBytesAndMetadata(t *testing.T) {
	o := newOutbox(t)
	const table = `public."old; events"`
	old, b := newStock(t, o.url(), wsql.DefaultPostgreSQLSchema{
		GenerateMessagesTableName: func(string) string { return table },
		GeneratePayloadType:       func(string) string { return "BYTEA" },
	}), &broker{}
	msgs := series(len(awkwardPayloads), 1)
	for i, msg := range msgs {
		msg.Payload, msg.Metadata["note"] = awkwardPayloads[i], "é\\u0000\x00"
	}
	require.NoError(t, old.write(old.db, msgs...))
	_, err := o.admin.Adopt(t.Context(), outboxforwarder.Stock{MessagesTable: table})
	require.NoError(t, err)
	require.NoError(t, old.write(old.db, &message.Message{UUID: "bare"}))

	o.run(to(b))
	got := b.await(t, len(msgs)+1)
	assert.Equal(t, slices.Repeat([]string{topic}, len(got)), b.topics)
	for i, msg := range slices.DeleteFunc(got, func(msg *message.Message) bool { return msg.UUID == "bare" }) {
		assert.Equal(t, msgs[i].Payload, msg.Payload)
		assert.Equal(t, message.Metadata{"messageId": msgs[i].UUID, "aggregateId": "k0", "note": "é\\u0000\uFFFD"}, msg.Metadata)
	}
}

func TestAdoptChangesNothingWhenItCannotBeSure(t *testing.T) {
	o := newOutbox(t)
	old := newStock(t, o.url(), wsql.DefaultPostgreSQLSchema{})
	require.NoError(t, old.write(old.db, keyed("a", "a1")))
	adopt := func(s outboxforwarder.Stock) error {
		_, err := o.admin.Adopt(t.Context(), s)
		return err
	}
	assert.ErrorContains(t, adopt(outboxforwarder.Stock{Topic: "other"}), "does not exist")

	o.exec(`insert into watermill_forwarder_topic (uuid, payload, transaction_id) values ('x', '{}', pg_current_xact_id())`)
	assert.ErrorContains(t, adopt(outboxforwarder.Stock{}), "offset 2 of watermill_forwarder_topic is not a forwarder's envelope")

	o.exec(`insert into watermill_offsets_forwarder_topic values ('one', 0, '0'), ('two', 0, '0')`)
	assert.ErrorIs(t, adopt(outboxforwarder.Stock{}), pgmill.ErrConfig)

	require.NoError(t, old.write(old.db, keyed("a", "a2")))
	assert.Equal(t, 3, o.count(`select count(*) from watermill_forwarder_topic`))
	assert.Zero(t, o.stats().Pending)
}
