package intentstore_test

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/internal/testenv"
)

// answer is a handler whose result is its command's id, after bytes that are not text.
func answer(msg *message.Message) error {
	return errors.Join(intentstore.SetResult(msg.Context(), []byte("\x00\xff'"+msg.UUID)), apply(msg))
}

func TestConcurrentCallersEachGetTheirResultFromAnyReplica(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.through(w.url).serve(intentstore.Config{}, answer)
	w.through(w.url).serve(intentstore.Config{}, answer)
	r := w.runner(intentstore.Config{})
	var callers sync.WaitGroup
	for _, id := range numbered("", 30) {
		callers.Go(func() {
			result, err := r.Call(t.Context(), topic, message.NewMessage(id, nil))
			assert.NoError(t, err)
			assert.Equal(t, "\x00\xff'"+id, string(result))
			assert.Contains(t, w.effects(), id, "the result commits with the handler's writes")
		})
	}
	callers.Wait()
}

func TestCallerGetsOnlyTheFinalOutcome(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	var runs atomic.Int32
	r := w.serve(intentstore.Config{MaxMessageBytes: 1024}, func(msg *message.Message) error {
		switch n := runs.Add(1); {
		case msg.UUID == "too large":
			return intentstore.SetResult(msg.Context(), make([]byte, 1025))
		case msg.UUID == "doomed" || n == 1:
			return errors.Join(answer(msg), errBoom)
		}
		return nil
	})
	result, err := r.Call(t.Context(), topic, message.NewMessage("retried", nil))
	require.NoError(t, err)
	assert.Empty(t, result, "that of the failed attempt is gone")
	for id, text := range map[string]string{"doomed": "boom", "too large": "too large"} {
		_, err = r.Call(t.Context(), topic, message.NewMessage(id, nil))
		require.ErrorIs(t, err, intentstore.ErrKept)
		require.ErrorContains(t, err, text)
	}
	_, err = r.Await(t.Context(), "unknown")
	require.ErrorIs(t, err, intentstore.ErrNotFound)
	require.ErrorIs(t, intentstore.SetResult(t.Context(), nil), pgmill.ErrConfig)
}

func TestGivingUpTheWaitLeavesTheCommandAndItsResultExpires(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	r := w.serve(intentstore.Config{}, answer)
	_, err := r.Call(t.Context(), topic, message.NewMessage("a", nil))
	require.NoError(t, err)

	msg := later(t.Context(), "a", "", day)
	intentstore.WantResult(msg)
	require.NoError(t, r.Publish(topic, msg))
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	_, err = r.Await(ctx, "a")
	require.ErrorIs(t, err, context.DeadlineExceeded, "the result of the id's earlier command does not count")
	w.advance(day)
	result, err := r.Await(t.Context(), "a")
	require.NoError(t, err)
	assert.Equal(t, "\x00\xff'a", string(result))

	w.dispatch(r, "", "not awaited")
	w.drained()
	assert.Equal(t, 1, w.count(`pgmill.intent_results`))
	w.serve(intentstore.Config{ResultRetention: time.Millisecond}, answer)
	testenv.Eventually(t, "the result to be deleted", func() bool { return w.count(`pgmill.intent_results`) == 0 })
}

func TestWaitingInATransactionIsRefusedAndWorksAfterItsCommit(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	r := w.serve(intentstore.Config{}, answer)
	require.NoError(t, pgmill.InTx(t.Context(), w.pool, func(ctx context.Context, _ pgx.Tx) error {
		_, err := r.Call(ctx, topic, message.NewMessage("refused", nil))
		require.ErrorIs(t, err, intentstore.ErrAwaitInTx)
		msg := command(ctx, "a", "")
		intentstore.WantResult(msg)
		require.NoError(t, r.Publish(topic, msg))
		_, err = r.Await(ctx, "a")
		require.ErrorIs(t, err, intentstore.ErrAwaitInTx)
		return nil
	}))
	_, err := r.Await(t.Context(), "a")
	require.NoError(t, err)
	assert.Equal(t, []string{"a"}, w.effects())
}

func TestWaitOutlastsAKilledWorkerAndAnOutage(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	behind, proxy := w.proxied()
	caller := behind.runner(intentstore.Config{})
	msg := command(t.Context(), "a", "")
	intentstore.WantResult(msg)
	require.NoError(t, caller.Publish(topic, msg))
	results := make(chan []byte, 1)
	go func() {
		result, err := caller.Await(t.Context(), "a")
		assert.NoError(t, err)
		results <- result
	}()
	child := testenv.StartChild(t, "worker", w.url, "during")
	child.WaitLine("during a")
	proxy.Cut()
	child.Kill()
	w.serve(intentstore.Config{Grace: childGrace}, answer)
	w.drained()
	proxy.Resume()
	assert.Equal(t, "\x00\xff'a", string(receive(t, results)))
}
