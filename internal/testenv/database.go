package testenv

import (
	"context"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
)

// noFsync is for the servers that tests share. They are never restarted, and with fsync on
// every DROP DATABASE waits for a checkpoint to reach the disk.
const noFsync = "fsync=off"

var sharedPostgres = shared(func(ctx context.Context) (*Postgres, error) {
	return startPostgres(ctx, noFsync)
})

// URL returns a database of the test's own, with pgmq and without pgmill's schema.
// It is dropped when the test ends.
func URL(t testing.TB) string {
	t.Helper()
	return testDatabase(t, sharedPostgres, (*Postgres).CreateDatabase)
}

// BareURL is like [URL], without pgmq.
func BareURL(t testing.TB) string {
	t.Helper()
	return testDatabase(t, sharedPostgres, (*Postgres).CreateBareDatabase)
}

// ExampleURL is [URL] for Example functions. It panics if there is no database to be had.
func ExampleURL() string {
	server, err := sharedPostgres()
	if err != nil {
		panic(err)
	}
	url, err := server.CreateDatabase(context.Background())
	if err != nil {
		panic(err)
	}
	return url
}

func testDatabase(
	t testing.TB, start func() (*Postgres, error), create func(*Postgres, context.Context) (string, error),
) string {
	t.Helper()
	server, err := start()
	check(t, err)
	url, err := create(server, t.Context())
	check(t, err)
	t.Cleanup(func() { check(t, server.drop(url)) })
	return url
}

// Pool connects to a new database from [URL].
func Pool(t testing.TB, tune ...func(*pgxpool.Config)) *pgxpool.Pool {
	t.Helper()
	return Connect(t, URL(t), tune...)
}

// Connect returns a pool with pgx's defaults, changed by tune. The pool is closed when the test
// ends, and a connection that is never released fails the test.
func Connect(t testing.TB, url string, tune ...func(*pgxpool.Config)) *pgxpool.Pool {
	t.Helper()
	config, err := pgxpool.ParseConfig(url)
	check(t, err)
	for _, apply := range tune {
		apply(config)
	}
	pool, err := pgxpool.NewWithConfig(context.Background(), config)
	check(t, err)
	t.Cleanup(func() {
		closed := make(chan struct{})
		go func() {
			defer close(closed)
			pool.Close()
		}()
		select {
		case <-closed:
		case <-time.After(patience):
			t.Errorf("testenv: %d connections were never released", pool.Stat().AcquiredConns())
		}
	})
	return pool
}
