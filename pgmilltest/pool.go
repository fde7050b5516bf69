package pgmilltest

import (
	"context"
	"crypto/rand"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/sidepool"
)

const cleanupTimeout = time.Minute

// Pool connects to the database at url, with a new schema first on the search
// path. The tables that a test creates without naming a schema are then its own.
// When the test ends the schema is dropped, and the pool closed.
func Pool(t testing.TB, url string) *pgxpool.Pool {
	t.Helper()
	config, err := pgxpool.ParseConfig(url)
	check(t, err)
	name := newSchemaName()
	config.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error {
		_, err := conn.Exec(ctx, `select set_config('search_path', concat_ws(', ', $1::text, nullif(nullif(current_setting('search_path'), ''), '""')), false)`, name)
		return err
	}
	pool, err := pgxpool.NewWithConfig(context.Background(), config)
	check(t, err)
	t.Cleanup(pool.Close)
	_, err = pool.Exec(t.Context(), `create schema `+name)
	check(t, err)
	dropAfter(t, pool, name)
	return pool
}

func newSchemaName() string { return "pgmilltest_" + strings.ToLower(rand.Text()[:12]) }

// dropAfter has its own connection, since a test that defers Close has closed the pool by then.
func dropAfter(t testing.TB, pool *pgxpool.Pool, schema string) {
	side := sidepool.Open(pool)
	t.Cleanup(func() {
		defer side.Close()
		ctx, cancel := context.WithTimeout(context.Background(), cleanupTimeout)
		defer cancel()
		if _, err := side.Exec(ctx, `drop schema if exists `+schema+` cascade`); err != nil {
			t.Errorf("pgmilltest: drop schema %s: %v", schema, err)
		}
	})
}
