package inboxmiddleware_test

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"strconv"
	"sync/atomic"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/internal/txctx"
)

func TestOneIDSentTwiceToTwoConsumersRunsEachOnce(t *testing.T) {
	inEveryMode(t, func(t *testing.T, f *fixture, mode string) {
		pubSub := gochannel.NewGoChannel(gochannel.Config{}, nil)
		router, outcomes := newRouter(t)
		router.AddMiddleware(f.PerHandler(f.options(mode)...))
		for _, name := range []string{"billing", "shipping"} {
			router.AddConsumerHandler(name, "orders", pubSub, func(msg *message.Message) error { return write(msg.Context(), name) })
		}
		run(t, router)

		require.NoError(t, pubSub.Publish("orders", newMessage("m"), newMessage("m")))
		for range 4 {
			require.NoError(t, receive(t, outcomes))
		}
		assert.ElementsMatch(t, []string{"billing", "shipping"}, f.effects())
		marks, err := f.Marks(t.Context(), "m")
		require.NoError(t, err)
		require.Len(t, marks, 2)
		assert.ElementsMatch(t, []string{"billing", "shipping"}, []string{marks[0].Consumer, marks[1].Consumer})
	})
}

func TestOneMiddlewareRefusesASecondHandler(t *testing.T) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{})
	pubSub := gochannel.NewGoChannel(gochannel.Config{}, nil)
	router, outcomes := newRouter(t)
	router.AddMiddleware(f.Middleware("shared"))
	router.AddConsumerHandler("billing", "orders", pubSub, writeID)
	router.AddConsumerHandler("shipping", "orders", pubSub, writeID)
	run(t, router)

	require.NoError(t, pubSub.Publish("orders", newMessage("m")))
	assert.ErrorIs(t, errors.Join(receive(t, outcomes), receive(t, outcomes)), pgmill.ErrConfig)
	assert.Equal(t, []string{"m"}, f.effects())
}

func TestConcurrentCopiesApplyOnce(t *testing.T) {
	inEveryMode(t, func(t *testing.T, f *fixture, mode string) {
		for _, level := range []pgx.TxIsoLevel{pgx.ReadCommitted, pgx.RepeatableRead, pgx.Serializable} {
			var runs atomic.Int32
			handle := chain(func(msg *message.Message) error {
				runs.Add(1)
				f.awaitBlocked()
				var actual string
				assert.NoError(t, txctx.From(msg.Context()).QueryRow(msg.Context(), `show transaction_isolation`).Scan(&actual))
				return write(msg.Context(), actual)
			}, f.Middleware("test", append(f.options(mode), inboxmiddleware.WithIsolation(level))...))

			concurrently(32, func(int) { assert.NoError(t, handle(newMessage(string(level)))) })
			assert.EqualValues(t, 1, runs.Load())
		}
		assert.Equal(t, []string{"read committed", "repeatable read", "serializable"}, f.effects())
	})
}

func TestAWaitingCopyRunsIfTheFirstRollsBack(t *testing.T) {
	inEveryMode(t, func(t *testing.T, f *fixture, mode string) {
		var runs atomic.Int32
		handle := f.consume(mode, func(msg *message.Message) error {
			if runs.Add(1) == 1 {
				f.awaitBlocked()
				return errors.Join(write(msg.Context(), "first"), errBoom)
			}
			return write(msg.Context(), "second")
		})
		results := make([]error, 2)
		concurrently(2, func(i int) { results[i] = handle(newMessage("m")) })
		assert.Contains(t, results, nil)
		assert.ErrorIs(t, errors.Join(results...), errBoom)
		assert.Equal(t, []string{"second"}, f.effects())
	})
}

func TestManyHandlersShareASmallPool(t *testing.T) {
	inEveryMode(t, func(t *testing.T, f *fixture, mode string) {
		handlers := make([]message.NoPublishHandlerFunc, 32)
		for i := range handlers {
			handlers[i] = chain(writeID, f.Middleware(strconv.Itoa(i), f.options(mode)...))
		}
		concurrently(32, func(i int) { assert.NoError(t, handlers[i](newMessage("m"))) })
		assert.Len(t, f.effects(), 32)
	})
}

func TestARepeatWritesNothing(t *testing.T) {
	inEveryMode(t, func(t *testing.T, f *fixture, mode string) {
		const version = `select concat_ws(' ', ctid, xmin, xmax) from pgmill.inbox`
		handle := f.consume(mode, writeID)
		require.NoError(t, handle(newMessage("m")))
		before := scalar[string](f, version)
		require.NoError(t, handle(newMessage("m")))
		assert.Equal(t, before, scalar[string](f, version))
		assert.Equal(t, []string{"m"}, f.effects())
	})
}

func TestTheIDComesFromTheUUIDOrTheHeader(t *testing.T) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{})
	handle := f.consume("pgx", writeID)
	msg := newMessage("")
	err := handle(msg)
	assert.ErrorIs(t, err, inboxmiddleware.ErrNoMessageID)
	assert.True(t, pgmill.IsPermanent(err))
	f.requireNothingApplied()

	msg.Metadata.Set("messageId", "foreign")
	require.NoError(t, handle(msg))
	assert.Equal(t, []string{"foreign"}, f.marked())
}

func TestAnyIDIsToldFromEveryOther(t *testing.T) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{})
	var long string
	for len(long) < 20_000 {
		long += rand.Text()
	}
	ids := []string{"a\x00", "a\xff", "a\uFFFD", "A", "a", `'; --"{,}`, long, long + "x", fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(long)))}
	handle := f.consume("pgx", func(msg *message.Message) error { return write(msg.Context(), "ran") })
	for _, id := range ids {
		require.NoError(t, handle(newMessage(id)))
		require.NoError(t, handle(newMessage(id)))
		marks, err := f.Marks(t.Context(), id)
		require.NoError(t, err)
		assert.Len(t, marks, 1)
	}
	assert.Len(t, f.effects(), len(ids))
}

func TestAnOuterTransactionIsNotJoined(t *testing.T) {
	inEveryMode(t, func(t *testing.T, f *fixture, mode string) {
		err := pgmill.InTx(t.Context(), f.pool, func(ctx context.Context, outer pgx.Tx) error {
			msg := message.NewMessageWithContext(ctx, "m", nil)
			require.NoError(t, f.consume(mode, writeID)(msg))
			assert.Same(t, outer, pgmill.Tx(msg.Context()), "the context is restored")
			return errBoom
		})
		require.ErrorIs(t, err, errBoom)
		assert.Equal(t, []string{"m"}, f.effects())
	})
}

func TestHooksRunOnlyAfterACommit(t *testing.T) {
	inEveryMode(t, func(t *testing.T, f *fixture, mode string) {
		outcome := errBoom
		handle := f.consume(mode, func(msg *message.Message) error {
			txctx.From(msg.Context()).AfterCommit(nil, func(ctx context.Context, exec txctx.Exec) {
				assert.Equal(t, []string{"m"}, f.marked())
				assert.NoError(t, exec(ctx, `insert into effects (what) values ('hook')`))
			})
			return outcome
		})
		require.ErrorIs(t, handle(newMessage("m")), errBoom)
		outcome = nil
		require.NoError(t, handle(newMessage("m")))
		assert.Equal(t, []string{"hook"}, f.effects())
	})
}

func TestASQLHandlerOnAnotherDatabaseIsRefused(t *testing.T) {
	t.Parallel()
	f, other := newFixture(t, inboxmiddleware.Config{}), newFixture(t, inboxmiddleware.Config{})
	db := stdlib.OpenDBFromPool(other.pool)
	defer db.Close()
	handle := chain(writeID, f.Middleware("test", inboxmiddleware.WithSQL(db)))
	assert.ErrorIs(t, handle(newMessage("m")), pgmill.ErrOtherDatabase)
	other.requireNothingApplied()
}

func TestEveryQueryModeAndPgBouncerWork(t *testing.T) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{})
	bouncer, err := testenv.StartPgBouncer(t.Context(), f.url)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, bouncer.Close()) })

	for queries, url := range map[pgx.QueryExecMode]string{
		pgx.QueryExecModeCacheDescribe: f.url, pgx.QueryExecModeDescribeExec: f.url,
		pgx.QueryExecModeExec: bouncer.URL(), pgx.QueryExecModeSimpleProtocol: bouncer.URL(),
	} {
		f.open(url, inboxmiddleware.Config{}, queryMode(queries))
		for _, mode := range []string{"pgx", "grouped", "sql"} {
			f.exec(`truncate effects, pgmill.inbox`)
			handle := f.consume(mode, writeID)
			concurrently(32, func(i int) { assert.NoError(t, handle(newMessage(`"{,}'\`+strconv.Itoa(i/2)))) })
			assert.Len(t, f.effects(), 16, "%v, %s", queries, mode)
		}
		marks, err := f.Marks(t.Context(), `"{,}'\0`)
		require.NoError(t, err)
		assert.Len(t, marks, 1)
	}
}
