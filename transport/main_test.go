package transport_test

import (
	"context"
	"crypto/rand"
	"flag"
	"fmt"
	"slices"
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

func TestMain(m *testing.M) {
	// These tests mostly wait for servers, so more of them can run than there are cores.
	testing.Init()
	check(flag.Set("test.parallel", "6"))
	testenv.Main(m)
}

const patience = time.Minute

var allRoads = []string{transport.Local, transport.PGMQQueue, transport.PGMQTopics, transport.AMQP, transport.SQL}

// onRoads runs test on each of the transports, in a world of its own.
func onRoads(t *testing.T, roads []string, test func(t *testing.T, w *world)) {
	t.Parallel()
	for _, road := range roads {
		t.Run(road, func(t *testing.T) {
			t.Parallel()
			test(t, newWorld(t, road))
		})
	}
}

// world is a database with an outbox and an inbox, and names that no other test
// uses on the shared broker.
type world struct {
	t      *testing.T
	road   string
	pool   *pgxpool.Pool
	outbox *outboxforwarder.Publisher
	inbox  *inboxmiddleware.Inbox
	// topic and other are two topics, and service is the default service.
	topic, other, service string
	// tune changes the config of everything opened afterwards.
	tune func(*transport.Config)
}

func newWorld(t *testing.T, road string) *world {
	database := testenv.BareURL
	if strings.HasPrefix(road, "pgmq") {
		database = testenv.URL
	}
	unique := strings.ToLower(rand.Text()[:12])
	w := &world{
		t: t, road: road, pool: testenv.Connect(t, database(t)), tune: func(*transport.Config) {},
		topic: unique + ".order-placed", other: unique + ".order-paid", service: "shipping-" + unique,
	}
	require.NoError(t, pgmill.Migrate(t.Context(), w.pool))
	_, err := w.pool.Exec(t.Context(), `create table effects (n serial, consumer text, id text)`)
	require.NoError(t, err)
	w.outbox, err = outboxforwarder.NewPublisher(w.pool, outboxforwarder.PublisherConfig{}, nil)
	require.NoError(t, err)
	w.inbox, err = inboxmiddleware.NewInbox(w.pool, inboxmiddleware.Config{}, nil)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, w.inbox.Close()) })
	return w
}

// config differs between transports in nothing but their name.
func (w *world) config(service string) transport.Config {
	config := transport.Config{
		Service: service, Transport: w.road,
		Consumer: transport.ConsumerConfig{Concurrency: 4, MaxDeliveries: 3, RetryDelay: 20 * time.Millisecond},
	}
	if w.road == transport.AMQP {
		config.AMQP.URL = transport.Secret(testenv.AMQPURL(w.t))
	}
	w.tune(&config)
	return config
}

// replica is one process of a service.
type replica struct {
	*transport.Transport
	t        *testing.T
	router   *message.Router
	handlers map[string]int // How many each topic has.
	log      *testenv.Recorder
	ctx      context.Context
	// stop shuts the replica down and waits for that.
	stop    func()
	cancel  context.CancelFunc
	running sync.WaitGroup
}

func (w *world) open(service string) *replica {
	r := &replica{t: w.t, log: testenv.Logger(w.t), handlers: map[string]int{}}
	var err error
	r.Transport, err = transport.Open(w.t.Context(), w.pool, w.config(service), r.log)
	require.NoError(w.t, err)
	r.router, err = message.NewRouter(message.RouterConfig{}, nil)
	require.NoError(w.t, err)
	r.ctx, r.cancel = context.WithCancel(context.Background())
	r.stop = func() {
		r.cancel()
		r.running.Wait()
		assert.NoError(w.t, r.Close())
	}
	w.t.Cleanup(r.stop)
	return r
}

func (r *replica) on(topic string, handle message.NoPublishHandlerFunc, middleware ...message.HandlerMiddleware) *replica {
	// Replicas must agree on their handlers' names.
	r.handlers[topic]++
	r.router.AddConsumerHandler(fmt.Sprint(topic, " ", r.handlers[topic]), topic, r.Subscriber(), handle).AddMiddleware(middleware...)
	return r
}

// consume runs the replica's handlers.
func (r *replica) consume() *replica {
	r.running.Go(func() { assert.NoError(r.t, r.Run(r.ctx, r.router)) })
	receive(r.t, r.Running())
	return r
}

// forward runs the replica's forwarder.
func (r *replica) forward() *replica {
	forwarder, err := r.NewForwarder()
	require.NoError(r.t, err)
	r.running.Go(func() {
		assert.NoError(r.t, forwarder.Run(r.ctx))
		assert.NoError(r.t, forwarder.Close())
	})
	return r
}

func (r *replica) start() *replica { return r.consume().forward() }

func event(id, key string) *message.Message {
	msg := message.NewMessage(id, []byte(`{}`))
	msg.Metadata.Set("aggregateId", key)
	return msg
}

// commit writes messages to the outbox in one transaction.
func (w *world) commit(topic string, messages ...*message.Message) {
	require.NoError(w.t, pgmill.InTx(w.t.Context(), w.pool, func(ctx context.Context, _ pgx.Tx) error {
		return w.write(ctx, topic, messages...)
	}))
}

func (w *world) write(ctx context.Context, topic string, messages ...*message.Message) error {
	for _, msg := range messages {
		msg.SetContext(ctx)
	}
	return w.outbox.Publish(topic, messages...)
}

// apply is a handler that records its message in the inbox's transaction.
func apply(consumer string) message.NoPublishHandlerFunc {
	return func(msg *message.Message) error {
		_, err := pgmill.Tx(msg.Context()).Exec(msg.Context(), `insert into effects (consumer, id) values ($1, $2)`, consumer, msg.UUID)
		return err
	}
}

// awaitEffects waits until a consumer has applied the last of ids, and expects
// it to have applied exactly ids, in order.
func (w *world) awaitEffects(consumer string, ids ...string) {
	w.t.Helper()
	var applied []string
	testenv.Eventually(w.t, consumer+" to apply "+ids[len(ids)-1], func() bool {
		require.NoError(w.t, w.pool.QueryRow(w.t.Context(), `select array(select id from effects where consumer = $1 order by n)`, consumer).Scan(&applied))
		return slices.Contains(applied, ids[len(ids)-1])
	})
	assert.Equal(w.t, ids, applied)
}

// collect is a handler that passes on its messages.
func collect(into chan<- *message.Message) message.NoPublishHandlerFunc {
	return func(msg *message.Message) error {
		into <- msg
		return nil
	}
}

func receive[T any](t *testing.T, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(patience):
		t.Fatal("nothing arrived")
	}
	return value
}

// awaitEntries waits until a shelf has n entries, and returns them.
func awaitEntries(t *testing.T, shelf transport.Shelf, n int) (entries []transport.Entry) {
	t.Helper()
	testenv.Eventually(t, "the shelf to have the expected number of entries", func() bool {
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
