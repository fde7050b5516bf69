package admin_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/delay"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/admin"
	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/internal/testenv"
	tt "github.com/pgmill/pgmill/internal/transporttest"
	"github.com/pgmill/pgmill/outboxforwarder"
	"github.com/pgmill/pgmill/transport"
)

// stage handles messages as their ids say, until it is mended.
type stage struct {
	world
	mended  atomic.Bool
	release chan struct{}
}

func (s *stage) handle(ctx context.Context, id string) error {
	switch {
	case id == "slow":
		select {
		case <-s.release:
		case <-s.T.Context().Done():
		}
	case s.mended.Load():
	case id == "flaky":
		return pgmill.RetryAfter(errors.New("order 17 timed out"), time.Hour)
	case id == "bad":
		return pgmill.Permanent(errors.New("order 18 has no carrier"))
	}
	_, err := s.Pool.Exec(ctx, `insert into effects (consumer, id) values ('stage', $1)`, id)
	return err
}

func inTwoWeeks(id, key string) *message.Message {
	msg := tt.Event(id, key)
	delay.Message(msg, delay.For(14*24*time.Hour))
	return msg
}

// play publishes a message for each state, and mends them all with the verbs.
func (s *stage) play(setAside admin.State, publish func(...*message.Message)) {
	t := s.T
	publish(tt.Event("flaky", "a"), tt.Event("behind", "a"), tt.Event("last", "a"), tt.Event("bad", "b"), inTwoWeeks("timer", "c"), inTwoWeeks("dropped", "d"))
	want := map[string]admin.State{
		"flaky": admin.Retrying, "behind": admin.Blocked, "last": admin.Blocked, "bad": setAside, "timer": admin.Scheduled, "dropped": admin.Scheduled,
	}
	s.await(want)
	publish(tt.Event("slow", "e"))
	want["slow"] = admin.Running
	s.await(want)

	flaky := must(s.Get(t.Context(), s.one("last").BlockedBy))
	assert.Equal(t, []any{"flaky", "a", 1, "order 17 timed out", "{}"}, []any{flaky.MessageID, flaky.Key, flaky.Attempts, flaky.Reason, string(flaky.Message.Payload)})
	assert.WithinDuration(t, time.Now().Add(time.Hour), flaky.Due, 10*time.Minute)
	assert.ElementsMatch(t, []string{"flaky", "behind", "last"}, idsOf(s.all(admin.Filter{Key: "a"})))
	assert.Equal(t, []string{"bad"}, idsOf(s.all(admin.Filter{Search: "NO CARRIER"})))
	assert.Equal(t, map[admin.State]int64{admin.Retrying: 1, admin.Blocked: 2, admin.Scheduled: 2}, must(s.Count(t.Context(), admin.Filter{}.For(admin.Cancel))).ByState)

	for _, v := range []admin.Verb{admin.Retry, admin.RunNow, admin.Cancel, admin.Discard} {
		assert.Zero(t, s.apply(v, admin.Filter{MessageID: "slow"}), v)
	}
	assert.Zero(t, s.apply(admin.Discard, admin.Filter{Key: "a"}))
	assert.Equal(t, admin.Result{Changed: 2}, s.apply(admin.Cancel, admin.Filter{Refs: []string{s.one("behind").Ref, s.one("dropped").Ref}}))
	close(s.release)
	s.AwaitEffects("stage", "slow")
	s.mended.Store(true)
	assert.Equal(t, admin.Result{Changed: 1}, s.apply(admin.RunNow, in(admin.Scheduled)))
	s.AwaitEffects("stage", "slow", "timer")

	groups := must(s.Failures(t.Context(), admin.Filter{States: []admin.State{admin.Retrying}})).Groups
	require.Len(t, groups, 1)
	assert.Equal(t, "order # timed out", groups[0].Pattern)
	assert.Equal(t, admin.Result{Changed: 1}, s.apply(admin.Retry, groups[0].Filter()))
	s.AwaitEffects("stage", "slow", "timer", "flaky", "last")
	assert.Equal(t, admin.Result{Changed: 1}, s.apply(admin.Retry, admin.Filter{}))
	s.AwaitEffects("stage", "slow", "timer", "flaky", "last", "bad")
	s.await(map[string]admin.State{})
}

// pauses shows that a message waits while something is paused, whether the
// replica was running or starts then, and is handled afterwards.
func (s *stage) pauses(p admin.Pause, start func() (stop func()), publish func(...*message.Message)) {
	t := s.T
	stop := start()
	p.By = "ada"
	require.NoError(t, s.Pause(t.Context(), p))
	require.NoError(t, s.Pause(t.Context(), p))
	publish(tt.Event("held", "a"))
	for range 2 {
		s.await(map[string]admin.State{"held": admin.Ready})
		assert.Never(t, func() bool { return len(s.Effects("stage")) > 0 }, 400*time.Millisecond, 50*time.Millisecond)
		stop()
		stop = start()
	}
	held := s.one("held")
	assert.Equal(t, []any{true, 0}, []any{held.Paused, held.Attempts})
	assert.Contains(t, s.problems(admin.Paused)[0].Text, "by ada")
	require.NoError(t, s.Resume(t.Context(), p))
	s.AwaitEffects("stage", "held")
	assert.Empty(t, must(s.Pauses(t.Context())))

	p.Name += "x"
	assert.ErrorIs(t, s.Pause(t.Context(), p), admin.ErrNotFound)
	assert.ErrorIs(t, s.Resume(t.Context(), p), admin.ErrNotFound)
}

func newStage(w world) *stage { return &stage{world: w, release: make(chan struct{})} }

func (s *stage) consume() (*tt.Replica, func(...*message.Message)) {
	r := s.Open(s.Service).On(s.Topic, func(msg *message.Message) error { return s.handle(msg.Context(), msg.UUID) }).Consume()
	publisher := s.Open(s.Service).Publisher()
	return r, func(msgs ...*message.Message) { require.NoError(s.T, publisher.Publish(s.Topic, msgs...)) }
}

func TestQueueShowsEachStateAndObeysEachVerb(t *testing.T) {
	onBothQueues(t, func(_ *testing.T, w world) {
		s := newStage(w)
		_, publish := s.consume()
		s.play(admin.Dead, publish)
	})
}

func TestPausedQueueWaitsAcrossRestarts(t *testing.T) {
	onBothQueues(t, func(_ *testing.T, w world) {
		s := newStage(w)
		var publish func(...*message.Message)
		s.pauses(admin.Pause{Kind: admin.PauseQueue, Name: w.Service}, func() func() {
			var r *tt.Replica
			r, publish = s.consume()
			return r.Stop
		}, func(msgs ...*message.Message) { publish(msgs...) })
	})
}

// run runs a forwarder or a router until stop is called or the test ends.
func (w world) run(run func(context.Context) error, closer func() error) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error, 1)
	go func() { done <- run(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		assert.NoError(w.T, errors.Join(<-done, closer()))
	})
	w.T.Cleanup(stop)
	return stop
}

func (s *stage) forward() (stop func()) {
	to := outboxforwarder.Func(func(ctx context.Context, _ string, msg *message.Message) error {
		if until, err := time.Parse(time.RFC3339, msg.Metadata[delay.DelayedUntilKey]); err == nil && time.Until(until) > 0 {
			return errors.New("a destination would delay it again")
		}
		return s.handle(ctx, msg.UUID)
	})
	f := must(outboxforwarder.NewForwarder(s.Pool, outboxforwarder.Config{Destinations: []outboxforwarder.Destination{{Publisher: to}}}, testenv.Logger(s.T)))
	return s.run(f.Run, f.Close)
}

func (s *stage) commit(msgs ...*message.Message) { s.Commit(s.Topic, msgs...) }

func TestOutboxShowsEachStateAndObeysEachVerb(t *testing.T) {
	s := newStage(newWorld(t, transport.Local))
	s.forward()
	s.play(admin.Parked, s.commit)
}

func TestPausedDestinationWaitsAcrossRestarts(t *testing.T) {
	s := newStage(newWorld(t, transport.Local))
	s.pauses(admin.Pause{Kind: admin.PauseDestination, Name: "default"}, s.forward, s.commit)
}

func (s *stage) runCommands() (runner *intentstore.Runner, stop func()) {
	runner = must(intentstore.NewRunner(s.Pool, intentstore.Config{Service: s.Service}, testenv.Logger(s.T)))
	router := must(message.NewRouter(message.RouterConfig{}, nil))
	router.AddConsumerHandler("h", s.Topic, runner, runner.Handler(func(msg *message.Message) error { return s.handle(msg.Context(), msg.UUID) }))
	stop = s.run(router.Run, runner.Close)
	testenv.Eventually(s.T, "the command to be handled", func() bool { return len(must(s.Commands(s.T.Context()))) == 1 })
	s.Await(`select bool_and(service = $1::text) from pgmill.intent_handlers`, s.Service)
	return runner, stop
}

func TestIntentsShowEachStateAndObeyEachVerb(t *testing.T) {
	s := newStage(newWorld(t, transport.Local))
	runner, _ := s.runCommands()
	s.play(admin.Kept, func(msgs ...*message.Message) { require.NoError(t, runner.Publish(s.Topic, msgs...)) })
}

func TestPausedCommandWaitsAcrossRestarts(t *testing.T) {
	s := newStage(newWorld(t, transport.Local))
	var runner *intentstore.Runner
	s.pauses(admin.Pause{Kind: admin.PauseCommand, Name: s.Topic}, func() (stop func()) {
		runner, stop = s.runCommands()
		return stop
	}, func(msgs ...*message.Message) { require.NoError(t, runner.Publish(s.Topic, msgs...)) })
}

func TestPausedScheduleDoesNotRun(t *testing.T) {
	s := newStage(newWorld(t, transport.Local))
	runner, _ := s.runCommands()
	require.NoError(t, runner.Schedule(intentstore.Schedule{Name: "yearly", Spec: "@yearly", Topic: s.Topic, Message: tt.Event("", "")}))
	testenv.Eventually(t, "the schedule", func() bool { return len(must(s.Schedules(t.Context()))) == 1 })
	before := must(s.Schedules(t.Context()))[0]
	assert.True(t, before.Declared && before.Last.IsZero() && before.Next.YearDay() == 1, "%+v", before)

	pause := admin.Pause{Kind: admin.PauseSchedule, Name: "yearly"}
	require.NoError(t, s.Pause(t.Context(), pause))
	require.NoError(t, s.RunSchedule(t.Context(), before))
	assert.Never(t, func() bool { return len(s.Effects("stage")) > 0 }, time.Second, 100*time.Millisecond)
	require.NoError(t, s.Resume(t.Context(), pause))
	require.NoError(t, s.RunSchedule(t.Context(), before))
	s.Await(`select count(*) > 0 from effects`)
	after := must(s.Schedules(t.Context()))[0]
	assert.Contains(t, s.Effects("stage"), after.LastID)
	assert.False(t, after.Last.IsZero())
}

func TestMessageThatIsClaimedWhileAVerbWaitsIsLeftAlone(t *testing.T) {
	w := newWorld(t, transport.Local)
	w.fill(2)
	claim := must(w.Pool.Begin(t.Context()))
	defer claim.Rollback(t.Context())
	must(claim.Exec(t.Context(), `update pgmill.queue set read_ct = 1, vt = now() + interval '1 hour' where msg_id = 1`))
	done := make(chan admin.Result)
	go func() { done <- must(w.Apply(t.Context(), admin.Cancel, admin.Filter{}, nil)) }()
	w.Await(`select exists (select from pg_stat_activity where datname = current_database() and wait_event_type = 'Lock')
		or (select count(*) = 1 from pgmill.queue)`)
	require.NoError(t, claim.Commit(t.Context()))
	assert.Equal(t, admin.Result{Changed: 1, Skipped: 1}, tt.Receive(t, done))
	assert.Equal(t, map[string]admin.State{"m1": admin.Running}, w.states(admin.Filter{}))
}

func TestLockedRowStopsARetryButNotADiscard(t *testing.T) {
	w := newWorld(t, transport.Local)
	w.bury(3)
	holder := must(w.Pool.Begin(t.Context()))
	defer holder.Rollback(t.Context())
	must(holder.Exec(t.Context(), `select from pgmill.queue_archive where msg_id = 1 for update`))
	result, err := w.Apply(t.Context(), admin.Retry, admin.Filter{}, nil)
	require.ErrorIs(t, err, admin.ErrUnreadable)
	assert.Zero(t, result, "the later ones must not overtake it")
	assert.Equal(t, admin.Result{Changed: 2, Skipped: 1}, w.apply(admin.Discard, admin.Filter{}))
}

func TestBulkRetryKeepsOrderReportsProgressAndCanBeResumed(t *testing.T) {
	w := newWorld(t, transport.Local)
	w.bury(2500)
	ctx, interrupt := context.WithCancel(t.Context())
	result, err := w.Apply(ctx, admin.Retry, admin.Filter{}, func(admin.Result) { interrupt() })
	require.ErrorIs(t, err, context.Canceled)
	assert.LessOrEqual(t, result.Changed, int64(1000))
	w.Await(`select count(*) = $1::int and count(*) > 0 from pgmill.queue`, result.Changed)

	var progress []int64
	must(w.Apply(t.Context(), admin.Retry, admin.Filter{}, func(r admin.Result) {
		progress = append(progress, r.Changed)
		w.bury(1) // As if one had failed again.
	}))
	assert.IsIncreasing(t, progress)
	require.Greater(t, len(progress), 1)
	assert.Equal(t, 2500-result.Changed, progress[len(progress)-1])
	w.Await(`select count(*) = 2500 from pgmill.queue where headers->>'messageId' = 'm' || msg_id and not headers ? 'pgmill-reason'`)
}

func TestTimersThatAreRunNowKeepTheirOrder(t *testing.T) {
	s := newStage(newWorld(t, transport.Local))
	runner, _ := s.runCommands()
	for _, hours := range []int{3, 1, 2} {
		msg := tt.Event(fmt.Sprint(hours), "a")
		intentstore.After(msg, time.Duration(hours)*time.Hour)
		require.NoError(t, runner.Publish(s.Topic, msg))
	}
	assert.Equal(t, []string{"1", "2", "3"}, idsOf(s.all(admin.Filter{})))
	assert.Equal(t, "2", must(s.Get(t.Context(), s.one("2").Ref)).MessageID)
	s.apply(admin.RunNow, admin.Filter{})
	s.AwaitEffects("stage", "1", "2", "3")
}

func TestCorrectedDeadLetterIsRetriedAsCorrected(t *testing.T) {
	w := newWorld(t, transport.PGMQQueue)
	got := make(chan string, 2)
	r := w.Open(w.Service).On(w.Topic, func(msg *message.Message) error {
		got <- string(msg.Payload)
		return pgmill.Permanent(errors.New("no such currency"))
	}).Consume()
	require.NoError(t, r.Publisher().Publish(w.Topic, message.NewMessage("m", []byte(`{"currency":"EURO"}`))))
	assert.Equal(t, `{"currency":"EURO"}`, tt.Receive(t, got))
	w.await(map[string]admin.State{"m": admin.Dead})
	w.Exec(`update pgmq."a_` + w.Service + `" set message = '{"currency": "EUR"}'`)
	assert.JSONEq(t, `{"currency": "EUR"}`, string(must(w.Get(t.Context(), w.one("m").Ref)).Message.Payload))
	w.apply(admin.Retry, admin.Filter{})
	assert.JSONEq(t, `{"currency": "EUR"}`, tt.Receive(t, got))
}

func TestVerbsTellWorkInHandFromWorkThatWasAbandoned(t *testing.T) {
	w := newWorld(t, transport.Local)
	w.Exec(`insert into pgmill.outbox (topic, headers, payload, progress) values ('t', '{"messageId": "being tried"}', '',
			jsonb_build_object('default', jsonb_build_object('parked', now(), 'settled', 2, 'claims', 3, 'due', now() + interval '1 hour'))),
			('t', '{"messageId": "left by schema 7"}', '', '{"default": {"failures": 2, "claims": 4, "due": "2999-01-01"}}');
		insert into pgmill.intents (id, handed_over_at, recorded_at, due_at, state, heavy, topic, metadata, payload)
		select id, now() - ago, now(), now(), 'running', false, 't', '{}', '' from (values ('in hand', interval '0'), ('abandoned', '1 day')) as i (id, ago)`)
	assert.Equal(t, admin.Result{Changed: 1, Skipped: 1}, w.apply(admin.Retry, admin.Filter{}))
	assert.Equal(t, admin.Result{Skipped: 1}, w.apply(admin.Discard, admin.Filter{}))
	assert.Equal(t, admin.Result{Changed: 2}, w.apply(admin.Cancel, admin.Filter{}))
	assert.Equal(t, map[string]admin.State{"being tried": admin.Parked, "in hand": admin.Running}, w.states(admin.Filter{}))
}
