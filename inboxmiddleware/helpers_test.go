package inboxmiddleware_test

import (
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/internal/txctx"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var errBoom = errors.New("boom")

// fixture is a migrated database with a table for handlers' effects.
type fixture struct {
	*inboxmiddleware.Inbox
	t   *testing.T
	url string
	// pool has four connections. observer sees what has committed.
	pool, observer *pgxpool.Pool
}

func newFixture(t *testing.T, config inboxmiddleware.Config) *fixture {
	return newFixtureAt(t, testenv.BareURL(t), config)
}

func newFixtureAt(t *testing.T, url string, config inboxmiddleware.Config) *fixture {
	f := &fixture{t: t, url: url}
	f.observer = testenv.Connect(t, f.url)
	require.NoError(t, pgmill.Migrate(t.Context(), f.observer, config.Schema))
	f.exec(`create table effects (seq serial, what text not null, tx xid8 not null default pg_current_xact_id())`)
	f.open(f.url, config)
	return f
}

// open replaces the inbox with one on a new pool.
func (f *fixture) open(url string, config inboxmiddleware.Config, tune ...func(*pgxpool.Config)) {
	f.pool = testenv.Connect(f.t, url, append(tune, func(c *pgxpool.Config) { c.MaxConns = 4 })...)
	inbox, err := inboxmiddleware.NewInbox(f.pool, config, testenv.Logger(f.t))
	require.NoError(f.t, err)
	f.t.Cleanup(func() { assert.NoError(f.t, inbox.Close()) })
	f.Inbox = inbox
}

func (f *fixture) exec(query string) {
	f.t.Helper()
	_, err := f.observer.Exec(f.t.Context(), query)
	require.NoError(f.t, err)
}

func scalar[T any](f *fixture, query string) (v T) {
	f.t.Helper()
	assert.NoError(f.t, f.observer.QueryRow(f.t.Context(), query).Scan(&v))
	return v
}

func (f *fixture) effects() []string {
	return scalar[[]string](f, `select array(select what from effects order by seq)`)
}

func (f *fixture) marked() []string {
	return scalar[[]string](f, `select array(select message_id from pgmill.inbox order by 1)`)
}

func (f *fixture) requireNothingApplied() {
	f.t.Helper()
	require.Empty(f.t, f.effects())
	require.Empty(f.t, f.marked())
}

// awaitBlocked waits until a transaction is waiting for another's lock.
func (f *fixture) awaitBlocked() {
	testenv.Eventually(f.t, "a transaction to wait for a lock", func() bool {
		return scalar[bool](f, `select exists (select from pg_stat_activity where datname = current_database() and wait_event_type = 'Lock')`)
	})
}

// options returns those of a mode: "pgx", "grouped" or "sql".
func (f *fixture) options(mode string) []inboxmiddleware.Option {
	switch mode {
	case "grouped":
		return []inboxmiddleware.Option{inboxmiddleware.Grouped()}
	case "sql":
		db := stdlib.OpenDBFromPool(f.pool)
		f.t.Cleanup(func() { assert.NoError(f.t, db.Close()) })
		return []inboxmiddleware.Option{inboxmiddleware.WithSQL(db)}
	}
	return nil
}

// run is a subtest with empty tables and a new inbox. Databases are slow to make.
func (f *fixture) run(name string, config inboxmiddleware.Config, test func(t *testing.T, f *fixture)) {
	f.t.Run(name, func(t *testing.T) {
		sub := &fixture{t: t, url: f.url, observer: f.observer}
		sub.exec(`delete from effects; delete from pgmill.inbox`)
		sub.open(f.url, config)
		test(t, sub)
	})
}

func inEveryMode(t *testing.T, test func(t *testing.T, f *fixture, mode string)) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{})
	for _, mode := range []string{"pgx", "grouped", "sql"} {
		f.run(mode, inboxmiddleware.Config{}, func(t *testing.T, f *fixture) { test(t, f, mode) })
	}
}

// consume returns handler inside a consumer's middleware.
func (f *fixture) consume(mode string, handler message.NoPublishHandlerFunc) message.NoPublishHandlerFunc {
	return chain(handler, f.Middleware("test", f.options(mode)...))
}

// chain wraps handler as the router does, with the first middleware outermost.
func chain(handler message.NoPublishHandlerFunc, middlewares ...message.HandlerMiddleware) message.NoPublishHandlerFunc {
	h := func(msg *message.Message) ([]*message.Message, error) { return nil, handler(msg) }
	for i := len(middlewares) - 1; i >= 0; i-- {
		h = middlewares[i](h)
	}
	return func(msg *message.Message) error {
		_, err := h(msg)
		return err
	}
}

func newMessage(id string) *message.Message { return message.NewMessage(id, nil) }

// inTx runs a statement in the context's transaction, of either kind.
func inTx(ctx context.Context, query string, args ...any) error {
	_, err := txctx.From(ctx).Exec(ctx, query, args...)
	return err
}

func write(ctx context.Context, what string) error {
	return inTx(ctx, `insert into effects (what) values ($1::text)`, what)
}

func writeID(msg *message.Message) error { return write(msg.Context(), msg.UUID) }

func concurrently(n int, do func(i int)) {
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() { do(i) })
	}
	wg.Wait()
}

func start(do func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- do() }()
	return result
}

func receive[T any](t *testing.T, from <-chan T) (v T) {
	t.Helper()
	select {
	case v = <-from:
	case <-time.After(time.Minute):
		t.Fatal("nothing arrived")
	}
	return v
}

// newRouter returns a router that reports each outcome and then acks, so that
// no failure is delivered again.
func newRouter(t *testing.T) (*message.Router, <-chan error) {
	router, err := message.NewRouter(message.RouterConfig{}, watermill.NopLogger{})
	require.NoError(t, err)
	outcomes := make(chan error, 64)
	router.AddMiddleware(func(next message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			produced, err := next(msg)
			outcomes <- err
			return produced, nil
		}
	})
	return router, outcomes
}

func run(t *testing.T, router *message.Router) {
	stopped := start(func() error { return router.Run(t.Context()) })
	t.Cleanup(func() { assert.NoError(t, receive(t, stopped)) })
	receive(t, router.Running())
}

func queryMode(mode pgx.QueryExecMode) func(*pgxpool.Config) {
	return func(c *pgxpool.Config) { c.ConnConfig.DefaultQueryExecMode = mode }
}
