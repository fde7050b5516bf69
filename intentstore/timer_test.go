package intentstore_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/delay"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/internal/testenv"
)

const day = 24 * time.Hour

func later(ctx context.Context, id, aggregate string, wait time.Duration) *message.Message {
	msg := command(ctx, id, aggregate)
	intentstore.After(msg, wait)
	return msg
}

// applyPayload is a handler whose effect is its command's payload.
func applyPayload(msg *message.Message) error { return writeEffect(msg.Context(), string(msg.Payload)) }

func withPayload(msg *message.Message, payload string) *message.Message {
	msg.Payload = []byte(payload)
	return msg
}

func TestScheduledCommandNeverRunsEarly(t *testing.T) {
	t.Parallel()
	const wait = 800 * time.Millisecond
	w := newWorld(t)
	ways := map[string]func(*message.Message){
		"At":          func(msg *message.Message) { intentstore.At(msg, time.Now().Add(wait)) },
		"After":       func(msg *message.Message) { intentstore.After(msg, wait) },
		"delay.For":   func(msg *message.Message) { delay.Message(msg, delay.For(wait)) },
		"delay.Until": func(msg *message.Message) { delay.Message(msg, delay.Until(time.Now().Add(wait))) },
	}
	r := w.serve(intentstore.Config{}, func(msg *message.Message) error {
		sent, err := time.Parse(time.RFC3339, msg.Metadata["sent"])
		assert.GreaterOrEqual(t, time.Since(sent), wait, msg.UUID)
		assert.NotContains(t, msg.Metadata, delay.DelayedForKey, "a handler that copies it would delay the next command")
		return errors.Join(err, apply(msg))
	})
	for name, set := range ways {
		msg := command(t.Context(), name, "")
		msg.Metadata.Set("sent", time.Now().Format(time.RFC3339Nano))
		set(msg)
		require.NoError(t, r.Publish(topic, msg))
	}
	testenv.Eventually(t, "all to run", func() bool { return len(w.effects()) == len(ways) })
}

func TestTimeInThePastMeansNowAndKeepsItsPlace(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	r := w.serve(intentstore.Config{}, apply)
	var ids []string
	require.NoError(t, pgmill.InTx(t.Context(), w.pool, func(ctx context.Context, _ pgx.Tx) error {
		for _, past := range []time.Time{{}, time.Date(0, 1, 1, 0, 0, 0, 0, time.UTC), time.Unix(0, 0), time.Now().Add(-time.Second)} {
			msg := command(ctx, past.String(), "x")
			intentstore.At(msg, past)
			require.NoError(t, r.Publish(topic, msg))
			ids = append(ids, msg.UUID)
		}
		unreachable := command(ctx, "unreachable", "x")
		intentstore.At(unreachable, time.Date(300_000, 1, 1, 0, 0, 0, 0, time.UTC))
		require.ErrorIs(t, r.Publish(topic, unreachable), pgmill.ErrConfig)
		return r.Publish(topic, later(ctx, "negative", "x", -day), later(ctx, "far", "x", 1<<63-1), command(ctx, "plain", "x"))
	}))
	w.idle()
	assert.Equal(t, append(ids, "negative", "plain"), w.effects())
}

func TestTimerHoldsNothingBackAndThenJoinsTheEndOfItsLine(t *testing.T) {
	t.Parallel()
	w, g, ctx := newWorld(t), newGate(), t.Context()
	r := w.serve(intentstore.Config{}, g.only("slow"))
	w.through(w.url).serve(intentstore.Config{}, g.only("slow"))
	require.NoError(t, r.Publish(topic, later(ctx, "last", "x", 2*day), later(ctx, "z", "x", day), later(ctx, "y", "x", day)))
	w.dispatch(r, "x", "first", "slow", "waiting")
	receive(t, g.reached)

	w.advance(2 * day)
	w.await("last", intentstore.Queued)
	g.open()
	w.idle()
	assert.Equal(t, []string{"first", "slow", "waiting", "z", "y", "last"}, w.effects())
}

func TestMovingAndCancellingCommitWithTheTransaction(t *testing.T) {
	t.Parallel()
	w, ctx := newWorld(t), t.Context()
	r := w.serve(intentstore.Config{}, applyPayload)
	for _, id := range []string{"moved", "cancelled", "left", "hurried"} {
		require.NoError(t, r.Publish(topic, withPayload(later(ctx, id, "", day), id)))
	}
	change := func(move, cancel string, result error) {
		require.ErrorIs(t, pgmill.InTx(ctx, w.pool, func(ctx context.Context, _ pgx.Tx) error {
			require.NoError(t, r.Publish(topic, withPayload(later(ctx, move, "", 2*day), "stale"), withPayload(later(ctx, move, "", 3*day), "new")))
			for id, there := range map[string]bool{cancel: true, "unknown": false} {
				found, err := r.Cancel(ctx, id)
				require.NoError(t, err)
				assert.Equal(t, there, found)
			}
			_, err := r.Cancel(ctx, "a\x00")
			require.ErrorIs(t, err, pgmill.ErrConfig)
			return result
		}), result)
	}
	change("left", "left", errBoom)
	change("moved", "cancelled", nil)
	require.NoError(t, r.Publish(topic, withPayload(command(ctx, "hurried", ""), "now")))

	for _, want := range [][]string{{"now"}, {"now", "left"}, {"now", "left"}, {"now", "left", "new"}} {
		w.idle()
		assert.Equal(t, want, w.effects())
		w.advance(day)
	}
}

func TestCancellingAWaitingCommandPassesItsTurnOn(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	r := w.serve(intentstore.Config{RetryDelay: day}, func(msg *message.Message) error {
		if msg.UUID == "failing" {
			return errBoom
		}
		return apply(msg)
	})
	w.dispatch(r, "x", "failing", "queued", "next")
	w.await("failing", intentstore.Retrying)
	for _, id := range []string{"queued", "failing"} {
		found, err := r.Cancel(t.Context(), id)
		require.NoError(t, err)
		assert.True(t, found)
	}
	w.drained()
	assert.Equal(t, []string{"next"}, w.effects())
}

func TestLoserOfTheRaceWithTheStartKeepsItsTransaction(t *testing.T) {
	t.Parallel()
	for _, level := range []pgx.TxIsoLevel{pgx.ReadCommitted, pgx.RepeatableRead, pgx.Serializable} {
		t.Run(string(level), func(t *testing.T) {
			t.Parallel()
			w, g := newWorld(t), newGate()
			r := w.serve(intentstore.Config{}, g.only("a"))
			require.NoError(t, r.Publish(topic, later(t.Context(), "a", "", day)))
			tx, err := w.pool.BeginTx(t.Context(), pgx.TxOptions{IsoLevel: level})
			require.NoError(t, err)
			defer tx.Rollback(t.Context())
			ctx := pgmill.WithTx(t.Context(), tx)
			require.NoError(t, writeEffect(ctx, "before"))
			w.advance(day)
			receive(t, g.reached)

			_, err = r.Cancel(ctx, "a")
			require.ErrorIs(t, err, intentstore.ErrStarted)
			require.ErrorIs(t, r.Publish(topic, command(ctx, "beside it", ""), later(ctx, "a", "", day)), intentstore.ErrStarted)
			require.ErrorIs(t, r.Publish(topic, later(t.Context(), "a", "", day)), intentstore.ErrStarted)
			g.open()
			w.awaitGone("a") // The loser holds no lock on it.
			require.NoError(t, writeEffect(ctx, "after"))
			require.NoError(t, tx.Commit(ctx))
			w.advance(day)
			w.idle()
			assert.Equal(t, []string{"before", "a", "after"}, w.effects())
		})
	}
}

func TestCancelThatRacesWithTheStartHasOneWinner(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	r := w.serve(intentstore.Config{}, apply)
	w.through(w.url).serve(intentstore.Config{}, apply)
	ids := numbered("", 120)
	cancelled := make([]bool, len(ids))
	var callers sync.WaitGroup
	for i, id := range ids {
		callers.Go(func() {
			assert.NoError(t, r.Publish(topic, later(t.Context(), id, "", time.Millisecond)))
			time.Sleep(time.Duration(i) * 2 * time.Millisecond) // This spreads the calls over the start.
			var err error
			if cancelled[i], err = r.Cancel(t.Context(), id); err != nil {
				assert.ErrorIs(t, err, intentstore.ErrStarted)
			}
		})
	}
	callers.Wait()
	w.idle()
	var want []string
	for i, id := range ids {
		if !cancelled[i] {
			want = append(want, id)
		}
	}
	assert.ElementsMatch(t, want, w.effects())
}

func TestOpenTransactionThatCancelsATimerHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	w, ctx := newWorld(t), t.Context()
	r := w.runner(intentstore.Config{})
	require.NoError(t, r.Publish(topic, later(ctx, "held", "", day), later(ctx, "other", "", day)))
	w.advance(day)
	tx, err := w.pool.Begin(ctx)
	require.NoError(t, err)
	defer tx.Rollback(ctx)
	_, err = r.Cancel(pgmill.WithTx(ctx, tx), "held")
	require.NoError(t, err)

	w.serve(intentstore.Config{}, apply)
	w.awaitEffects("other")
	require.NoError(t, tx.Rollback(ctx))
	w.awaitEffects("other", "held")
}

func TestHandlerSchedulesItsOwnIDAgain(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	r := w.runner(intentstore.Config{})
	var runs atomic.Int32
	w.route(func(router *message.Router) {
		router.AddConsumerHandler("handler", topic, r, r.Handler(func(msg *message.Message) error {
			ctx, n := msg.Context(), runs.Add(1)
			if err := errors.Join(apply(msg), r.Publish(topic, later(ctx, msg.UUID, "", time.Duration(n-1)*day))); err != nil || n < 3 {
				return err
			}
			_, err := r.Cancel(ctx, msg.UUID)
			return err
		}))
	})
	w.dispatch(r, "", "a")
	for _, want := range []int{2, 3, 3} {
		w.idle()
		assert.Len(t, w.effects(), want)
		w.advance(7 * day)
	}
}

func TestTimerWhoseWorkerIsKilledRunsOnce(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	require.NoError(t, w.runner(intentstore.Config{}).Publish(topic, later(t.Context(), "a", "", day)))
	child := testenv.StartChild(t, "worker", w.url, "during")
	w.advance(day)
	child.WaitLine("during a")
	child.Kill()
	w.serve(intentstore.Config{Grace: childGrace}, apply)
	w.idle()
	assert.Equal(t, []string{"a"}, w.effects())
}

// BenchmarkTimers reports the lateness of 10,000 timers that are due over ten
// seconds, beside a million that are not.
func BenchmarkTimers(b *testing.B) {
	const n = 10_000
	w := newWorld(b)
	w.exec(`insert into pgmill.intent_timers (id, topic, due_at, recorded_at, heavy, awaited, metadata, payload)
		select 'far' || n, $1, now() + interval '1 day' + n * interval '1 second', now(), false, false, '{}', '' from generate_series(1, 1e6::int) n`, topic)
	late := make(chan time.Duration, n)
	r := w.serve(intentstore.Config{}, func(msg *message.Message) error {
		due, err := time.Parse(time.RFC3339, string(msg.Payload))
		late <- time.Since(due)
		return errors.Join(err, apply(msg))
	})
	var all []time.Duration
	for b.Loop() {
		first, messages := time.Now().Add(3*time.Second), make([]*message.Message, n)
		for i := range messages {
			due := first.Add(time.Duration(i) * time.Millisecond)
			messages[i] = withPayload(command(b.Context(), "", fmt.Sprint(i)), due.Format(time.RFC3339Nano))
			intentstore.At(messages[i], due)
		}
		require.NoError(b, r.Publish(topic, messages...))
		for range n {
			all = append(all, receive(b, late))
		}
	}
	slices.Sort(all)
	require.Positive(b, all[0])
	b.ReportMetric(float64(all[len(all)*99/100].Milliseconds()), "p99-ms")
}
