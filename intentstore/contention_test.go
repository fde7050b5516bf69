package intentstore_test

import (
	"context"
	"slices"
	"strings"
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

// beforeTakeOver is a tracer that is called before a hand-over's first round trip.
type beforeTakeOver func(context.Context, *pgx.Conn)

func (f beforeTakeOver) TraceBatchStart(ctx context.Context, conn *pgx.Conn, data pgx.TraceBatchStartData) context.Context {
	if slices.ContainsFunc(data.Batch.QueuedQueries, func(q *pgx.QueuedQuery) bool { return strings.Contains(q.SQL, "take_over_intent") }) {
		f(ctx, conn)
	}
	return ctx
}

func (beforeTakeOver) TraceBatchQuery(context.Context, *pgx.Conn, pgx.TraceBatchQueryData) {}
func (beforeTakeOver) TraceBatchEnd(context.Context, *pgx.Conn, pgx.TraceBatchEndData)     {}
func (beforeTakeOver) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData)     {}
func (beforeTakeOver) TraceQueryStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryStartData) context.Context {
	return ctx
}

func hangUp(ctx context.Context, conn *pgx.Conn) { _ = conn.Close(ctx) }

// deliverCut delivers a hand-over to a worker that calls cut before it takes it over.
func (w *world) deliverCut(url string, handOver *message.Message, cut beforeTakeOver) {
	worker := w.through(url, func(c *pgxpool.Config) {
		c.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeExec
		c.ConnConfig.Tracer = cut
	}).runner(intentstore.Config{})
	_, err := worker.PublishingHandler(consumer(func(*message.Message) error { return pgmill.Permanent(errBoom) }))(handOver.Copy())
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

	w.deliverCut(w.url, handOver, hangUp)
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

	w.deliverCut(w.url, receive(t, sent), hangUp)
	// The take-over commits, and its reply is lost.
	w.deliverCut(proxy.URL(), receive(t, sent), func(context.Context, *pgx.Conn) {
		proxy.SetDelay(patience)
		go func() {
			w.await("a", intentstore.Running)
			proxy.Cut()
			proxy.SetDelay(0)
			proxy.Resume()
		}()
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
