package intentstore_test

import (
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

// cutOffAlone starts the command "a" on a worker that loses the database, and
// then serves the topic with handle. back ends the outage, and waits until that
// worker has had its say.
func (w *world) cutOffAlone(maxAttempts int, handle message.NoPublishHandlerFunc) (back func()) {
	behind, proxy := w.proxied()
	config := intentstore.Config{MaxAttempts: maxAttempts, Grace: 2 * time.Second}
	var runs atomic.Int32
	cut := make(chan struct{})
	behind.dispatch(behind.serve(config, func(msg *message.Message) error {
		if runs.Add(1) > 1 {
			return handle(msg)
		}
		proxy.Cut()
		close(cut)
		return apply(msg)
	}), "", "a")
	receive(w.t, cut)
	w.serve(config, handle)
	return func() {
		proxy.Resume()
		testenv.Eventually(w.t, "the worker to return", func() bool {
			return w.log.Has("Dropped the outcome of a hand-over that is over")
		})
	}
}

func TestIntentKeptBecauseItsWorkerWasCutOffIsResumedWhenThatReturns(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	back := w.cutOffAlone(1, apply)
	w.await("a", intentstore.Kept)
	back()
	w.awaitGone("a")
	assert.Equal(t, []string{"a"}, w.effects())
}

func TestWorkerCutOffAloneLeavesTheCommandAllItsAttempts(t *testing.T) {
	t.Parallel()
	for name, early := range map[string]bool{"back during the last attempt": true, "back after it": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w, g := newWorld(t), newGate()
			back := w.cutOffAlone(2, func(msg *message.Message) error {
				_ = g.apply(msg) // The command fails either way.
				return errBoom
			})
			receive(t, g.reached)
			if early {
				back()
				g.open()
			} else {
				g.open()
				w.await("a", intentstore.Kept)
				back()
			}
			receive(t, g.reached)
			assert.Equal(t, 2, w.await("a", intentstore.Kept).Attempts)
		})
	}
}

func TestReturningWorkerLeavesAPermanentFailureKept(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	back := w.cutOffAlone(3, func(*message.Message) error { return pgmill.Permanent(errBoom) })
	kept := w.await("a", intentstore.Kept)
	back()
	now, err := w.store.Get(t.Context(), "a")
	require.NoError(t, err)
	assert.Equal(t, kept, now)
}
