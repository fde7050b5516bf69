package transporttest

import (
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/transport"
)

func deadLettersAreListedReplayedAndDiscarded(t *testing.T, w *World) {
	var mended atomic.Bool
	var tries atomic.Int32
	r := w.Open(w.Service).On(w.Topic, func(msg *message.Message) error {
		switch {
		case mended.Load():
			return Apply("book")(msg)
		case msg.UUID == "hopeless":
			return pgmill.Permanent(errors.New("no such country"))
		}
		tries.Add(1)
		return errors.New("carrier is closed")
	}, w.Inbox.Middleware("book")).Start()
	shelf := r.DeadLetters()

	w.Commit(w.Topic, Event("hopeless", "a"))
	AwaitEntries(t, shelf, 1)
	w.Commit(w.Topic, Event("unlucky", "b"))
	letters := AwaitEntries(t, shelf, 2)

	hopeless, unlucky := letters[0], letters[1]
	assert.Equal(t, []any{"hopeless", w.Topic, 1}, []any{hopeless.MessageID, hopeless.Topic, hopeless.Attempts})
	assert.Contains(t, hopeless.Reason, "no such country")
	assert.Equal(t, []any{"unlucky", "b", `{}`, 3}, []any{unlucky.MessageID, unlucky.Metadata["aggregateId"], string(unlucky.Payload), unlucky.Attempts})
	assert.Contains(t, unlucky.Reason, "carrier is closed")
	assert.WithinDuration(t, time.Now(), unlucky.At, time.Hour)
	assert.EqualValues(t, 3, tries.Load())

	changed := func(n int, err error) int {
		require.NoError(t, err)
		return n
	}
	mended.Store(true)
	assert.Zero(t, changed(shelf.Discard(t.Context(), transport.Selection{})))
	assert.Zero(t, changed(shelf.Resend(t.Context(), transport.Selection{})))
	assert.Equal(t, 1, changed(shelf.Resend(t.Context(), transport.Selection{Refs: []string{unlucky.Ref}})))
	w.AwaitEffects("book", "unlucky")
	assert.Equal(t, hopeless.Ref, AwaitEntries(t, shelf, 1)[0].Ref)
	assert.Equal(t, 1, changed(shelf.Discard(t.Context(), transport.Selection{All: true})))
	AwaitEntries(t, shelf, 0)
	w.Commit(w.Topic, Event("later", "a"))
	w.AwaitEffects("book", "unlucky", "later")
}

func shutdownLetsARunningHandlerFinish(t *testing.T, w *World) {
	w.Tune = func(c *transport.Config) { c.Consumer.CloseTimeout = Patience }
	entered, release := make(chan *message.Message, 4), make(chan struct{})
	first := w.Open(w.Service).On(w.Topic, func(msg *message.Message) error {
		entered <- msg
		<-release
		return msg.Context().Err()
	}).Start()
	w.Commit(w.Topic, Event("running", "k"), Event("waiting", "k"))
	Receive(t, entered)

	first.Cancel()
	close(release)
	first.Stop()

	assert.Empty(t, entered, "a handler was started during the shutdown")
	w.Open(w.Service).On(w.Topic, Collect(entered)).Start()
	assert.Equal(t, "waiting", Receive(t, entered).UUID)
}

func shutdownInMidHandlerUsesNoAttempt(t *testing.T, w *World) {
	w.Tune = func(c *transport.Config) { c.Consumer.MaxDeliveries, c.Consumer.CloseTimeout = 1, 50*time.Millisecond }
	entered := make(chan error, 1)
	first := w.Open(w.Service).On(w.Topic, func(msg *message.Message) error {
		entered <- Apply("book")(msg)
		<-msg.Context().Done()
		return msg.Context().Err()
	}, w.Inbox.Middleware("book")).Start()
	w.Commit(w.Topic, Event("cut off", "k"), Event("next", "k"))
	require.NoError(t, Receive(t, entered))

	first.Stop()
	second := w.Open(w.Service).On(w.Topic, Apply("book"), w.Inbox.Middleware("book")).Start()

	w.AwaitEffects("book", "cut off", "next")
	AwaitEntries(t, second.DeadLetters(), 0)
}

func attemptsSurviveARestart(t *testing.T, w *World) {
	w.Tune = func(c *transport.Config) { c.Consumer.MaxDeliveries = 2 }
	var tries atomic.Int32
	failing := func(*message.Message) error {
		tries.Add(1)
		return pgmill.RetryAfter(assert.AnError, time.Hour)
	}
	first := w.Open(w.Service).On(w.Topic, failing).Start()
	w.Commit(w.Topic, Event("1", "k"))
	w.Await(`select exists (select from `+w.Queue()+` where headers->>'pgmill-error' = $1 and vt > now() + interval '50 minutes')`, assert.AnError.Error())
	first.Stop()

	w.Exec(`update ` + w.Queue() + ` set vt = now()`)
	second := w.Open(w.Service).On(w.Topic, failing).Start()
	assert.Equal(t, 2, AwaitEntries(t, second.DeadLetters(), 1)[0].Attempts)
	assert.EqualValues(t, 2, tries.Load())
}

// Queue returns the table in which the default service's messages wait.
func (w *World) Queue() string {
	if strings.HasPrefix(w.Transport, "pgmq") {
		return `pgmq."q_` + w.Service + `"`
	}
	return "pgmill.queue"
}

func messageThatKillsItsProcessEndsAsTheOnlyDeadLetter(t *testing.T, w *World) {
	const maxDeliveries = 2
	operator, others := w.Open(w.Service), Series(10, 0, 20)
	process := w.startProcess(maxDeliveries)
	require.NoError(t, operator.Publisher().Publish(w.Topic, append([]*message.Message{Event(killer, "k")}, others...)...))

	// It takes two deaths to suspect it, and then each uses an attempt.
	for range 2 + maxDeliveries {
		require.Error(t, process.Wait())
		process = w.launch(maxDeliveries)
	}
	letter := AwaitEntries(t, operator.DeadLetters(), 1)[0]
	assert.Equal(t, killer, letter.MessageID)
	assert.Contains(t, letter.Reason, "process died")
	w.AwaitSeries("book", others)
}
