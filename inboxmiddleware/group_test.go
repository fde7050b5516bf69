package inboxmiddleware_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/txctx"
)

func TestAGroupSharesOneTransactionAndAcksAfterItsCommit(t *testing.T) {
	t.Parallel()
	g := newFixture(t, oneTransaction).grouper()
	require.NoError(t, g.consume("pgx", func(*message.Message) error { return nil })(newMessage("old")))
	last, proceed := make(chan struct{}), make(chan struct{})
	var hooks atomic.Int32
	results := g.together(func(msg *message.Message) error {
		txctx.From(msg.Context()).AfterCommit(nil, func(context.Context, txctx.Exec) { hooks.Add(1) })
		if msg.UUID == "c" {
			close(last)
			<-proceed
		}
		return writeID(msg)
	}, messagesWith("b", "old", "a", "b", "c")...)

	receive(t, last)
	assert.Empty(t, g.effects())
	for _, result := range results {
		assert.Empty(t, result)
	}
	close(proceed)
	g.allSucceed(results)
	assert.ElementsMatch(t, []string{"a", "b", "c"}, g.effects())
	assert.Equal(t, 1, scalar[int](g.fixture, `select count(distinct tx::text) from effects`))
	assert.EqualValues(t, 3, hooks.Load())
}

func TestGroupSizeBoundsAGroup(t *testing.T) {
	t.Parallel()
	g := newFixture(t, inboxmiddleware.Config{GroupTransactions: 1, GroupSize: 2}).grouper()
	g.allSucceed(g.together(writeID, messagesWith("a", "b", "c", "d", "e")...))
	assert.Equal(t, 3, scalar[int](g.fixture, `select count(distinct tx::text) from effects`))
}

func TestOneFailureDoesNotFailItsGroup(t *testing.T) {
	t.Parallel()
	f := newFixture(t, oneTransaction)
	f.exec(`alter table effects add unique (what) deferrable initially deferred`)
	for name, fail := range map[string]func(context.Context) error{
		"error":               func(ctx context.Context) error { return errors.Join(write(ctx, "bad"), errBoom) },
		"panic":               func(ctx context.Context) error { panic(fmt.Sprint(write(ctx, "bad"))) },
		"SQL error":           func(ctx context.Context) error { return inTx(ctx, `select 1/$1::int`, 0) },
		"swallowed SQL error": func(ctx context.Context) error { _ = inTx(ctx, `select 1/$1::int`, 0); return nil },
		"commit":              func(ctx context.Context) error { return pgmill.Tx(ctx).Commit(ctx) },
		"open rows":           func(ctx context.Context) error { _, err := pgmill.Tx(ctx).Query(ctx, `select 1`); return err },
		"deferred constraint": func(ctx context.Context) error {
			return inTx(ctx, `insert into effects (what) values ($1), ($1)`, "bad")
		},
		"query out of time": func(ctx context.Context) error {
			ctx, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
			defer cancel()
			return inTx(ctx, `select pg_sleep($1)`, 90)
		},
	} {
		f.run(name, oneTransaction, func(t *testing.T, f *fixture) {
			g, ids := f.grouper(), []string{"a", "b", "bad", "c", "d"}
			results := g.together(func(msg *message.Message) error {
				if msg.UUID == "bad" {
					return fail(msg.Context())
				}
				return writeID(msg)
			}, messagesWith(ids...)...)
			for i, result := range results {
				err := receive(t, result)
				assert.Equal(t, ids[i] == "bad", err != nil, "%s: %v", ids[i], err)
				assert.False(t, failure.IsUnhandled(err), "%v", err)
			}
			assert.ElementsMatch(t, []string{"a", "b", "c", "d"}, f.effects())
			assert.Equal(t, []string{"a", "b", "c", "d"}, f.marked())
		})
	}
}

func TestACommitInsideAScriptLosesAndDoublesNoNeighbour(t *testing.T) {
	t.Parallel()
	g := newFixture(t, oneTransaction).grouper()
	results := g.together(func(msg *message.Message) error {
		if msg.UUID == "bad" {
			return inTx(msg.Context(), `select 1; commit`)
		}
		return writeID(msg)
	}, messagesWith("a", "bad", "b", "c")...)
	assert.ErrorContains(t, receive(t, results[1]), "only pgmill may commit")
	g.allSucceed(slices.Delete(results, 1, 2))
	assert.ElementsMatch(t, []string{"a", "b", "c"}, g.effects())
	assert.Equal(t, []string{"a", "b", "c"}, g.marked())
}

func TestAMessageCancelledWhileItsGroupRunsIsLeftOut(t *testing.T) {
	t.Parallel()
	g := newFixture(t, oneTransaction).grouper()
	ctx, cancel := context.WithCancel(t.Context())
	results := g.together(func(msg *message.Message) error {
		assert.NotEqual(t, "gone", msg.UUID)
		cancel()
		return writeID(msg)
	}, newMessage("a"), newMessage("b"), message.NewMessageWithContext(ctx, "gone", nil))
	g.allSucceed(results[:2])
	assert.ErrorIs(t, receive(t, results[2]), context.Canceled)
	assert.Equal(t, []string{"a", "b"}, g.marked())
}

func TestADeadlockInAGroupIsNotHeldAgainstItsVictim(t *testing.T) {
	t.Parallel()
	f := newFixture(t, oneTransaction)
	g := f.grouper()
	other, err := f.observer.Begin(t.Context())
	require.NoError(t, err)
	defer other.Rollback(t.Context())
	_, err = other.Exec(t.Context(), `set local deadlock_timeout = '1min'; select pg_advisory_xact_lock(2)`)
	require.NoError(t, err)

	// The group holds lock 1 for its first message when its second asks for lock 2.
	holding := make(chan struct{})
	closeCycle := sync.OnceFunc(func() {
		close(holding)
		f.awaitBlocked()
	})
	results := g.together(func(msg *message.Message) error {
		if msg.UUID == "2" {
			closeCycle()
		}
		return errors.Join(inTx(msg.Context(), `select pg_advisory_xact_lock(`+msg.UUID+`)`), writeID(msg))
	}, messagesWith("1", "2")...)
	receive(t, holding)
	_, err = other.Exec(t.Context(), `select pg_advisory_xact_lock(1)`)
	require.NoError(t, err)
	require.NoError(t, other.Commit(t.Context()))

	g.allSucceed(results)
	assert.Equal(t, []string{"1", "2"}, f.effects())
}

func TestAGroupWhoseCommitGoesUnansweredAppliesOnce(t *testing.T) {
	t.Parallel()
	f := newFixture(t, oneTransaction)
	proxy := f.behindProxy(oneTransaction)
	cut := proxy.CutAtCommit()
	g := f.grouper()
	g.allSucceed(g.together(writeID, messagesWith("a", "b", "c")...))
	receive(t, cut)
	assert.ElementsMatch(t, []string{"a", "b", "c"}, f.effects())
}

// Two instances get the same messages in different orders, and a tenth of all
// runs fail. Handlers read a counter and write it back, which would lose updates
// if those of one group ran side by side.
func TestOverlappingGroupsLoseAndDoubleNothing(t *testing.T) {
	t.Parallel()
	const messages, workers = 200, 16
	f := newFixture(t, inboxmiddleware.Config{})
	f.exec(`create table counter as select 0 as n`)
	var runs atomic.Int64
	count := func(msg *message.Message) error {
		ctx, n := msg.Context(), 0
		if err := pgmill.Tx(ctx).QueryRow(ctx, `select n from counter for update`).Scan(&n); err != nil {
			return err
		}
		if err := inTx(ctx, fmt.Sprint(`update counter set n = `, n+1)); err != nil || runs.Add(1)%10 != 0 {
			return err
		}
		return errBoom
	}
	concurrently(2, func(instance int) {
		handle := f.consume("grouped", count)
		order := rand.New(rand.NewPCG(1, uint64(instance))).Perm(messages)
		concurrently(workers, func(worker int) {
			for i := worker; i < messages; i += workers {
				err := errBoom
				for errors.Is(err, errBoom) {
					err = handle(newMessage(strconv.Itoa(order[i])))
				}
				assert.NoError(t, err)
			}
		})
	})
	assert.Equal(t, messages, scalar[int](f, `select n from counter`))
	assert.Len(t, f.marked(), messages)
}
