package outboxforwarder_test

import (
	"context"
	"fmt"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/outboxforwarder"
	"github.com/pgmill/pgmill/pgmqpubsub"
)

func TestMain(m *testing.M) { testenv.Main(m) }

type (
	config      = outboxforwarder.Config
	destination = outboxforwarder.Destination
	filter      = outboxforwarder.Filter
)

const topic = "orders"

// outbox is a migrated database of one test's own.
type outbox struct {
	t         *testing.T
	pool      *pgxpool.Pool
	publisher *outboxforwarder.Publisher
	admin     *outboxforwarder.Admin
	log       *testenv.Recorder
}

// newOutbox also makes the test parallel.
func newOutbox(t *testing.T) *outbox {
	t.Parallel()
	return outboxIn(t, testenv.Pool(t), "")
}

func outboxIn(t *testing.T, pool *pgxpool.Pool, schema string) *outbox {
	require.NoError(t, pgmill.Migrate(t.Context(), pool, schema))
	publisher, err := outboxforwarder.NewPublisher(pool, outboxforwarder.PublisherConfig{Schema: schema}, nil)
	require.NoError(t, err)
	admin, err := outboxforwarder.NewAdmin(pool, schema)
	require.NoError(t, err)
	return &outbox{t, pool, publisher, admin, testenv.Logger(t)}
}

func (o *outbox) url() string { return o.pool.Config().ConnString() }

// keyed returns a message whose id is also its payload.
func keyed(key, id string) *message.Message {
	msg := message.NewMessage(id, fmt.Appendf(nil, "%q", id))
	msg.Metadata.Set("aggregateId", key)
	return msg
}

// series returns n messages with the ids m0000, m0001 and so on, dealt to keys in turn.
func series(n, keys int) []*message.Message {
	msgs := make([]*message.Message, n)
	for i := range msgs {
		msgs[i] = keyed(fmt.Sprint("k", i%keys), fmt.Sprintf("m%04d", i))
	}
	return msgs
}

func idsOf(msgs []*message.Message) (ids []string) {
	for _, msg := range msgs {
		ids = append(ids, msg.UUID)
	}
	return ids
}

func byKey(msgs []*message.Message) map[string][]string {
	ids := map[string][]string{}
	for _, msg := range msgs {
		key := msg.Metadata.Get("aggregateId")
		ids[key] = append(ids[key], msg.UUID)
	}
	return ids
}

func publishUnder(ctx context.Context, p message.Publisher, topic string, msgs ...*message.Message) error {
	for _, msg := range msgs {
		msg.SetContext(ctx)
	}
	return p.Publish(topic, msgs...)
}

// write commits messages to the outbox.
func (o *outbox) write(msgs ...*message.Message) { o.writeTo(topic, msgs...) }

func (o *outbox) writeTo(topic string, msgs ...*message.Message) {
	require.NoError(o.t, pgmill.InTx(o.t.Context(), o.pool, func(ctx context.Context, _ pgx.Tx) error {
		return publishUnder(ctx, o.publisher, topic, msgs...)
	}))
}

// begin writes messages in a transaction that is left open.
func (o *outbox) begin(msgs ...*message.Message) pgx.Tx {
	tx, err := o.pool.Begin(o.t.Context())
	require.NoError(o.t, err)
	o.t.Cleanup(func() { tx.Rollback(context.Background()) })
	require.NoError(o.t, publishUnder(pgmill.WithTx(o.t.Context(), tx), o.publisher, topic, msgs...))
	return tx
}

func (o *outbox) exec(query string, args ...any) {
	o.t.Helper()
	_, err := o.pool.Exec(o.t.Context(), query, args...)
	require.NoError(o.t, err)
}

func (o *outbox) count(query string, args ...any) (n int) {
	o.t.Helper()
	require.NoError(o.t, o.pool.QueryRow(o.t.Context(), query, args...).Scan(&n))
	return n
}

func (o *outbox) stats() outboxforwarder.Stats {
	stats, err := o.admin.Stats(o.t.Context())
	require.NoError(o.t, err)
	return stats
}

// settles waits until the outbox holds this many pending and parked rows.
func (o *outbox) settles(pending, parked int64) {
	o.t.Helper()
	testenv.Eventually(o.t, fmt.Sprintf("%d pending and %d parked rows", pending, parked), func() bool {
		stats := o.stats()
		return stats.Pending == pending && stats.Parked == parked
	})
}

func (o *outbox) parked() []outboxforwarder.Entry {
	entries, err := o.admin.Parked(o.t.Context(), filter{Limit: 1000})
	require.NoError(o.t, err)
	return entries
}

// to returns a configuration with quick retries.
func to(publisher message.Publisher, more ...destination) config {
	return config{
		Destinations: append([]destination{{Publisher: publisher}}, more...),
		MaxAttempts:  3, RetryDelay: 5 * time.Millisecond, MaxRetryDelay: 50 * time.Millisecond,
	}
}

func (o *outbox) forwarder(c config) *outboxforwarder.Forwarder {
	f, err := outboxforwarder.NewForwarder(o.pool, c, o.log)
	require.NoError(o.t, err)
	o.t.Cleanup(func() { require.NoError(o.t, f.Close()) })
	return f
}

// run starts a forwarder, which is closed when the test ends.
func (o *outbox) run(c config) *outboxforwarder.Forwarder {
	f, ended := o.forwarder(c), make(chan error, 1)
	go func() { ended <- f.Run(context.Background()) }()
	receive(o.t, f.Running())
	o.t.Cleanup(func() {
		require.NoError(o.t, f.Close())
		require.NoError(o.t, receive(o.t, ended))
	})
	return f
}

func receive[T any](t *testing.T, c <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-c:
	case <-time.After(time.Minute):
		t.Fatal("nothing was received within a minute")
	}
	return value
}

// queue returns a publisher into the pgmq queue "shop" of pool's database.
func queue(t *testing.T, pool *pgxpool.Pool) *pgmqpubsub.Publisher {
	p, err := pgmqpubsub.NewPublisher(pool, pgmqpubsub.PublisherConfig{Queue: "shop"}, nil)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, p.Close()) })
	return p
}

// queued returns the ids and keys in that queue, in order.
func queued(t *testing.T, pool *pgxpool.Pool) []*message.Message {
	rows, _ := pool.Query(t.Context(), `select headers->>'aggregateId', headers->>'messageId' from pgmq.q_shop order by msg_id`)
	msgs, err := pgx.CollectRows(rows, func(row pgx.CollectableRow) (*message.Message, error) {
		var key, id string
		err := row.Scan(&key, &id)
		return keyed(key, id), err
	})
	require.NoError(t, err)
	return msgs
}

// broker is a publisher that takes a batch whole or not at all.
type broker struct {
	// refuse, if set, is asked about each message.
	refuse func(*message.Message) error

	mu      sync.Mutex
	calls   int
	largest int
	topics  []string
	got     []*message.Message
}

func (b *broker) Publish(topic string, msgs ...*message.Message) error {
	b.mu.Lock()
	b.calls, b.largest = b.calls+1, max(b.largest, len(msgs))
	b.mu.Unlock()
	for _, msg := range msgs {
		if b.refuse != nil {
			if err := b.refuse(msg); err != nil {
				return err
			}
		}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.got, b.topics = append(b.got, msgs...), append(b.topics, slices.Repeat([]string{topic}, len(msgs))...)
	return nil
}

func (b *broker) Close() error { panic("the forwarder must not close a destination") }

// asFunc is the same broker, as a function.
func (b *broker) asFunc() outboxforwarder.Func {
	return func(_ context.Context, topic string, msg *message.Message) error { return b.Publish(topic, msg) }
}

func (b *broker) messages() []*message.Message {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Clone(b.got)
}

func (b *broker) ids() []string { return idsOf(b.messages()) }

func (b *broker) called() int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.calls
}

// await waits for at least n messages, and returns them all.
func (b *broker) await(t *testing.T, n int) []*message.Message {
	t.Helper()
	testenv.Eventually(t, fmt.Sprint(n, " messages"), func() bool { return len(b.messages()) >= n })
	return b.messages()
}

// eachKind runs a test on a broker that takes batches, and on one that is a Func.
func eachKind(t *testing.T, test func(t *testing.T, o *outbox, b *broker, p message.Publisher)) {
	t.Parallel()
	t.Run("publisher", func(t *testing.T) {
		b := &broker{}
		test(t, newOutbox(t), b, b)
	})
	t.Run("func", func(t *testing.T) {
		b := &broker{}
		test(t, newOutbox(t), b, b.asFunc())
	})
}

// counter counts the round trips of a pool, and of pgmill's connections beside it.
type counter struct{ atomic.Int64 }

func (c *counter) watch(config *pgxpool.Config) {
	config.ConnConfig.AfterNetConnect = func(_ context.Context, _ *pgconn.Config, conn net.Conn) (net.Conn, error) {
		return countedConn{conn, c}, nil
	}
}

type countedConn struct {
	net.Conn
	writes *counter
}

func (c countedConn) Write(data []byte) (int, error) {
	c.writes.Add(1)
	return c.Conn.Write(data)
}
