package pgmill_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/outboxforwarder"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestManyInstancesMigrateAtOnce(t *testing.T) {
	t.Parallel()
	url := testenv.BareURL(t)
	pool := testenv.Connect(t, url)
	_, err := outboxforwarder.NewPublisher(pool, outboxforwarder.PublisherConfig{}, nil)
	require.ErrorIs(t, err, pgmill.ErrNotMigrated)
	require.ErrorContains(t, err, "pgmill migrate")

	var instances sync.WaitGroup
	for range 8 {
		own := testenv.Connect(t, url)
		instances.Go(func() { assert.NoError(t, pgmill.Migrate(t.Context(), own, "pgmill", "Billing-2")) })
	}
	instances.Wait()
	for _, schema := range []string{"", "Billing-2"} {
		pending, err := pgmill.PendingMigrations(t.Context(), pool, schema)
		require.NoError(t, err)
		assert.Empty(t, pending)
	}
}

func TestPrintedMigrationsStandInForMigrate(t *testing.T) {
	t.Parallel()
	pool := testenv.Connect(t, testenv.BareURL(t))
	migrations, err := pgmill.Migrations("")
	require.NoError(t, err)
	for i, m := range migrations {
		require.Equal(t, i+1, m.Version)
		_, err := outboxforwarder.NewAdmin(pool, "")
		require.ErrorIs(t, err, pgmill.ErrNotMigrated)
		require.ErrorContains(t, err, m.Name)
		_, err = pool.Exec(t.Context(), m.SQL)
		require.NoError(t, err)
	}

	// An older program keeps starting once a newer one has migrated.
	_, err = pool.Exec(t.Context(), `insert into pgmill.migrations values (1000, 'future')`)
	require.NoError(t, err)
	require.NoError(t, pgmill.Migrate(t.Context(), pool))
	_, err = outboxforwarder.NewAdmin(pool, "")
	require.NoError(t, err)
}

func TestSchemaNameNeverBecomesSQL(t *testing.T) {
	t.Parallel()
	for _, name := range []string{`a"; drop table x; --`, "a$$b", "pg_mine", "1st", "a\n"} {
		_, err := pgmill.Migrations(name)
		assert.ErrorIs(t, err, pgmill.ErrConfig, name)
	}
}

func TestInTxCommitsRollsBackAndNests(t *testing.T) {
	t.Parallel()
	pool, elsewhere := testenv.Pool(t), testenv.Pool(t)
	_, err := pool.Exec(t.Context(), `create table notes (note text)`)
	require.NoError(t, err)
	write := func(note string, result func() error) func(context.Context, pgx.Tx) error {
		return func(ctx context.Context, _ pgx.Tx) error {
			_, err := pgmill.Tx(ctx).Exec(ctx, `insert into notes values ($1)`, note)
			require.NoError(t, err)
			return result()
		}
	}
	succeed, fail := func() error { return nil }, func() error { return assert.AnError }

	require.ErrorIs(t, pgmill.InTx(t.Context(), pool, write("failed", fail)), assert.AnError)
	require.Panics(t, func() { _ = pgmill.InTx(t.Context(), pool, write("panicked", func() error { panic("oh") })) })
	require.NoError(t, pgmill.InTx(t.Context(), pool, func(ctx context.Context, _ pgx.Tx) error {
		require.Error(t, pgmill.InTx(ctx, pool, write("failed inside", fail)))
		require.ErrorIs(t, pgmill.InTx(ctx, elsewhere, write("elsewhere", succeed)), pgmill.ErrOtherDatabase)
		return pgmill.InTx(ctx, pool, write("nested", succeed))
	}))
	require.Error(t, pgmill.InTx(t.Context(), pool, func(ctx context.Context, _ pgx.Tx) error {
		require.NoError(t, pgmill.InTx(ctx, pool, write("undone with the outer", succeed)))
		require.NoError(t, pgmill.InTx(pgmill.WithoutTx(ctx), pool, write("independent", succeed)))
		return assert.AnError
	}))

	var notes []string
	require.NoError(t, pool.QueryRow(t.Context(), `select array_agg(note) from notes`).Scan(&notes))
	assert.ElementsMatch(t, []string{"nested", "independent"}, notes)
	assert.Zero(t, pool.Stat().AcquiredConns())
	assert.Nil(t, pgmill.Tx(t.Context()))
}

func TestPermanent(t *testing.T) {
	t.Parallel()
	permanent := pgmill.Permanent(assert.AnError)
	require.NoError(t, pgmill.Permanent(nil))
	require.ErrorIs(t, permanent, assert.AnError)
	assert.True(t, pgmill.IsPermanent(fmt.Errorf("%w: %w", pgmill.ErrConfig, permanent)))
	assert.True(t, pgmill.IsPermanent(errors.Join(permanent, permanent)))
	assert.False(t, pgmill.IsPermanent(fmt.Errorf("handlers: %w", errors.Join(permanent, assert.AnError))))
	assert.False(t, pgmill.IsPermanent(nil))
}

func TestSchemaRestoredWithoutItsRowsIsRecognised(t *testing.T) {
	t.Parallel()
	migrations, err := pgmill.Migrations("")
	require.NoError(t, err)
	for _, dumped := range []int{7, 8, len(migrations)} {
		pool := testenv.Connect(t, testenv.BareURL(t))
		for _, m := range migrations[:dumped] {
			_, err := pool.Exec(t.Context(), m.SQL+`truncate pgmill.migrations`)
			require.NoError(t, err)
		}
		pending, err := pgmill.PendingMigrations(t.Context(), pool, "")
		require.NoError(t, err)
		assert.Equal(t, migrations[dumped:], pending)

		require.NoError(t, pgmill.Migrate(t.Context(), pool))
		var recorded int
		require.NoError(t, pool.QueryRow(t.Context(), `select count(*) from pgmill.migrations`).Scan(&recorded))
		assert.Len(t, migrations, recorded)
	}
}

func TestEncodingOtherThanUTF8IsRefused(t *testing.T) {
	t.Parallel()
	url := testenv.BareURL(t)
	latin := testenv.Connect(t, url, func(c *pgxpool.Config) { c.ConnConfig.RuntimeParams["client_encoding"] = "LATIN1" })
	require.ErrorContains(t, pgmill.Migrate(t.Context(), latin), "client_encoding=UTF8")

	owner := testenv.Connect(t, url)
	name := owner.Config().ConnConfig.Database + "_ascii"
	_, err := owner.Exec(t.Context(), `create database `+name+` template template0 encoding 'SQL_ASCII' locale 'C'`)
	require.NoError(t, err)
	t.Cleanup(func() {
		_, err := owner.Exec(context.Background(), `drop database `+name+` with (force)`)
		assert.NoError(t, err)
	})
	ascii := testenv.Connect(t, url, func(c *pgxpool.Config) { c.ConnConfig.Database = name })
	_, err = outboxforwarder.NewPublisher(ascii, outboxforwarder.PublisherConfig{}, nil)
	require.ErrorIs(t, err, errors.ErrUnsupported)
	assert.ErrorContains(t, err, "SQL_ASCII")
}
