package intentstore_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/intentstore"
)

func TestRetryOrPoisonQueueInsideCommitsNoFailedTry(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	poison, err := middleware.PoisonQueue(publisherFunc(func(string, ...*message.Message) error { return nil }), "poison")
	require.NoError(t, err)
	inside := map[string]message.HandlerMiddleware{"Retry": middleware.Retry{MaxRetries: 1}.Middleware, "PoisonQueue": poison}
	r := w.runner(intentstore.Config{})
	w.route(func(router *message.Router) {
		for name, inner := range inside {
			var runs atomic.Int32
			router.AddConsumerHandler(name, name, r, r.Handler(func(msg *message.Message) error {
				if runs.Add(1) == 1 {
					return errors.Join(apply(msg), errBoom)
				}
				return apply(msg)
			})).AddMiddleware(r.Middleware, inner)
		}
	})
	for name := range inside {
		require.NoError(t, r.Publish(name, command(t.Context(), name, "")))
		assert.Contains(t, w.await(name, intentstore.Kept).LastFailure, "add "+name+" first")
	}
	assert.Empty(t, w.effects())
}

func TestHandlerThatEndsItsTransactionIsKeptAndNotRunAgain(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	send := func(sql string) func(context.Context, pgx.Tx) {
		return func(ctx context.Context, tx pgx.Tx) { _, _ = tx.Exec(ctx, sql) }
	}
	misuses := map[string]func(context.Context, pgx.Tx){
		"commit":          func(ctx context.Context, tx pgx.Tx) { _ = tx.Commit(ctx) },
		"commit as SQL":   send(`COMMIT`),
		"rollback as SQL": send(`rollback`),
		"own transaction": send(`begin; select 1; commit`),
		"in a script":     send(`select 1; commit`),
		"after a comment": send("-- name: X\ncommit"),
		"and chain":       send(`rollback and chain`),
	}
	r := w.serve(intentstore.Config{}, func(msg *message.Message) error {
		assert.NoError(t, apply(msg))
		misuses[msg.UUID](msg.Context(), pgmill.Tx(msg.Context()))
		_ = apply(msg)
		return nil
	})
	for name := range misuses {
		w.dispatch(r, "", name)
		assert.Contains(t, w.await(name, intentstore.Kept).LastFailure, "only pgmill may", name)
	}
	assert.Empty(t, w.effects())
}
