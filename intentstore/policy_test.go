package intentstore_test

import (
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/internal/intents"
	"github.com/pgmill/pgmill/internal/testenv"
)

func withPolicy(p intentstore.Policy) intentstore.Config {
	return intentstore.Config{Policies: map[string]intentstore.Policy{topic: p}}
}

func TestPolicySetsAttemptsBackoffAndTimeout(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	r := w.serve(withPolicy(intentstore.Policy{MaxAttempts: 5, RetryDelay: day, Timeout: 20 * time.Millisecond}), func(msg *message.Message) error {
		<-msg.Context().Done()
		return nil
	})
	w.dispatch(r, "", "a")
	for attempt := 1; attempt < 5; attempt++ {
		w.idle()
		assert.Equal(t, attempt, w.await("a", intentstore.Retrying).Attempts)
		w.advance(2 * day)
	}
	kept := w.await("a", intentstore.Kept)
	assert.Equal(t, 5, kept.Attempts)
	assert.Contains(t, kept.LastFailure, "deadline exceeded")

	for _, bad := range []intentstore.Policy{{MaxAttempts: -1}, {Timeout: -1}, {Concurrency: -1}, {Rate: -1}, {Rate: 1, Per: -1}, {Per: time.Second}} {
		assert.ErrorIs(t, r.SetPolicy(topic, bad), pgmill.ErrConfig)
		assert.ErrorIs(t, withPolicy(bad).Validate(), pgmill.ErrConfig)
	}
}

func TestRateHoldsAcrossReplicas(t *testing.T) {
	t.Parallel()
	const rate, per = 3, 300 * time.Millisecond
	w := newWorld(t)
	var mu sync.Mutex
	var starts []time.Time
	handle := func(*message.Message) error {
		mu.Lock()
		defer mu.Unlock()
		if starts = append(starts, time.Now()); len(starts)%4 == 0 {
			return intentstore.ErrConflict // The next try is a start too.
		}
		return nil
	}
	w.through(w.url).serve(withPolicy(intentstore.Policy{Rate: rate, Per: per}), handle)
	w.through(w.url).serve(withPolicy(intentstore.Policy{Rate: rate, Per: per}), handle)
	w.through(w.url).serve(intentstore.Config{}, handle) // As of an earlier release.
	w.record(numbered("", 13)...)
	w.drained()
	mu.Lock()
	defer mu.Unlock()
	require.Len(t, starts, 17)
	for i := rate; i < len(starts); i++ {
		assert.GreaterOrEqual(t, starts[i].Sub(starts[i-rate]), per)
	}
}

func TestCommandsThatWaitForTheirTurnHoldNoWorker(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	config := withPolicy(intentstore.Policy{Rate: 2, Per: day})
	config.Concurrency = 1
	r := w.runner(config)
	w.route(func(router *message.Router) {
		router.AddConsumerHandler("paced", topic, r, r.Handler(apply))
		router.AddConsumerHandler("other", "other", r, r.Handler(apply))
	})
	w.record(numbered("", 100)...)
	w.idle()
	require.NoError(t, r.Publish("other", command(t.Context(), "unrelated", "")))
	w.awaitGone("unrelated")
	assert.Equal(t, 98, w.count(`pgmill.intents where state = 'pending' and attempts = 1`))
	w.pass(day)
	assert.Len(t, w.effects(), 5)
}

func TestConcurrencyHoldsAcrossReplicasLanesAndTransports(t *testing.T) {
	t.Parallel()
	for name, serve := range map[string]func(*world, intentstore.Config, message.NoPublishHandlerFunc) *intentstore.Runner{
		"in process": (*world).serve, "over a transport": (*world).serveOverTransport,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w, g := newWorld(t), newGate()
			var running atomic.Int32
			var r *intentstore.Runner
			for range 2 {
				r = serve(w.through(w.url), withPolicy(intentstore.Policy{Concurrency: 2}), func(msg *message.Message) error {
					defer running.Add(-1)
					assert.LessOrEqual(t, running.Add(1), int32(2))
					return g.apply(msg)
				})
			}
			ids := numbered("", 20)
			for i, id := range ids {
				msg := command(t.Context(), id, "")
				if i%2 == 0 {
					intentstore.MarkHeavy(msg)
				}
				require.NoError(t, r.Publish(topic, msg))
			}
			receive(t, g.reached)
			testenv.Eventually(t, "two to be claimed", func() bool { return w.count(`pgmill.intents where state <> 'pending'`) == 2 })
			g.open()
			w.drained()
			assert.ElementsMatch(t, ids, w.effects())
		})
	}
}

func TestSlotOfAKilledReplicaGoesToItsOwnCommand(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	config := withPolicy(intentstore.Policy{Concurrency: 1})
	config.Grace = childGrace
	w.exec(`insert into pgmill.intent_handlers (topic, runner, handles, max_running, seen_at) values ($1, 'other', false, 1, now() + interval '1 hour')`, topic)
	w.record("a", "b", "c")
	child := testenv.StartChild(t, "worker", w.url, "during")
	child.WaitLine("during a")
	child.Kill()
	w.serve(config, apply)
	w.drained()
	assert.Equal(t, []string{"a", "b", "c"}, w.effects())
}

func TestPausedCommandStartsNothingAndUsesNoAttempt(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	transport, sent := tap()
	r := w.runner(intentstore.Config{Transport: transport, MaxAttempts: 1})
	w.dispatch(r, "", "on its way")
	handOver := receive(t, sent)
	w.exec(`insert into pgmill.pauses (kind, name) values ('command', $1)`, topic)
	w.dispatch(r, "", "waiting")
	handle := r.PublishingHandler(consumer(apply))
	_, err := handle(handOver.Copy())
	require.NoError(t, errors.Join(err, r.Publish("other", command(t.Context(), "unrelated", ""))))
	assert.Equal(t, "unrelated", receive(t, sent).UUID)
	assert.Empty(t, w.effects())

	w.exec(`delete from pgmill.pauses`)
	for range 2 {
		_, err = handle(receive(t, sent).Copy())
		require.NoError(t, err)
	}
	assert.ElementsMatch(t, []string{"on its way", "waiting"}, w.effects())
}

func TestCommandReservedForAServiceRunsOnlyThere(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	serve := func(service string) *intentstore.Runner {
		return w.serve(intentstore.Config{Service: service}, func(msg *message.Message) error {
			assert.NotContains(t, msg.Metadata, intents.ServiceHeader)
			return writeEffect(msg.Context(), service+" ran "+msg.UUID)
		})
	}
	reserved := command(t.Context(), "reserved", "")
	reserved.Metadata.Set(intents.ServiceHeader, "billing")
	require.NoError(t, serve("shipping").Publish(topic, reserved, command(t.Context(), "free", "")))
	w.awaitGone("free")
	serve("billing")
	w.drained()
	assert.Equal(t, []string{"shipping ran free", "billing ran reserved"}, w.effects())
}

func TestAnotherRunnersFewerAttemptsDoNotCutRetriesShort(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	strict := withPolicy(intentstore.Policy{MaxAttempts: 1})
	strict.Service = "crm"
	w.serve(strict, apply)
	r := w.serve(intentstore.Config{Service: "billing"}, func(*message.Message) error { return errBoom })
	msg := command(t.Context(), "a", "")
	msg.Metadata.Set(intents.ServiceHeader, "billing")
	require.NoError(t, r.Publish(topic, msg))
	assert.Equal(t, 3, w.await("a", intentstore.Kept).Attempts)
}

func TestStartOnAKilledReplicaCountsAgainstTheRate(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.exec(`insert into pgmill.intent_handlers (topic, runner, handles, rate, per, seen_at) values ($1, 'other', false, 1, '1 day', now() + interval '1 hour')`, topic)
	w.record("a", "b")
	child := testenv.StartChild(t, "worker", w.url, "during")
	child.WaitLine("during a")
	child.Kill()
	w.serve(intentstore.Config{Grace: 2 * childGrace}, apply)
	testenv.Eventually(t, "the dead replica's claim to lapse", func() bool { return w.count(`pgmill.intent_slots where ended`) == 1 })
	assert.Equal(t, 1, w.count(`pgmill.intent_slots`))
	w.advance(day)
	w.awaitEffects("a")
	w.pass(day)
	w.awaitEffects("a", "b")
}
