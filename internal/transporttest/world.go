package transporttest

import (
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/outboxforwarder"
	"github.com/pgmill/pgmill/transport"
)

// Patience bounds every wait.
const Patience = time.Minute

// World is a database with an outbox and an inbox, and names that no other test
// uses on a shared broker.
type World struct {
	T         *testing.T
	Transport string
	URL       string
	Pool      *pgxpool.Pool
	Outbox    *outboxforwarder.Publisher
	Inbox     *inboxmiddleware.Inbox
	// Topic and Other are two topics, and Service is the default service.
	Topic, Other, Service string
	// Tune changes the config of everything opened afterwards.
	Tune func(*transport.Config)

	variables []string
}

// NewWorld returns a world that ends with the test. Its database has pgmq only if the transport needs it.
func NewWorld(t *testing.T, s Subject) *World {
	database := testenv.BareURL
	if strings.HasPrefix(s.Transport, "pgmq") {
		database = testenv.URL
	}
	unique := strings.ToLower(rand.Text()[:12])
	w := &World{
		T: t, Transport: s.Transport, URL: database(t), Tune: func(*transport.Config) {},
		Topic: unique + ".order-placed", Other: unique + ".order-paid", Service: "shipping-" + unique,
	}
	if w.Pool = testenv.Connect(t, w.URL); s.Variables != nil {
		w.variables = s.Variables(w)
	}
	require.NoError(t, pgmill.Migrate(t.Context(), w.Pool))
	w.Exec(`create table effects (n serial, consumer text, id text)`)
	var err error
	w.Outbox, err = outboxforwarder.NewPublisher(w.Pool, outboxforwarder.PublisherConfig{}, nil)
	require.NoError(t, err)
	w.Inbox, err = inboxmiddleware.NewInbox(w.Pool, inboxmiddleware.Config{}, nil)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, w.Inbox.Close()) })
	return w
}

// Config differs between transports in nothing but their name and variables.
func (w *World) Config(service string) transport.Config {
	config, err := transport.Parse(nil, w.variables)
	require.NoError(w.T, err)
	config.Service, config.Transport = service, w.Transport
	config.Consumer = transport.ConsumerConfig{Concurrency: 4, MaxDeliveries: 3, RetryDelay: 20 * time.Millisecond}
	w.Tune(&config)
	return config
}

// Replica is one instance of a service, in the test's process.
type Replica struct {
	*transport.Transport
	Router *message.Router
	Log    *testenv.Recorder
	// Cancel begins the shutdown. Stop does too, and waits for its end.
	Cancel, Stop func()

	t        *testing.T
	ctx      context.Context
	running  sync.WaitGroup
	handlers map[string]int // How many each topic has.
}

// Open returns a replica that has no handlers and does not run.
func (w *World) Open(service string) *Replica {
	r := &Replica{t: w.T, Log: testenv.Logger(w.T), handlers: map[string]int{}}
	var err error
	r.Transport, err = transport.Open(w.T.Context(), w.Pool, w.Config(service), r.Log)
	require.NoError(w.T, err)
	r.Router, err = message.NewRouter(message.RouterConfig{}, nil)
	require.NoError(w.T, err)
	r.ctx, r.Cancel = context.WithCancel(context.Background())
	r.Stop = func() {
		r.Cancel()
		r.running.Wait()
		assert.NoError(w.T, r.Close())
	}
	w.T.Cleanup(r.Stop)
	return r
}

// On adds a handler, named for its topic and its place among that topic's.
func (r *Replica) On(topic string, handle message.NoPublishHandlerFunc, middleware ...message.HandlerMiddleware) *Replica {
	r.handlers[topic]++
	r.Router.AddConsumerHandler(fmt.Sprint(topic, " ", r.handlers[topic]), topic, r.Subscriber(), handle).AddMiddleware(middleware...)
	return r
}

// Applying returns a replica of the default service that does not run yet. Its
// handlers, given as name and topic in turn, each Apply under their name.
func (w *World) Applying(handlers ...string) *Replica {
	r := w.Open(w.Service)
	for h := range slices.Chunk(handlers, 2) {
		r.Router.AddConsumerHandler(h[0], h[1], r.Subscriber(), Apply(h[0])).AddMiddleware(w.Inbox.Middleware(h[0]))
	}
	return r
}

// Consume runs the replica's handlers.
func (r *Replica) Consume() *Replica {
	r.running.Go(func() { assert.NoError(r.t, r.Run(r.ctx, r.Router)) })
	Receive(r.t, r.Running())
	return r
}

// Forward runs the replica's forwarder.
func (r *Replica) Forward() *Replica {
	forwarder, err := r.NewForwarder()
	require.NoError(r.t, err)
	r.running.Go(func() {
		assert.NoError(r.t, forwarder.Run(r.ctx))
		assert.NoError(r.t, forwarder.Close())
	})
	return r
}

// Start runs both.
func (r *Replica) Start() *Replica { return r.Consume().Forward() }

// Event returns a message with a key.
func Event(id, key string) *message.Message {
	msg := message.NewMessage(id, []byte(`{}`))
	msg.Metadata.Set("aggregateId", key)
	return msg
}

// Series returns the messages numbered from up to to, dealt out to some keys. An id is "key/number".
func Series(keys, from, to int) (messages []*message.Message) {
	for n := from; n < to; n++ {
		messages = append(messages, Event(fmt.Sprintf("%d/%d", n%keys, n), strconv.Itoa(n%keys)))
	}
	return messages
}

// Commit writes messages to the outbox in one transaction.
func (w *World) Commit(topic string, messages ...*message.Message) {
	require.NoError(w.T, pgmill.InTx(w.T.Context(), w.Pool, func(ctx context.Context, _ pgx.Tx) error {
		return w.Write(ctx, topic, messages...)
	}))
}

// Write writes messages to the outbox in the transaction of ctx.
func (w *World) Write(ctx context.Context, topic string, messages ...*message.Message) error {
	for _, msg := range messages {
		msg.SetContext(ctx)
	}
	return w.Outbox.Publish(topic, messages...)
}

// Exec runs a statement.
func (w *World) Exec(query string, args ...any) {
	w.T.Helper()
	_, err := w.Pool.Exec(w.T.Context(), query, args...)
	require.NoError(w.T, err)
}

// Await waits until a query returns true.
func (w *World) Await(query string, args ...any) {
	w.T.Helper()
	testenv.Eventually(w.T, query, func() (holds bool) {
		require.NoError(w.T, w.Pool.QueryRow(w.T.Context(), query, args...).Scan(&holds))
		return holds
	})
}

// Apply returns a handler that records its message in the inbox's transaction.
func Apply(consumer string) message.NoPublishHandlerFunc {
	return func(msg *message.Message) error {
		_, err := pgmill.Tx(msg.Context()).Exec(msg.Context(), `insert into effects (consumer, id) values ($1, $2)`, consumer, msg.UUID)
		return err
	}
}

// Effects returns what a consumer has applied, in order.
func (w *World) Effects(consumer string) (ids []string) {
	require.NoError(w.T, w.Pool.QueryRow(w.T.Context(), `select array(select id from effects where consumer = $1 order by n)`, consumer).Scan(&ids))
	return ids
}

// AwaitEffects waits until a consumer has applied the last of ids, and expects
// it to have applied exactly ids, in order.
func (w *World) AwaitEffects(consumer string, ids ...string) {
	w.T.Helper()
	w.Await(`select exists (select from effects where consumer = $1 and id = $2)`, consumer, ids[len(ids)-1])
	assert.Equal(w.T, ids, w.Effects(consumer))
}

// AwaitSeries waits until a consumer has applied as many messages as a Series
// has, and expects exactly those, with each key in order.
func (w *World) AwaitSeries(consumer string, series []*message.Message) {
	w.T.Helper()
	w.Await(`select count(*) >= $2 from effects where consumer = $1`, consumer, len(series))
	assert.Equal(w.T, ByKey(message.Messages(series).IDs()), ByKey(w.Effects(consumer)), consumer)
}

// ByKey groups the ids of a Series, keeping their order.
func ByKey(ids []string) map[string][]string {
	lines := map[string][]string{}
	for _, id := range ids {
		key, _, _ := strings.Cut(id, "/")
		lines[key] = append(lines[key], id)
	}
	return lines
}

// Collect returns a handler that passes on its messages.
func Collect(into chan<- *message.Message) message.NoPublishHandlerFunc {
	return func(msg *message.Message) error {
		into <- msg
		return nil
	}
}

// Receive waits for a value.
func Receive[T any](t *testing.T, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(Patience):
		t.Fatal("nothing arrived")
	}
	return value
}

// AwaitEntries waits until there are n dead letters or unrouted messages, and returns them.
func AwaitEntries(t *testing.T, shelf transport.Shelf, n int) (entries []transport.Entry) {
	t.Helper()
	testenv.Eventually(t, fmt.Sprint(n, " messages to be set aside"), func() bool {
		count, err := shelf.Count(t.Context())
		require.NoError(t, err)
		if count == n {
			entries, err = shelf.List(t.Context(), n+1)
			require.NoError(t, err)
		}
		return count == n && len(entries) == n
	})
	return entries
}
