package transport_test

import (
	"context"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	tt "github.com/pgmill/pgmill/internal/transporttest"
	"github.com/pgmill/pgmill/transport"
)

// inBatches adds a handler that applies batches, and fails those with the message "0/bad".
func inBatches(w *tt.World, r *tt.Replica, largest *atomic.Int64, topics ...string) *tt.Replica {
	require.NoError(w.T, r.SubscribeBatch("totals", topics, w.Inbox.Batch("totals", func(ctx context.Context, batch []*message.Message) error {
		ids := message.Messages(batch).IDs()
		if slices.Contains(ids, "0/bad") {
			return assert.AnError
		}
		largest.Store(max(largest.Load(), int64(len(ids))))
		_, err := pgmill.Tx(ctx).Exec(ctx, `insert into effects (consumer, id) select 'totals', unnest($1::text[])`, ids)
		return err
	})))
	return r
}

func TestBacklogOfOneKeyIsBatchedInOrderAcrossTopics(t *testing.T) {
	onBothQueues(t, func(t *testing.T, w *tt.World) {
		var largest atomic.Int64
		inBatches(w, w.Open(w.Service), &largest, w.Topic, w.Other).Start()
		series := tt.Series(1, 0, 601)
		w.Commit(w.Topic, series[0])
		w.AwaitSeries("totals", series[:1])

		for i, part := range slices.Collect(slices.Chunk(series[1:], 100)) {
			w.Commit([]string{w.Topic, w.Other}[i%2], part...)
		}
		w.AwaitSeries("totals", series)
		assert.Greater(t, largest.Load(), int64(10))
	})
}

func TestOnlyTheBadMessageOfABatchUsesAttempts(t *testing.T) {
	onBothQueues(t, func(t *testing.T, w *tt.World) {
		w.Tune = func(c *transport.Config) { c.Consumer.MaxDeliveries = 2 }
		var largest atomic.Int64
		r := inBatches(w, w.Applying("single", w.Topic), &largest, w.Topic).Start()
		good := tt.Series(3, 0, 90)
		all := slices.Insert(slices.Clone(good), 40, tt.Event("0/bad", "0"))
		w.Commit(w.Topic, all...)

		w.AwaitSeries("totals", good)
		w.AwaitSeries("single", all)
		letter := tt.AwaitEntries(t, r.DeadLetters(), 1)[0]
		assert.Equal(t, []any{"0/bad", 2}, []any{letter.MessageID, letter.Attempts})
		assert.Greater(t, largest.Load(), int64(1))
	})
}
