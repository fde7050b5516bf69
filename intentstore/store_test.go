package intentstore_test

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/internal/testenv"
)

func (w *world) record(ids ...string) {
	w.t.Helper()
	commands := make([]intentstore.Command, len(ids))
	for i, id := range ids {
		commands[i] = intentstore.Command{ID: id, Topic: topic}
	}
	require.NoError(w.t, w.store.Record(w.t.Context(), commands...))
}

func numbered(prefix string, n int) (ids []string) {
	for i := range n {
		ids = append(ids, fmt.Sprintf("%s%03d", prefix, i))
	}
	return ids
}

func TestRecordKeepsTheFirstCommandOfAnIDExactly(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	first := intentstore.Command{
		ID: "it's 1", Topic: topic, Payload: []byte{0, 0xff}, AggregateID: "a", Heavy: true,
		Metadata: message.Metadata{"odd": "\x00\xff", "messageId": "it's 1"}, RecordedAt: time.UnixMicro(1_700_000_000_123_456),
	}
	require.NoError(t, w.store.Record(t.Context(), first))
	w.record(first.ID)

	got, err := w.store.Get(t.Context(), first.ID)
	require.NoError(t, err)
	assert.Equal(t, intentstore.Intent{Command: first, State: intentstore.Pending, Attempts: 1}, got)
}

func TestDueIsOldestFirstThenByID(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	for id, age := range map[string]time.Duration{"c": 2 * time.Hour, "b": 2 * time.Hour, "z": 3 * time.Hour, "a": 0} {
		began := time.Now().Truncate(time.Minute).Add(-age)
		require.NoError(t, w.store.Record(t.Context(), intentstore.Command{ID: id, Topic: topic, RecordedAt: began}))
	}
	w.exec(`update pgmill.intents set recorded_at = (select recorded_at from pgmill.intents where id = 'c') where id = 'b'`)
	due, err := w.store.Due(t.Context(), time.Hour, 10)
	require.NoError(t, err)
	require.Equal(t, []string{"z", "b", "c"}, idsOf(due))

	_, claimed, err := w.store.TryClaim(t.Context(), due[1])
	require.NoError(t, err)
	require.True(t, claimed)
	due, err = w.store.Due(t.Context(), time.Hour, 10)
	require.NoError(t, err)
	assert.Equal(t, []string{"z", "c"}, idsOf(due))

	w.exec(`update pgmill.intents set handed_over_at = handed_over_at - interval '61 minutes'`)
	due, err = w.store.Due(t.Context(), time.Hour, 2)
	require.NoError(t, err)
	assert.Equal(t, []string{"z", "b"}, idsOf(due))
}

func TestConcurrentClaimsOfOneBatchWinEachIntentOnce(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	ids := numbered("", 50)
	w.record(ids...)
	due, err := w.store.Due(t.Context(), 0, 100)
	require.NoError(t, err)

	var mu sync.Mutex
	var won []string
	var claimers sync.WaitGroup
	for n := range 8 {
		claimers.Go(func() {
			claims, err := w.store.Claim(t.Context(), due[n*3:]...)
			assert.NoError(t, err)
			mu.Lock()
			defer mu.Unlock()
			for _, h := range claims {
				won = append(won, h.ID)
			}
		})
	}
	claimers.Wait()
	assert.ElementsMatch(t, ids, won)
}

func TestTakeOverMovesAStampThatIsAheadOfTheClock(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.record("a")
	w.exec(`update pgmill.intents set state = 'handed_over', claimed_at = now() + interval '1 hour', handed_over_at = now() + interval '1 hour'`)
	before := w.await("a", intentstore.HandedOver)

	for _, want := range []bool{true, false} {
		taken, err := w.store.TakeOver(t.Context(), before.HandOver())
		require.NoError(t, err)
		assert.Equal(t, want, taken)
	}
	assert.Equal(t, time.Millisecond, w.await("a", intentstore.Running).HandedOverAt.Sub(before.HandedOverAt))
}

func TestAttemptsNeverGoBelowZero(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.record("a")
	w.exec(`update pgmill.intents set attempts = 0`)
	require.NoError(t, w.store.ReturnAttempt(t.Context(), intentstore.HandOver{ID: "a"}))
	assert.Zero(t, w.await("a", intentstore.Retrying).Attempts)
}

func TestCompleteJoinsTheTransaction(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.record("a")
	tx, err := w.pool.Begin(t.Context())
	require.NoError(t, err)
	defer tx.Rollback(t.Context())
	require.NoError(t, w.store.Complete(pgmill.WithTx(t.Context(), tx), intentstore.HandOver{ID: "a"}))
	require.NoError(t, tx.Rollback(t.Context()))
	w.await("a", intentstore.Pending)
}

func TestAnyErrorTextCanBeRecorded(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	texts := map[string]string{"nul": "a\x00b", "utf8": "a\xffb", "sql": `a'; drop table effects; --`, "long": "a" + strings.Repeat("é", 1<<20)}
	r := w.serve(intentstore.Config{MaxAttempts: 1}, func(msg *message.Message) error { return errors.New(texts[msg.UUID]) })
	w.dispatch(r, "", "nul", "utf8", "sql", "long")

	assert.Equal(t, "a\uFFFDb", w.await("nul", intentstore.Kept).LastFailure)
	assert.Equal(t, "a\uFFFDb", w.await("utf8", intentstore.Kept).LastFailure)
	assert.Equal(t, texts["sql"], w.await("sql", intentstore.Kept).LastFailure)
	long := w.await("long", intentstore.Kept).LastFailure
	assert.True(t, strings.HasPrefix(long, "aéé") && len(long) < 5000)
}

func TestOperatorsFilterCountReturnAndDiscard(t *testing.T) {
	t.Parallel()
	w, ctx := newWorld(t), t.Context()
	for _, c := range []intentstore.Command{{ID: "1", Topic: "x", AggregateID: "a"}, {ID: "2", Topic: "x"}, {ID: "3", Topic: "y"}, {ID: "4", Topic: "y"}} {
		require.NoError(t, w.store.Record(ctx, c))
	}
	for _, id := range []string{"1", "2", "3"} {
		require.NoError(t, w.store.Keep(ctx, intentstore.HandOver{ID: id}))
	}
	for want, f := range map[string]intentstore.Filter{
		"1 2 3": {State: intentstore.Kept}, "3 4": {Topic: "y"}, "1": {AggregateID: "a"},
		"2 4": {IDs: []string{"4", "2"}}, "": {IDs: []string{}}, "2 3": {Offset: 1, Limit: 2},
	} {
		found, err := w.store.List(ctx, f)
		require.NoError(t, err)
		assert.Equal(t, want, strings.Join(idsOf(found), " "))
	}
	_, err := w.store.List(ctx, intentstore.Filter{State: "parked"})
	require.ErrorIs(t, err, pgmill.ErrConfig)
	_, err = w.store.Get(ctx, "5")
	require.ErrorIs(t, err, intentstore.ErrNotFound)

	returned, err := w.store.ReturnAll(ctx, intentstore.Filter{Topic: "y"})
	require.NoError(t, err)
	discarded, err := w.store.DiscardAll(ctx, intentstore.Filter{IDs: []string{"1", "4"}})
	require.NoError(t, err)
	counts, err := w.store.Count(ctx, intentstore.Filter{})
	require.NoError(t, err)
	assert.Equal(t, []int{1, 1, 2, 1}, []int{returned, discarded, counts.Open, counts.Kept})
	assert.Equal(t, map[intentstore.State]int{intentstore.Kept: 1, intentstore.Retrying: 1, intentstore.Pending: 1}, counts.ByState)
	assert.Positive(t, counts.OldestOpen)
}

func TestStartUpFailsWithoutAStoreOrWithABadSetting(t *testing.T) {
	t.Parallel()
	_, err := intentstore.NewRunner(nil, intentstore.Config{}, nil)
	require.ErrorIs(t, err, pgmill.ErrConfig)
	_, err = intentstore.NewRunner(testenv.Connect(t, testenv.BareURL(t)), intentstore.Config{}, nil)
	require.ErrorIs(t, err, pgmill.ErrNotMigrated)

	w := newWorld(t)
	for field, config := range map[string]intentstore.Config{
		"MaxAttempts": {MaxAttempts: -1}, "MaxConflicts": {MaxConflicts: -1}, "Grace": {Grace: -time.Second},
		"HeavyConcurrency": {HeavyConcurrency: -1}, "IsolationLevel": {IsolationLevel: "snapshot"}, "Schema": {Schema: "a b"},
	} {
		_, err := intentstore.NewRunner(w.pool, config, nil)
		require.ErrorIs(t, err, pgmill.ErrConfig)
		assert.ErrorContains(t, err, field)
	}
}
