package txctx_test

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/internal/txctx"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const (
	create = `drop table if exists t; create table t (n int unique deferrable initially deferred)`
	insert = `insert into t values ($1::int)`
)

func exec(ctx context.Context, on interface {
	Exec(context.Context, string, ...any) (pgconn.CommandTag, error)
}, sql string, args ...any,
) error {
	_, err := on.Exec(ctx, sql, args...)
	return err
}

// write inserts n as the outbox does a message.
func write(ctx context.Context, tx pgx.Tx, n int) error {
	if t := txctx.From(ctx); t != nil && t.Defer(1, insert, func() []any { return []any{n} }) {
		return nil
	}
	return exec(ctx, tx, insert, n)
}

func stored(t *testing.T, pool *pgxpool.Pool) (rows []int) {
	require.NoError(t, pool.QueryRow(t.Context(), `select array(select n from t order by n)`).Scan(&rows))
	return rows
}

// class is what a caller can match in an error.
func class(err error) string {
	return fmt.Sprintf("failed=%t code=%s cancelled=%t aborted=%t outage=%t retry=%t", err != nil, pgerr.Code(err),
		errors.Is(err, context.Canceled), errors.Is(err, pgx.ErrTxCommitRollback), pgerr.IsOutage(err), pgconn.SafeToRetry(err))
}

// firsts are first statements. Their transaction goes on whatever they return.
var firsts = map[string]func(ctx context.Context, tx pgx.Tx) error{
	"none":                    func(context.Context, pgx.Tx) error { return nil },
	"an insert":               func(ctx context.Context, tx pgx.Tx) error { return exec(ctx, tx, insert, 1) },
	"refused at commit":       func(ctx context.Context, tx pgx.Tx) error { return exec(ctx, tx, insert, 9) },
	"bad syntax":              func(ctx context.Context, tx pgx.Tx) error { return exec(ctx, tx, `insert $1`, 1) },
	"too few arguments":       func(ctx context.Context, tx pgx.Tx) error { return exec(ctx, tx, insert+`, ($2)`, 1) },
	"an argument too large":   func(ctx context.Context, tx pgx.Tx) error { return exec(ctx, tx, insert, int64(1)<<40) },
	"an unencodable argument": func(ctx context.Context, tx pgx.Tx) error { return exec(ctx, tx, insert, struct{}{}) },
	"named arguments": func(ctx context.Context, tx pgx.Tx) error {
		return exec(ctx, tx, `insert into t values (@n::int)`, pgx.NamedArgs{"n": 1})
	},
	"named arguments and a mode": func(ctx context.Context, tx pgx.Tx) error {
		return exec(ctx, tx, `do $$ begin end $$ `+"\n"+`language @l`, pgx.NamedArgs{"l": "plpgsql"}, pgx.QueryExecModeSimpleProtocol)
	},
	"a prepared name": func(ctx context.Context, tx pgx.Tx) error { return exec(ctx, tx, "prepared", 1) },
	"a cancelled statement": func(ctx context.Context, tx pgx.Tx) error {
		ctx, cancel := context.WithCancel(ctx)
		cancel()
		return exec(ctx, tx, insert, 1)
	},
}

func TestATransactionEndsAsAPlainOneDoes(t *testing.T) {
	t.Parallel()
	for mode := pgx.QueryExecModeCacheStatement; mode <= pgx.QueryExecModeSimpleProtocol; mode++ {
		t.Run(mode.String(), func(t *testing.T) {
			t.Parallel()
			ctx, url := t.Context(), testenv.BareURL(t)
			require.NoError(t, exec(ctx, testenv.Connect(t, url), create))
			pool := testenv.Connect(t, url, func(c *pgxpool.Config) {
				c.MaxConns, c.ConnConfig.DefaultQueryExecMode = 1, mode
				c.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error {
					_, err := conn.Prepare(ctx, "prepared", insert)
					return err
				}
			})
			for name, first := range firsts {
				var seen []string
				steps := func(ctx context.Context, tx pgx.Tx) error {
					seen = append(seen, class(first(ctx, tx)))
					return write(ctx, tx, 9)
				}
				ended := func(err error) []string {
					all := append(seen, class(err), fmt.Sprint(stored(t, pool)))
					require.NoError(t, exec(ctx, pool, `delete from t`))
					seen = nil
					return all
				}
				plain := ended(pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error { return steps(ctx, tx) }))
				assert.Equal(t, plain, ended(txctx.Run(ctx, pool, pgx.TxOptions{}, steps)), name)
			}
		})
	}
}

func TestTheConnectionOfAFailedTransactionCommitsNothing(t *testing.T) {
	t.Parallel()
	pool := testenv.Connect(t, testenv.BareURL(t))
	require.NoError(t, exec(t.Context(), pool, create))
	for _, refused := range []string{`insert into nowhere values (1)`, `select 1 / (random() * 0)`} {
		err := txctx.Run(t.Context(), pool, pgx.TxOptions{}, func(ctx context.Context, tx pgx.Tx) error {
			require.True(t, txctx.From(ctx).Defer(1, refused, func() []any { return nil }))
			return exec(ctx, tx.Conn(), insert, 1)
		})
		assert.NotEmpty(t, pgerr.Code(err))
		assert.Empty(t, stored(t, pool))
	}
}

// queries is a tracer that knows nothing of batches.
type queries []string

func (q *queries) TraceQueryStart(ctx context.Context, _ *pgx.Conn, data pgx.TraceQueryStartData) context.Context {
	*q = append(*q, data.SQL)
	return ctx
}

func (*queries) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData) {}

func TestATracerOfQueriesAloneSeesEveryStatement(t *testing.T) {
	t.Parallel()
	var seen queries
	pool := testenv.Connect(t, testenv.BareURL(t), func(c *pgxpool.Config) { c.ConnConfig.Tracer = &seen })
	require.NoError(t, exec(t.Context(), pool, create))
	seen = nil
	require.NoError(t, txctx.Run(t.Context(), pool, pgx.TxOptions{}, func(ctx context.Context, tx pgx.Tx) error {
		return errors.Join(exec(ctx, tx, insert, 1), write(ctx, tx, 2))
	}))
	assert.Equal(t, queries{"begin", insert, insert, "commit"}, seen)
}

func TestAnInterruptedTransactionLeavesNothingOrEverything(t *testing.T) {
	t.Parallel()
	for mode := pgx.QueryExecModeCacheStatement; mode <= pgx.QueryExecModeSimpleProtocol; mode++ {
		t.Run(mode.String(), func(t *testing.T) {
			t.Parallel()
			url := testenv.BareURL(t)
			proxy, err := testenv.StartProxy(url)
			require.NoError(t, err)
			t.Cleanup(func() { assert.NoError(t, proxy.Close()) })
			direct := testenv.Connect(t, url)
			require.NoError(t, exec(t.Context(), direct, create))
			pool := testenv.Connect(t, proxy.URL(), func(c *pgxpool.Config) { c.MaxConns, c.ConnConfig.DefaultQueryExecMode = 1, mode })
			run := func(n int, interrupt func(cancel func())) error {
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				return txctx.Run(ctx, pool, pgx.TxOptions{}, func(ctx context.Context, tx pgx.Tx) error {
					require.NoError(t, errors.Join(exec(ctx, tx, insert, n), write(ctx, tx, -n)))
					interrupt(cancel)
					return nil
				})
			}
			require.ErrorIs(t, run(1, func(cancel func()) { cancel() }), context.Canceled)
			require.Panics(t, func() { _ = run(2, func(func()) { panic("boom") }) })
			require.Error(t, run(3, func(func()) { proxy.Cut(); proxy.Resume() }))
			require.NoError(t, run(4, func(func()) {}))
			assert.Equal(t, []int{-4, 4}, stored(t, direct))

			err = run(5, func(func()) { proxy.CutAtCommit() })
			require.Error(t, err)
			assert.False(t, pgconn.SafeToRetry(err), "it may have committed: %v", err)
			assert.Contains(t, [][]int{{-4, 4}, {-5, -4, 4, 5}}, stored(t, direct))
		})
	}
}

func TestBehindAPoolerEveryStatementIsInTheTransaction(t *testing.T) {
	t.Parallel()
	url := testenv.BareURL(t)
	pooler, err := testenv.StartPgBouncer(t.Context(), url)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, pooler.Close()) })
	for mode := pgx.QueryExecModeCacheDescribe; mode <= pgx.QueryExecModeSimpleProtocol; mode++ {
		pool := testenv.Connect(t, pooler.URL(), func(c *pgxpool.Config) { c.ConnConfig.DefaultQueryExecMode = mode })
		require.NoError(t, exec(t.Context(), pool, create))
		require.NoError(t, txctx.Run(t.Context(), pool, pgx.TxOptions{}, func(ctx context.Context, tx pgx.Tx) error {
			return errors.Join(exec(ctx, tx, insert, 1), write(ctx, tx, 2), exec(ctx, tx, insert, 3), write(ctx, tx, 4))
		}))
		var rows, transactions int
		require.NoError(t, pool.QueryRow(t.Context(), `select count(*), count(distinct xmin::text) from t`, pgx.QueryExecModeExec).Scan(&rows, &transactions))
		assert.Equal(t, []int{4, 1}, []int{rows, transactions}, mode)
	}
}
