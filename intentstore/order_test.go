package intentstore_test

import (
	"context"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/intentstore"
)

func TestAggregateRunsOneAtATimeInDispatchOrderAcrossInstances(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	var running, failed sync.Map
	handle := func(msg *message.Message) error {
		aggregate := msg.Metadata["aggregateId"]
		_, overlaps := running.LoadOrStore(aggregate, true)
		defer running.Delete(aggregate)
		assert.False(t, overlaps, msg.UUID)
		if _, again := failed.LoadOrStore(msg.UUID, true); !again && strings.HasSuffix(msg.UUID, "3") {
			return errBoom
		}
		return apply(msg)
	}
	runners := []*intentstore.Runner{w.serve(intentstore.Config{}, handle), w.through(w.url).serve(intentstore.Config{}, handle)}
	aggregates := []string{"a", "b", "c", "d"}
	var callers sync.WaitGroup
	for _, aggregate := range aggregates {
		callers.Go(func() {
			for i, id := range numbered(aggregate, 30) {
				assert.NoError(t, runners[i%2].Publish(topic, command(t.Context(), id, aggregate)))
			}
		})
	}
	callers.Wait()
	w.drained()
	for _, aggregate := range aggregates {
		own := slices.DeleteFunc(w.effects(), func(id string) bool { return !strings.HasPrefix(id, aggregate) })
		assert.Equal(t, numbered(aggregate, 30), own)
	}
}

func TestCommandsOfOneTransactionRunInOrderAcrossTopics(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	r := w.serve(intentstore.Config{}, apply)
	other := w.runner(intentstore.Config{})
	w.route(func(router *message.Router) {
		router.AddConsumerHandler("other", "other", other, other.Handler(apply))
	})
	require.NoError(t, pgmill.InTx(t.Context(), w.pool, func(ctx context.Context, _ pgx.Tx) error {
		require.NoError(t, r.Publish("other", command(ctx, "z", "a"), command(ctx, "y", "a")))
		require.NoError(t, r.Publish(topic, command(ctx, "x", "a")))
		return r.Publish("other", command(ctx, "w", "a"))
	}))
	w.drained()
	assert.Equal(t, []string{"z", "y", "x", "w"}, w.effects())
}

func TestEarlierDispatchThatCommitsLateWaitsForTheRunningCommand(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t), newGate()
	r := w.serve(intentstore.Config{}, g.only("second"))
	require.NoError(t, pgmill.InTx(t.Context(), w.pool, func(ctx context.Context, _ pgx.Tx) error {
		require.NoError(t, r.Publish(topic, command(ctx, "first", "a")))
		w.dispatch(r, "a", "second", "third")
		receive(t, g.reached)
		return nil
	}))
	w.await("first", intentstore.Queued)
	g.open()
	w.drained()
	assert.Equal(t, []string{"second", "first", "third"}, w.effects())
}

func TestRetryHoldsItsAggregateBackAndAKeptIntentDoesNot(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	r := w.serve(intentstore.Config{RetryDelay: never, MaxRetryDelay: never}, func(msg *message.Message) error {
		switch msg.UUID {
		case "retrying":
			return errBoom
		case "kept":
			return pgmill.Permanent(errBoom)
		}
		return apply(msg)
	})
	w.dispatch(r, "a", "retrying", "behind retrying")
	w.dispatch(r, "b", "kept", "behind kept")
	w.await("retrying", intentstore.Retrying)
	w.await("behind retrying", intentstore.Queued)
	w.awaitGone("behind kept")
	assert.Equal(t, []string{"behind kept"}, w.effects())
}

func TestBacklogBehindOneAggregateIsQueuedOutOfTheWay(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t), newGate()
	w.exec(`insert into pgmill.intents (id, topic, aggregate_id, heavy, recorded_at, due_at, metadata, payload)
		select n, $1, 'deep', false, now(), now(), '{}', '' from generate_series(1, 10000) n`, topic)
	r := w.serve(intentstore.Config{}, g.only("1"))
	w.dispatch(r, "shallow", "other")
	w.awaitGone("other")

	counts, err := w.store.Count(t.Context(), intentstore.Filter{State: intentstore.Queued})
	require.NoError(t, err)
	assert.Equal(t, 9999, counts.Open)
	g.open()
}

func TestAggregateGoesOnIfNobodyPassedItsTurnOn(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	require.NoError(t, w.runner(intentstore.Config{}).Publish(topic, command(t.Context(), "first", "a"), command(t.Context(), "second", "a")))
	require.NoError(t, w.store.Complete(t.Context(), intentstore.HandOver{ID: "first"}))
	w.await("second", intentstore.Queued)

	w.serve(intentstore.Config{}, apply)
	w.drained()
	assert.Equal(t, []string{"second"}, w.effects())
}

func TestHeavyCommandsHaveALaneOfEightAndDelayNoLightOne(t *testing.T) {
	t.Parallel()
	for name, serve := range map[string]func(*world, intentstore.Config, message.NoPublishHandlerFunc) *intentstore.Runner{
		"in process": (*world).serve, "over a transport": (*world).serveOverTransport,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w, g := newWorld(t), newGate()
			r := serve(w, intentstore.Config{}, func(msg *message.Message) error {
				if msg.UUID == "light" {
					return apply(msg)
				}
				return g.apply(msg)
			})
			for _, id := range numbered("heavy", 10) {
				msg := command(t.Context(), id, "a")
				intentstore.MarkHeavy(msg)
				require.NoError(t, r.Publish(topic, msg))
			}
			for range 8 {
				receive(t, g.reached)
			}
			w.dispatch(r, "a", "light")
			w.awaitGone("light")
			assert.EqualValues(t, 8, g.runs.Load())
			g.open()
			w.drained()
			assert.Len(t, w.effects(), 11)
		})
	}
}
