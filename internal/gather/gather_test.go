package gather

import (
	"context"
	"errors"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/failure"
)

func TestCallsBehindABusyLaneGoTogetherAndEachGetsItsOwnResult(t *testing.T) {
	t.Parallel()
	var batches [][]int
	proceed := make(chan struct{})
	g := Gatherer[int]{Lanes: 1, MaxWeight: 2, Flush: func(_ context.Context, calls []*Call[int]) {
		<-proceed
		var items []int
		for _, c := range calls {
			items, c.Err = append(items, c.Item), errors.New(strconv.Itoa(c.Item))
		}
		batches = append(batches, items)
	}}
	awaitCalls := func(n int) {
		require.Eventually(t, func() bool {
			g.mu.Lock()
			defer g.mu.Unlock()
			return g.busy+len(g.waiting) == n
		}, time.Minute, time.Millisecond)
	}
	var callers sync.WaitGroup
	for item, weight := range []int{1, 1, 1, 1, 5} {
		callers.Go(func() { assert.EqualError(t, g.Do(t.Context(), item, weight), strconv.Itoa(item)) })
		awaitCalls(item + 1)
	}
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorIs(t, g.Do(cancelled, 9, 1), context.Canceled)

	close(proceed)
	g.Close()
	assert.Equal(t, [][]int{{0}, {1, 2}, {3}, {4}}, batches)
	assert.ErrorIs(t, g.Do(t.Context(), 9, 1), failure.ErrClosed)
	callers.Wait()
}

func TestCallsKeepTheirContextsOnAPoolThatPreparesConnections(t *testing.T) {
	t.Parallel()
	pool, err := pgxpool.New2(t.Context(), "", pgxpool.Options{PrepareConn: func(context.Context, *pgx.Conn) (bool, error) { return true, nil }})
	require.NoError(t, err)
	defer pool.Close()
	type tenant struct{}
	const callers = 40
	var flushing, calling sync.WaitGroup
	flushing.Add(callers)
	g := Gatherer[int]{Pool: pool, Lanes: 1, MaxWeight: callers, Flush: func(ctx context.Context, calls []*Call[int]) {
		assert.Equal(t, calls[0].Item, ctx.Value(tenant{}))
		flushing.Done()
		flushing.Wait()
	}}
	for i := range callers {
		calling.Go(func() { assert.NoError(t, g.Do(context.WithValue(t.Context(), tenant{}, i), i, 1)) })
	}
	calling.Wait()
	g.Close()
}
