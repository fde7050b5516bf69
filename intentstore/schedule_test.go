package intentstore_test

import (
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/internal/testenv"
)

func recurring(spec, payload string) intentstore.Schedule {
	return intentstore.Schedule{Name: "job", Spec: spec, Topic: topic, Message: message.NewMessage("", []byte(payload))}
}

// schedule starts a replica that declares and handles a schedule.
func (w *world) schedule(s intentstore.Schedule, handle message.NoPublishHandlerFunc) *intentstore.Runner {
	w.t.Helper()
	r := w.through(w.url).serve(intentstore.Config{Grace: 2 * childGrace}, handle)
	require.NoError(w.t, r.Schedule(s))
	return r
}

// pass lets d pass, and waits for what that brings.
func (w *world) pass(d time.Duration) {
	w.t.Helper()
	w.advance(d)
	w.idle()
}

// setClock moves the schedules' clock to a time.
func (w *world) setClock(to string) {
	w.exec(`update pgmill.intent_schedules set clock_ahead = $1::timestamptz - now()`, to)
	w.idle()
}

// applyOccurrence is a handler whose effect is the time that its command stands for.
func applyOccurrence(msg *message.Message) error {
	at, _ := intentstore.Occurrence(msg.Context())
	return writeEffect(msg.Context(), at.Format(time.DateTime))
}

func TestEachOccurrenceRunsOnceAmongReplicasAndKnowsItsTime(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	s := recurring("30 1 1-8 11 *", "")
	s.Zone, s.Message.Metadata["tenant"] = "America/New_York", "acme"
	for range 3 {
		w.schedule(s, func(msg *message.Message) error {
			assert.Equal(t, message.Metadata{"tenant": "acme", "messageId": msg.UUID}, msg.Metadata)
			return applyOccurrence(msg)
		})
	}
	w.idle()
	require.Empty(t, w.effects(), "a new schedule starts with its next occurrence")

	// The clocks go back on 7 November 2100.
	for _, now := range []string{"2100-11-06 12:00Z", "2100-11-07 05:31Z", "2100-11-07 06:31Z", "2100-11-08 06:31Z"} {
		w.setClock(now)
	}
	assert.Equal(t, []string{"2100-11-06 05:30:00", "2100-11-07 05:30:00", "2100-11-08 06:30:00"}, w.effects())
}

func TestDowntimeIsFollowedByOneCatchUpRun(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	require.NoError(t, w.schedule(recurring("@every 1h", ""), apply).Close())
	w.advance(10*day + time.Minute)
	w.schedule(recurring("@every 1h", ""), apply)
	w.idle()
	assert.Len(t, w.effects(), 1)
	w.pass(time.Hour)
	assert.Len(t, w.effects(), 2)
}

func TestOccurrencesDoNotOverlapAndAFailedOneEndsNothing(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t), newGate()
	var runs atomic.Int32
	s := recurring("@every 1h", "")
	intentstore.MarkHeavy(s.Message)
	for range 2 {
		w.schedule(s, func(msg *message.Message) error {
			if runs.Add(1) == 1 {
				return pgmill.Permanent(errors.Join(g.apply(msg), errBoom))
			}
			return apply(msg)
		})
	}
	w.advance(time.Hour)
	first := receive(t, g.reached)
	w.advance(3 * time.Hour)
	w.exec(`update pgmill.intent_schedules set seen_at = now() - interval '5 seconds'`)
	testenv.Eventually(t, "a runner to look at the schedule", func() bool {
		return w.count(`pgmill.intent_schedules where seen_at > now() - interval '4 seconds'`) == 1
	})
	assert.Equal(t, 1, w.count(`pgmill.intents`))

	g.open()
	w.await(first, intentstore.Kept)
	w.idle()
	assert.Len(t, w.effects(), 1)
}

func TestScheduleChangedInARollingDeployIsNeitherDoubledNorRestored(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	before, after := recurring("@every 1h", "old"), recurring("@every 5h", "new")
	old := w.schedule(before, applyPayload)
	w.pass(time.Hour)
	current := w.schedule(after, applyPayload)
	restarted := w.schedule(before, applyPayload)
	w.pass(4 * time.Hour)
	w.pass(time.Hour)
	assert.Equal(t, []string{"old", "new"}, w.effects())

	// A rollback takes effect once no replica has the new one.
	require.NoError(t, current.Close())
	w.exec(`update pgmill.intent_schedules set seen_at = now() - interval '1 minute'`)
	testenv.Eventually(t, "the old schedule to return", func() bool { return w.count(`pgmill.intent_schedules where spec = '@every 1h'`) == 1 })
	w.pass(time.Hour)
	assert.Equal(t, []string{"old", "new", "old"}, w.effects())

	// The next release has no schedule.
	r := w.serve(intentstore.Config{}, applyPayload)
	require.NoError(t, errors.Join(old.Close(), restarted.Close()))
	w.advance(day)
	require.NoError(t, r.Publish(topic, withPayload(later(t.Context(), "", "", time.Second), "afterwards")))
	w.awaitEffects("old", "new", "old", "afterwards")
}

func TestOccurrenceWhoseReplicaIsKilledRunsOnceAndTheScheduleGoesOn(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	child := testenv.StartChild(t, "worker", w.url, "during", "@every 1h")
	child.WaitLine("ready")
	w.advance(time.Hour)
	child.WaitLine("during job@")
	child.Kill()
	w.schedule(recurring("@every 1h", ""), apply)
	w.idle()
	w.pass(time.Hour)
	assert.Len(t, w.effects(), 2)
	assert.Len(t, slices.Compact(w.effects()), 2)
}

func TestPausedScheduleStartsNothingAndThenCatchesUpOnce(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	other := recurring("@every 1h", "other")
	other.Name = "other"
	require.NoError(t, w.schedule(recurring("@every 1h", "paused"), applyPayload).Schedule(other))
	w.exec(`insert into pgmill.pauses (kind, name) values ('schedule', 'job')`)
	w.pass(time.Hour)
	w.pass(time.Hour)
	w.exec(`delete from pgmill.pauses`)
	w.idle()
	assert.Equal(t, []string{"other", "other", "paused"}, w.effects())
}

func TestBadScheduleFailsAtOnce(t *testing.T) {
	t.Parallel()
	r := newWorld(t).runner(intentstore.Config{})
	for _, spec := range []string{"", "61 * * * *", "0 0 30 2 *", "* * *", "@every", "@every 0s", "@every -1h", "@sometimes", "@triggered", "TZ=", "TZ=UTC", "CRON_TZ=Mars/Base @daily"} {
		assert.ErrorIs(t, r.Schedule(recurring(spec, "")), pgmill.ErrConfig, spec)
	}
	for _, spoil := range []func(*intentstore.Schedule){
		func(s *intentstore.Schedule) { s.Name = "" },
		func(s *intentstore.Schedule) { s.Topic = "\x00" },
		func(s *intentstore.Schedule) { s.Zone = "Local" },
		func(s *intentstore.Schedule) { s.Zone, s.Spec = "UTC", "TZ=Europe/Paris @daily" },
		func(s *intentstore.Schedule) { s.Message = nil },
		func(s *intentstore.Schedule) { intentstore.After(s.Message, day) },
	} {
		s := recurring("@daily", "")
		spoil(&s)
		assert.ErrorIs(t, r.Schedule(s), pgmill.ErrConfig)
	}
	require.NoError(t, r.Schedule(recurring("@daily", "")))
	assert.ErrorIs(t, r.Schedule(recurring("@hourly", "")), pgmill.ErrConfig, "the name is taken")
}
