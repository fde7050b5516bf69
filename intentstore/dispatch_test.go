package intentstore_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/internal/testenv"
)

var errBoom = errors.New("boom")

func TestConcurrentDispatchesEachRunOnce(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	r := w.serve(intentstore.Config{}, apply)
	ids := numbered("", 200)
	var callers sync.WaitGroup
	for _, id := range ids {
		callers.Go(func() { assert.NoError(t, r.Publish(topic, command(t.Context(), id, id))) })
	}
	callers.Wait()
	w.drained()
	assert.ElementsMatch(t, ids, w.effects())
	assert.Empty(t, w.log.Errors())
}

func TestCommandRunsIfAndOnlyIfItsTransactionCommits(t *testing.T) {
	t.Parallel()
	w, ctx := newWorld(t), t.Context()
	r := w.serve(intentstore.Config{}, apply)
	db := stdlib.OpenDBFromPool(w.pool)
	defer db.Close()
	send := func(ctx context.Context, id string) { require.NoError(t, r.Publish(topic, command(ctx, id, "a"))) }

	for _, commit := range []bool{false, true} {
		tx, err := w.pool.Begin(ctx)
		require.NoError(t, err)
		sqlTx, err := db.BeginTx(ctx, nil)
		require.NoError(t, err)
		if commit {
			send(pgmill.WithTx(ctx, tx), "pgx")
			send(pgmill.WithSQLTx(ctx, sqlTx), "sql")
			require.NoError(t, errors.Join(tx.Commit(ctx), sqlTx.Commit()))
		} else {
			send(pgmill.WithTx(ctx, tx), "pgx, rolled back")
			send(pgmill.WithSQLTx(ctx, sqlTx), "sql, rolled back")
			require.NoError(t, errors.Join(tx.Rollback(ctx), sqlTx.Rollback()))
		}
	}
	require.NoError(t, pgmill.InTx(ctx, w.pool, func(ctx context.Context, _ pgx.Tx) error {
		require.ErrorIs(t, pgmill.InTx(ctx, w.pool, func(ctx context.Context, _ pgx.Tx) error {
			send(ctx, "savepoint, rolled back")
			return errBoom
		}), errBoom)
		send(ctx, "owned")
		return nil
	}))
	w.drained()
	assert.Equal(t, []string{"pgx", "sql", "owned"}, w.effects())
}

func TestBadCommandsAreRefusedWithoutAbortingTheTransaction(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	r := w.serve(intentstore.Config{MaxMessageBytes: 4096}, apply)
	require.NoError(t, pgmill.InTx(t.Context(), w.pool, func(ctx context.Context, _ pgx.Tx) error {
		delayed := command(ctx, "delayed", "")
		delayed.Metadata.Set("_watermill_delayed_for", "soon")
		for _, bad := range []*message.Message{
			command(ctx, "a\x00", ""), command(ctx, "a", "\xff"), command(ctx, "a", strings.Repeat("k", 2000)),
			command(t.Context(), "outside the transaction", ""), delayed, nil,
		} {
			require.ErrorIs(t, r.Publish(topic, command(ctx, "beside a bad one", ""), bad), pgmill.ErrConfig)
		}
		require.ErrorIs(t, r.Publish("", command(ctx, "a", "")), pgmill.ErrConfig)
		require.ErrorIs(t, r.Publish(topic, message.NewMessageWithContext(ctx, "a", make([]byte, 4097))), pgmill.ErrTooLarge)
		return r.Publish(topic, command(ctx, "good", ""))
	}))
	w.drained()
	assert.Equal(t, []string{"good"}, w.effects())

	require.ErrorIs(t, pgmill.InTx(t.Context(), newWorld(t).pool, func(ctx context.Context, _ pgx.Tx) error {
		return r.Publish(topic, command(ctx, "elsewhere", ""))
	}), pgmill.ErrOtherDatabase)
	require.NoError(t, r.Close())
	require.ErrorIs(t, r.Publish(topic, command(t.Context(), "late", "")), pgmill.ErrClosed)
}

func TestEveryQueryModeWorksAndSoDoesPgBouncer(t *testing.T) {
	t.Parallel()
	for _, mode := range []pgx.QueryExecMode{pgx.QueryExecModeCacheDescribe, pgx.QueryExecModeDescribeExec, pgx.QueryExecModeExec, pgx.QueryExecModeSimpleProtocol} {
		t.Run(mode.String(), func(t *testing.T) {
			t.Parallel()
			w := newWorld(t)
			url := w.url
			if mode == pgx.QueryExecModeExec || mode == pgx.QueryExecModeSimpleProtocol {
				bouncer, err := testenv.StartPgBouncer(t.Context(), w.url)
				require.NoError(t, err)
				t.Cleanup(func() { assert.NoError(t, bouncer.Close()) })
				url = bouncer.URL()
			}
			const id = `it's \ {"odd"} $1 %s`
			payloads := make(chan []byte, 8)
			r := w.through(url, func(c *pgxpool.Config) { c.ConnConfig.DefaultQueryExecMode = mode }).
				serve(intentstore.Config{MaxAttempts: 1}, func(msg *message.Message) error {
					if payloads <- msg.Payload; len(payloads) == 1 {
						return errBoom
					}
					return apply(msg)
				})
			msg := command(t.Context(), id, id)
			msg.Payload = []byte{0, '\\', 0xff}
			require.NoError(t, r.Publish(topic, msg))
			kept := w.await(id, intentstore.Kept)

			renewed, err := r.Store().TryRenew(t.Context(), kept.HandOver())
			require.NoError(t, err)
			assert.False(t, renewed)
			counts, err := r.Store().Count(t.Context(), intentstore.Filter{})
			require.NoError(t, err)
			assert.Equal(t, 1, counts.Kept)
			require.NoError(t, r.Store().Return(t.Context(), id))
			w.drained()
			assert.Equal(t, []string{id}, w.effects())
			assert.Equal(t, []byte(msg.Payload), <-payloads)
		})
	}
}
