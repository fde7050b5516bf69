package intentstore_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/internal/intents"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const (
	topic    = "commands"
	patience = time.Minute
	// never is a grace that no test waits out, so what runs was not resumed by a lapse.
	never = time.Hour
)

// A world is a migrated database with a table for handlers' effects.
type world struct {
	t     testing.TB
	url   string
	pool  *pgxpool.Pool
	store *intentstore.Store
	log   *testenv.Recorder
}

func newWorld(t testing.TB, tune ...func(*pgxpool.Config)) *world {
	t.Helper()
	return newWorldAt(t, testenv.URL(t), tune...)
}

func newWorldAt(t testing.TB, url string, tune ...func(*pgxpool.Config)) *world {
	t.Helper()
	w := &world{t: t, url: url, log: testenv.Logger(t)}
	w.pool = testenv.Connect(t, w.url, tune...)
	require.NoError(t, pgmill.Migrate(t.Context(), w.pool))
	w.exec(`create table effects (n serial, id text not null)`)
	var err error
	w.store, err = intentstore.NewStore(w.pool, intentstore.StoreConfig{})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, w.store.Close()) })
	return w
}

// through returns the world as another instance sees it, with a pool of its own.
func (w *world) through(url string, tune ...func(*pgxpool.Config)) *world {
	other := *w
	other.pool = testenv.Connect(w.t, url, tune...)
	return &other
}

func (w *world) exec(sql string, args ...any) {
	w.t.Helper()
	_, err := w.pool.Exec(w.t.Context(), sql, args...)
	require.NoError(w.t, err)
}

// count returns the number of rows in a from clause.
func (w *world) count(from string) (n int) {
	w.t.Helper()
	require.NoError(w.t, w.pool.QueryRow(w.t.Context(), `select count(*) from `+from).Scan(&n))
	return n
}

var ownSchema, _ = schema.Parse("")

// advance makes time pass for timers, retries, rates and schedules.
func (w *world) advance(d time.Duration) {
	w.t.Helper()
	require.NoError(w.t, intents.Advance(w.t.Context(), w.pool, ownSchema, d))
}

// idle waits until nothing is running or free to start.
func (w *world) idle() {
	w.t.Helper()
	testenv.Eventually(w.t, "the runners to be idle", func() bool {
		busy, err := intents.Busy(w.t.Context(), w.pool, ownSchema)
		require.NoError(w.t, err)
		return !busy
	})
}

// runner starts a runner that retries quickly and, unless told to, waits out no grace.
func (w *world) runner(config intentstore.Config) *intentstore.Runner {
	w.t.Helper()
	if config.Grace == 0 {
		config.Grace = never
	}
	if config.RetryDelay == 0 {
		config.RetryDelay = time.Millisecond
	}
	r, err := intentstore.NewRunner(w.pool, config, w.log)
	require.NoError(w.t, err)
	w.t.Cleanup(func() { require.NoError(w.t, r.Close()) })
	return r
}

func (w *world) route(setUp func(*message.Router)) *message.Router {
	w.t.Helper()
	router, err := message.NewRouter(message.RouterConfig{}, watermill.NopLogger{})
	require.NoError(w.t, err)
	setUp(router)
	done := make(chan error, 1)
	go func() { done <- router.Run(context.Background()) }()
	w.t.Cleanup(func() {
		require.NoError(w.t, router.Close())
		require.NoError(w.t, <-done)
	})
	receive(w.t, router.Running())
	return router
}

// serve starts a runner that handles topic in process.
func (w *world) serve(config intentstore.Config, handle message.NoPublishHandlerFunc) *intentstore.Runner {
	w.t.Helper()
	r := w.runner(config)
	w.route(func(router *message.Router) {
		router.AddConsumerHandler("handler", topic, r, r.Handler(handle))
	})
	return r
}

func command(ctx context.Context, id, aggregate string) *message.Message {
	msg := message.NewMessageWithContext(ctx, id, []byte(`{}`))
	msg.Metadata.Set("aggregateId", aggregate)
	return msg
}

func (w *world) dispatch(r *intentstore.Runner, aggregate string, ids ...string) {
	w.t.Helper()
	for _, id := range ids {
		require.NoError(w.t, r.Publish(topic, command(w.t.Context(), id, aggregate)))
	}
}

func writeEffect(ctx context.Context, id string) error {
	_, err := pgmill.Tx(ctx).Exec(ctx, `insert into effects (id) values ($1)`, id)
	return err
}

// apply is a handler that leaves one effect.
func apply(msg *message.Message) error { return writeEffect(msg.Context(), msg.UUID) }

func (w *world) effects() (ids []string) {
	w.t.Helper()
	require.NoError(w.t, w.pool.QueryRow(w.t.Context(), `select array(select id from effects order by n)`).Scan(&ids))
	return ids
}

// awaitEffects waits until there are as many effects as ids, and expects those.
func (w *world) awaitEffects(ids ...string) {
	w.t.Helper()
	testenv.Eventually(w.t, "the effect of "+ids[len(ids)-1], func() bool { return len(w.effects()) >= len(ids) })
	require.Equal(w.t, ids, w.effects())
}

// drained waits until every intent has completed or is kept.
func (w *world) drained() {
	w.t.Helper()
	testenv.Eventually(w.t, "no intent to be open", func() bool {
		counts, err := w.store.Count(w.t.Context(), intentstore.Filter{})
		return err == nil && counts.Open == 0
	})
}

func (w *world) await(id string, state intentstore.State) (intent intentstore.Intent) {
	w.t.Helper()
	testenv.Eventually(w.t, id+" to be "+string(state), func() bool {
		intent, _ = w.store.Get(w.t.Context(), id)
		return intent.State == state
	})
	return intent
}

func (w *world) awaitGone(id string) {
	w.t.Helper()
	testenv.Eventually(w.t, id+" to complete", func() bool {
		found, err := w.store.List(w.t.Context(), intentstore.Filter{IDs: []string{id}})
		return err == nil && len(found) == 0
	})
}

func receive[T any](t testing.TB, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(patience):
		t.Fatal("nothing arrived")
	}
	return value
}

// A gate holds handlers up until it is opened.
type gate struct {
	reached chan string
	opened  chan struct{}
	runs    atomic.Int32
}

func newGate() *gate { return &gate{reached: make(chan string, 1024), opened: make(chan struct{})} }

func (g *gate) open() { close(g.opened) }

// apply is a handler that leaves its effect once the gate is open.
func (g *gate) apply(msg *message.Message) error {
	g.runs.Add(1)
	g.reached <- msg.UUID
	select {
	case <-g.opened:
		return apply(msg)
	case <-msg.Context().Done():
		return msg.Context().Err()
	}
}

// only is apply, with the gate in the way of one command.
func (g *gate) only(id string) message.NoPublishHandlerFunc {
	return func(msg *message.Message) error {
		if msg.UUID == id {
			return g.apply(msg)
		}
		return apply(msg)
	}
}

// publisherFunc is a transport or an outbox made of one function.
type publisherFunc func(topic string, messages ...*message.Message) error

func (f publisherFunc) Publish(topic string, messages ...*message.Message) error {
	return f(topic, messages...)
}

func (publisherFunc) Close() error { return nil }
