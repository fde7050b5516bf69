package inboxmiddleware_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/internal/failure"
)

// queued is a context that says when its message waits for a group: nothing
// before that asks for its Done channel.
type queued struct {
	context.Context
	signal func()
}

func (q queued) Done() <-chan struct{} {
	q.signal()
	return q.Context.Done()
}

// together makes the messages one group, in the order given, by keeping the
// consumer's only transaction busy until all are waiting.
func together(f *fixture, handler message.NoPublishHandlerFunc, messages ...*message.Message) (results []<-chan error) {
	busy, release := make(chan struct{}), make(chan struct{})
	defer close(release)
	handle := chain(func(msg *message.Message) error {
		if msg.UUID != "blocker" {
			return handler(msg)
		}
		close(busy)
		<-release
		return errBoom
	}, middleware.Recoverer, f.Middleware("test", inboxmiddleware.Grouped()))
	blocker := start(func() error { return handle(newMessage("blocker")) })
	f.t.Cleanup(func() { assert.ErrorIs(f.t, receive(f.t, blocker), errBoom) })
	receive(f.t, busy)

	for _, msg := range messages {
		waiting := make(chan struct{})
		msg.SetContext(queued{msg.Context(), sync.OnceFunc(func() { close(waiting) })})
		results = append(results, start(func() error { return handle(msg) }))
		receive(f.t, waiting)
	}
	return results
}

func messagesWith(ids ...string) (messages []*message.Message) {
	for _, id := range ids {
		messages = append(messages, newMessage(id))
	}
	return messages
}

var oneTransaction = inboxmiddleware.Config{GroupTransactions: 1}

func TestAGroupSharesOneTransactionAndAcksAfterItsCommit(t *testing.T) {
	t.Parallel()
	f := newFixture(t, oneTransaction)
	require.NoError(t, f.consume("pgx", func(*message.Message) error { return nil })(newMessage("old")))
	last, proceed := make(chan struct{}), make(chan struct{})
	results := together(f, func(msg *message.Message) error {
		if msg.UUID == "c" {
			close(last)
			<-proceed
		}
		return writeID(msg)
	}, messagesWith("b", "old", "a", "b", "c")...)

	receive(t, last)
	assert.Empty(t, f.effects())
	for _, result := range results {
		assert.Empty(t, result)
	}
	close(proceed)
	for _, result := range results {
		assert.NoError(t, receive(t, result))
	}
	assert.Equal(t, []string{"b", "a", "c"}, f.effects())
	assert.Equal(t, 1, scalar[int](f, `select count(distinct tx::text) from effects`))
}

func TestGroupSizeBoundsAGroup(t *testing.T) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{GroupTransactions: 1, GroupSize: 2})
	for _, result := range together(f, writeID, messagesWith("a", "b", "c", "d", "e")...) {
		assert.NoError(t, receive(t, result))
	}
	assert.Equal(t, 3, scalar[int](f, `select count(distinct tx::text) from effects`))
}

func TestOneFailureDoesNotFailItsGroup(t *testing.T) {
	t.Parallel()
	for name, fail := range map[string]func(context.Context) error{
		"error":               func(context.Context) error { return errBoom },
		"panic":               func(context.Context) error { panic("boom") },
		"swallowed SQL error": func(ctx context.Context) error { _ = inTx(ctx, `select 1/0`); return nil },
		"commit":              func(ctx context.Context) error { return pgmill.Tx(ctx).Commit(ctx) },
		"open rows":           func(ctx context.Context) error { _, err := pgmill.Tx(ctx).Query(ctx, `select 1`); return err },
		"deferred constraint": func(ctx context.Context) error { return write(ctx, "bad") },
		"query out of time": func(ctx context.Context) error {
			ctx, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
			defer cancel()
			return inTx(ctx, `select pg_sleep(60)`)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, oneTransaction)
			f.exec(`alter table effects add unique (what) deferrable initially deferred`)
			ids := []string{"a", "b", "bad", "c", "d"}
			results := together(f, func(msg *message.Message) error {
				if err := writeID(msg); err != nil || msg.UUID != "bad" {
					return err
				}
				return fail(msg.Context())
			}, messagesWith(ids...)...)
			for i, result := range results {
				err := receive(t, result)
				assert.Equal(t, ids[i] == "bad", err != nil, "%s: %v", ids[i], err)
				assert.False(t, failure.IsOutage(err), "%v", err)
			}
			assert.Equal(t, []string{"a", "b", "c", "d"}, f.effects())
			assert.Equal(t, []string{"a", "b", "c", "d"}, f.marked())
		})
	}
}

func TestAMessageCancelledWhileItsGroupRunsIsLeftOut(t *testing.T) {
	t.Parallel()
	f := newFixture(t, oneTransaction)
	ctx, cancel := context.WithCancel(t.Context())
	results := together(f, func(msg *message.Message) error {
		assert.NotEqual(t, "gone", msg.UUID)
		cancel()
		return writeID(msg)
	}, newMessage("a"), message.NewMessageWithContext(ctx, "gone", nil), newMessage("b"))
	assert.NoError(t, receive(t, results[0]))
	assert.ErrorIs(t, receive(t, results[1]), context.Canceled)
	assert.NoError(t, receive(t, results[2]))
	assert.Equal(t, []string{"a", "b"}, f.marked())
}

func TestADeadlockInAGroupIsNotHeldAgainstItsVictim(t *testing.T) {
	t.Parallel()
	f := newFixture(t, oneTransaction)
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
	results := together(f, func(msg *message.Message) error {
		if msg.UUID == "2" {
			closeCycle()
		}
		return errors.Join(inTx(msg.Context(), `select pg_advisory_xact_lock(`+msg.UUID+`)`), writeID(msg))
	}, messagesWith("1", "2")...)
	receive(t, holding)
	_, err = other.Exec(t.Context(), `select pg_advisory_xact_lock(1)`)
	require.NoError(t, err)
	require.NoError(t, other.Commit(t.Context()))

	assert.NoError(t, errors.Join(receive(t, results[0]), receive(t, results[1])))
	assert.Equal(t, []string{"1", "2"}, f.effects())
}

func TestAGroupWhoseCommitGoesUnansweredAppliesOnce(t *testing.T) {
	t.Parallel()
	f := newFixture(t, oneTransaction)
	proxy := f.behindProxy(oneTransaction)
	cut := proxy.CutAtCommit()
	for _, result := range together(f, writeID, messagesWith("a", "b", "c")...) {
		assert.NoError(t, receive(t, result))
	}
	receive(t, cut)
	assert.Equal(t, []string{"a", "b", "c"}, f.effects())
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
