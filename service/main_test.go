package service_test

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/service"
	"github.com/pgmill/pgmill/transport"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// database has pgmq, none of pgmill's tables, and a table for effects.
func database(t *testing.T, tune ...func(*pgxpool.Config)) *pgxpool.Pool {
	t.Helper()
	pool := testenv.Pool(t, tune...)
	_, err := pool.Exec(t.Context(), `create table effects (n serial, what text not null)`)
	require.NoError(t, err)
	return pool
}

// named is the config of a service that retries at once.
func named(name string) transport.Config {
	c := transport.Config{Service: name}
	c.Consumer.RetryDelay, c.Intents.RetryDelay = time.Millisecond, time.Millisecond
	return c
}

func open(t *testing.T, pool *pgxpool.Pool, config transport.Config, opts ...service.Option) *service.Service {
	t.Helper()
	logger := service.WithLogger(slog.New(slog.NewTextHandler(t.Output(), nil)))
	svc, err := service.New(t.Context(), pool, contracts, config, append(opts, logger)...)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, svc.Close()) })
	return svc
}

// run returns once the service is running. stop returns the result of Run.
func run(t *testing.T, svc *service.Service) (stop func() error) {
	t.Helper()
	ctx, cancel := context.WithCancel(context.Background())
	result := make(chan error, 1)
	go func() { result <- svc.Run(ctx) }()
	select {
	case <-svc.Running():
	case err := <-result:
		cancel()
		require.FailNow(t, "Run returned", "%v", err)
	}
	stop = sync.OnceValue(func() error {
		cancel()
		return <-result
	})
	t.Cleanup(func() { _ = stop() })
	return stop
}

func effect(ctx context.Context, what string) error {
	_, err := pgmill.Tx(ctx).Exec(ctx, `insert into effects (what) values ($1)`, what)
	return err
}

func column(t *testing.T, pool *pgxpool.Pool, query string) []string {
	t.Helper()
	rows, _ := pool.Query(t.Context(), query)
	values, err := pgx.CollectRows(rows, pgx.RowTo[string])
	require.NoError(t, err)
	return values
}

// effects waits for at least n, and returns all in order.
func effects(t *testing.T, pool *pgxpool.Pool, n int) (all []string) {
	t.Helper()
	testenv.Eventually(t, "effects", func() bool {
		all = column(t, pool, `select what from effects order by n`)
		return len(all) >= n
	})
	return all
}

// notes collects text from any goroutine.
type notes struct {
	mu  sync.Mutex
	all []string
}

func (n *notes) add(text string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.all = append(n.all, text)
}

func (n *notes) await(t *testing.T, count int) (all []string) {
	t.Helper()
	testenv.Eventually(t, "notes", func() bool {
		n.mu.Lock()
		defer n.mu.Unlock()
		all = slices.Clone(n.all)
		return len(all) >= count
	})
	return all
}
