package intentstore_test

import (
	"context"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/internal/testenv"
)

// deliverCut delivers a hand-over to a worker that calls cut once it has the handler's connection.
func (w *world) deliverCut(url string, handOver *message.Message, cut func(context.Context, *pgx.Conn) error) {
	type delivering struct{}
	worker := w.through(url, func(c *pgxpool.Config) {
		c.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeExec
		c.PrepareConn = func(ctx context.Context, conn *pgx.Conn) (bool, error) {
			if ctx.Value(delivering{}) == nil {
				return true, nil
			}
			return true, cut(ctx, conn)
		}
	}).runner(intentstore.Config{})
	msg := handOver.Copy()
	msg.SetContext(context.WithValue(w.t.Context(), delivering{}, true))
	_, err := worker.PublishingHandler(consumer(func(*message.Message) error { return pgmill.Permanent(errBoom) }))(msg)
	require.NoError(w.t, err)
}

func TestRepeatedHandOverThatCannotBeginLeavesTheRunningOneAlone(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t), newGate()
	transport, sent := tap()
	r := w.runner(intentstore.Config{Transport: transport})
	w.dispatch(r, "", "a")
	handOver := receive(t, sent)
	done := make(chan error, 1)
	go func() {
		_, err := r.PublishingHandler(consumer(g.apply))(handOver.Copy())
		done <- err
	}()
	receive(t, g.reached)

	w.deliverCut(w.url, handOver, func(ctx context.Context, conn *pgx.Conn) error { return conn.Close(ctx) })
	g.open()
	require.NoError(t, receive(t, done))
	assert.Equal(t, []string{"a"}, w.effects())
}

func TestHandOverThatCannotBeginIsMadeAgainOnTheSameAttempt(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	_, proxy := w.proxied()
	transport, sent := tap()
	r := w.runner(intentstore.Config{Transport: transport, MaxAttempts: 1})
	w.dispatch(r, "", "a")

	w.deliverCut(w.url, receive(t, sent), func(ctx context.Context, conn *pgx.Conn) error { return conn.Close(ctx) })
	w.deliverCut(proxy.URL(), receive(t, sent), func(context.Context, *pgx.Conn) error {
		proxy.CutAtCommit() // Of the take-over.
		return nil
	})
	_, err := r.PublishingHandler(consumer(apply))(receive(t, sent).Copy())
	require.NoError(t, err)
	assert.Equal(t, []string{"a"}, w.effects())
}

func TestDispatchThatWaitsForAnOpenTransactionHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	w, ctx := newWorld(t), t.Context()
	r := w.serve(intentstore.Config{}, apply)
	tx, err := w.pool.Begin(ctx)
	require.NoError(t, err)
	defer tx.Rollback(ctx)
	require.NoError(t, r.Publish(topic, command(pgmill.WithTx(ctx, tx), "contested", "")))
	result := make(chan error, 1)
	go func() { result <- r.Publish(topic, command(ctx, "contested", "")) }()
	testenv.Eventually(t, "the dispatch to wait", func() (waits bool) {
		require.NoError(t, w.pool.QueryRow(ctx, `select count(*) > 0 from pg_stat_activity
			where datname = current_database() and wait_event = 'transactionid'`).Scan(&waits))
		return waits
	})

	// Had this waited its turn, the contested dispatch would have given up by now.
	w.dispatch(r, "", "other")
	require.NoError(t, tx.Rollback(ctx))
	require.NoError(t, receive(t, result))
	w.drained()
	assert.ElementsMatch(t, []string{"other", "contested"}, w.effects())
}
