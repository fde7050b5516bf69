package handlertx_test

import (
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"fmt"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/handlertx"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/internal/txctx"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const note = `insert into %s.notes values ('%s: ' || current_user::text || ', ' || current_setting('transaction_isolation'))`

func TestStatementsAroundAHandlerThatTakesAnotherRole(t *testing.T) {
	t.Parallel()
	ctx, url, tenant := t.Context(), testenv.BareURL(t), "tenant_"+rand.Text()
	admin := testenv.Connect(t, url)
	require.NoError(t, pgmill.Migrate(ctx, admin, ""))
	_, err := admin.Exec(ctx, fmt.Sprintf(`create role %[1]q; create table notes (note text); grant insert on notes to %[1]q;
		create table pgmill.notes () inherits (notes)`, tenant))
	require.NoError(t, err)
	owner := admin.Config().ConnConfig.User
	s, err := schema.Parse("")
	require.NoError(t, err)

	for mode := pgx.QueryExecModeCacheStatement; mode <= pgx.QueryExecModeSimpleProtocol; mode++ {
		pool := testenv.Connect(t, url, func(c *pgxpool.Config) { c.ConnConfig.DefaultQueryExecMode = mode })
		sqlDB := stdlib.OpenDBFromPool(pool)
		t.Cleanup(func() { assert.NoError(t, sqlDB.Close()) })
		for _, sqlDB := range []*sql.DB{nil, sqlDB} {
			db := handlertx.Open(pool, s, sqlDB, testenv.Logger(t))
			t.Cleanup(db.Close)
			attempt := func(outcome error) (notes []string) {
				tx, err := db.Acquire(ctx)
				require.NoError(t, err)
				defer tx.Close(ctx)
				require.NoError(t, tx.Begin(ctx, handlertx.Options{
					Isolation: pgx.Serializable,
					Before:    []*pgx.QueuedQuery{{SQL: fmt.Sprintf(note, "pgmill", "before")}},
				}))
				if err = tx.Call(ctx, func(ctx context.Context) error {
					in, write := txctx.From(ctx), fmt.Sprintf(note, "public", "handler")
					_, err := in.Exec(ctx, fmt.Sprintf(`set local role %q`, tenant))
					if err == nil && !in.Defer(1, write, func() []any { return nil }) {
						_, err = in.Exec(ctx, write)
					}
					return errors.Join(err, outcome)
				}); err == nil {
					err = tx.Commit(ctx, fmt.Sprintf(note, "pgmill", "last"))
				}
				require.ErrorIs(t, err, outcome)
				require.NoError(t, admin.QueryRow(ctx, `with gone as (delete from notes returning note) select array_agg(note order by note) from gone`).Scan(&notes))
				return notes
			}
			before := "before: " + owner + ", read committed"
			assert.Equal(t, []string{before}, attempt(sql.ErrNoRows), mode)
			assert.Equal(t, []string{before, "handler: " + tenant + ", serializable", "last: " + owner + ", serializable"}, attempt(nil), mode)
		}
	}
}

func TestInTxReplacesAConnectionThatIsReadOnly(t *testing.T) {
	t.Parallel()
	pool := testenv.Connect(t, testenv.BareURL(t), func(c *pgxpool.Config) { c.MaxConns = 1 })
	_, err := pool.Exec(t.Context(), `set default_transaction_read_only = on`)
	require.NoError(t, err)
	create := func(ctx context.Context, tx pgx.Tx) error {
		_, err := tx.Exec(ctx, `create table t ()`)
		return err
	}
	require.Error(t, pgmill.InTx(t.Context(), pool, create))
	assert.NoError(t, pgmill.InTx(t.Context(), pool, create))
}
