package outboxforwarder_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/delay"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/google/uuid"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/outboxforwarder"
)

func TestMessagesExistOnlyIfTheTransactionCommits(t *testing.T) {
	o := newOutbox(t)
	require.ErrorIs(t, pgmill.InTx(t.Context(), o.pool, func(ctx context.Context, _ pgx.Tx) error {
		require.NoError(t, publishUnder(ctx, o.publisher, topic, series(3, 1)...))
		return errRefused
	}), errRefused)
	assert.ErrorIs(t, o.publisher.Publish(topic, keyed("a", "a1")), pgmill.ErrNoTx)
	assert.NoError(t, o.publisher.Publish(topic))
	assert.Zero(t, o.stats().Pending)

	require.NoError(t, o.publisher.Close())
	o.write(keyed("a", "a1"))
	assert.EqualValues(t, 1, o.stats().Pending)
}

func TestBadInputLeavesTheTransactionUsableAndWritesNothing(t *testing.T) {
	o := newOutbox(t)
	small, err := outboxforwarder.NewPublisher(o.pool, outboxforwarder.PublisherConfig{MaxMessageBytes: 100}, nil)
	require.NoError(t, err)
	badDelay := keyed("a", "bad")
	badDelay.Metadata.Set(delay.DelayedUntilKey, "tomorrow")
	require.NoError(t, pgmill.InTx(t.Context(), o.pool, func(ctx context.Context, _ pgx.Tx) error {
		assert.ErrorIs(t, publishUnder(ctx, small, topic, keyed("a", "a1"), message.NewMessage("big", make([]byte, 100))), pgmill.ErrTooLarge)
		assert.ErrorIs(t, publishUnder(ctx, small, topic, keyed("a", "a2"), badDelay), pgmill.ErrConfig)
		assert.ErrorIs(t, small.Publish(topic, nil), pgmill.ErrConfig)
		return publishUnder(ctx, small, topic, keyed("a", "a3"))
	}))
	assert.EqualValues(t, 1, o.stats().Pending)
}

func TestATransactionOfAnotherDatabaseIsRefused(t *testing.T) {
	o := newOutbox(t)
	other := outboxIn(t, testenv.Pool(t), "")
	err := pgmill.InTx(t.Context(), other.pool, func(ctx context.Context, _ pgx.Tx) error {
		return publishUnder(ctx, o.publisher, topic, keyed("a", "a1"))
	})
	assert.ErrorIs(t, err, pgmill.ErrOtherDatabase)
}

func TestEachSchemaHasAnOutboxOfItsOwn(t *testing.T) {
	o := newOutbox(t)
	b := &broker{}
	c := to(b)
	c.Schema = "Billing-2"
	_, err := outboxforwarder.NewForwarder(o.pool, c, nil)
	assert.ErrorIs(t, err, pgmill.ErrNotMigrated)
	_, err = outboxforwarder.NewPublisher(o.pool, outboxforwarder.PublisherConfig{Schema: c.Schema}, nil)
	assert.ErrorIs(t, err, pgmill.ErrNotMigrated)
	_, err = outboxforwarder.NewAdmin(o.pool, c.Schema)
	assert.ErrorIs(t, err, pgmill.ErrNotMigrated)

	billing := outboxIn(t, o.pool, c.Schema)
	o.write(keyed("a", "other"))
	billing.write(keyed("a", "go"))
	billing.exec(`select "Billing-2".publish('orders', '1', '{"messageId": "sql", "aggregateId": "a"}')`)
	billing.run(c)
	billing.settles(0, 0)
	assert.Equal(t, []string{"go", "sql"}, b.ids())
	assert.EqualValues(t, 1, o.stats().Pending)
}

var awkwardPayloads = [][]byte{
	[]byte(`{"z": [],  "a":1, "a":2, "huge": 123456789012345678901234567890123456789, "e": 1E400, "nul": "\u0000"}`),
	{}, {0, 0xff, '\\', '\''}, []byte(strings.Repeat("large", 1<<18)),
}

func TestBytesTopicsAndMetadataArriveExactly(t *testing.T) {
	o := newOutbox(t)
	b := &broker{}
	var want []*message.Message
	var topics []string
	for _, topic := range []string{"", "it's; \"a\" {{schema}} topic", "nul\x00\xff", strings.Repeat("long", 5000)} {
		from := len(want)
		for _, payload := range awkwardPayloads {
			msg := message.NewMessage(fmt.Sprint("id\x00", len(want)), payload)
			msg.Metadata = message.Metadata{"aggregateId": "a", "messageId": msg.UUID, "empty": "", "k\x00": "\xff", "pgmill-mine": "\"\\\n"}
			want, topics = append(want, msg), append(topics, topic)
		}
		o.writeTo(topic, want[from])
		o.writeTo(topic, want[from+1:]...)
	}
	o.run(to(b))
	for i, got := range b.await(t, len(want)) {
		require.True(t, want[i].Equals(got), "message %d has metadata %q", i, got.Metadata)
	}
	assert.Equal(t, topics, b.topics)
}

func TestADatabaseSQLTransactionCanPublish(t *testing.T) {
	o := newOutbox(t)
	db := stdlib.OpenDBFromPool(o.pool)
	defer db.Close()
	msgs, b := series(5, 1), &broker{}
	o.run(to(b))
	tx, err := db.BeginTx(t.Context(), nil)
	require.NoError(t, err)
	defer tx.Rollback()
	ctx := pgmill.WithSQLTx(t.Context(), tx)
	require.NoError(t, publishUnder(ctx, o.publisher, topic, msgs[0]))
	require.NoError(t, publishUnder(ctx, o.publisher, topic, msgs[1:]...))
	assert.Zero(t, o.stats().Pending)
	require.NoError(t, tx.Commit())
	assert.Equal(t, idsOf(msgs), idsOf(b.await(t, 5)))
}

func TestPublishFromSQLFillsInTheEnvelope(t *testing.T) {
	o := newOutbox(t)
	b := &broker{}
	o.run(to(b))
	var id string
	require.NoError(t, o.pool.QueryRow(t.Context(),
		`select pgmill.publish('ordering.order-placed', '{"n": 1}', '{"version": 2, "aggregateId": null, "name": ""}')`).Scan(&id))

	got := b.await(t, 1)[0]
	assert.Equal(t, id, got.UUID)
	assert.EqualValues(t, 7, uuid.MustParse(id).Version())
	assert.Equal(t, uuid.RFC4122, uuid.MustParse(id).Variant())
	assert.JSONEq(t, `{"n": 1}`, string(got.Payload))
	occurred, err := time.Parse("2006-01-02T15:04:05.0000000+00:00", got.Metadata["occurredAt"])
	require.NoError(t, err)
	assert.WithinDuration(t, time.Now(), occurred, 10*time.Minute)
	delete(got.Metadata, "occurredAt")
	assert.Equal(t, message.Metadata{"messageId": id, "name": "ordering.order-placed", "version": "2", "contentType": "application/json"}, got.Metadata)
}

func TestPublishFromSQLHonoursDelaysAndRefusesBadInput(t *testing.T) {
	o := newOutbox(t)
	o.exec(`select pgmill.publish('a', '1', '{"_watermill_delayed_for": "1h30m0.5s"}'),
		pgmill.publish('a', '1', jsonb_build_object('_watermill_delayed_until', now() + interval '90 minutes'))`)
	assert.Equal(t, 2, o.count(`select count(*) from pgmill.outbox where due_at - created_at between '90 minutes' and '91 minutes'`))
	for _, args := range []string{`null, '1'`, `'a', null`, `'a', '1', '[]'`, `'a', to_jsonb(repeat('x', 1 << 24))`} {
		_, err := o.pool.Exec(t.Context(), `select pgmill.publish(`+args+`)`)
		assert.ErrorContains(t, err, "pgmill: ")
	}
}

func TestATriggerCanPublish(t *testing.T) {
	o := newOutbox(t)
	b := &broker{}
	o.run(to(b))
	o.exec(`create table orders (id int);
		create function announce() returns trigger language plpgsql as $$ begin
			perform pgmill.publish('orders', to_jsonb(new), '{"aggregateId": "a"}');
			return null;
		end $$;
		create trigger announce after insert on orders for each row execute function announce()`)
	o.exec(`insert into orders values (1), (2)`)
	got := b.await(t, 2)
	assert.JSONEq(t, `{"id": 1}`, string(got[0].Payload))
	assert.JSONEq(t, `{"id": 2}`, string(got[1].Payload))
}

func TestARowInsertedWithoutAnIDKeepsTheOneItIsGiven(t *testing.T) {
	o := newOutbox(t)
	first, second := &broker{}, &broker{}
	o.exec(`insert into pgmill.outbox (topic, headers, payload) values ('a', '[1]', '')`)
	o.run(to(first, destination{Name: "second", Publisher: second}))
	o.settles(0, 0)
	assert.NotEmpty(t, first.ids()[0])
	assert.Equal(t, first.ids(), second.ids())
}
