package inboxmiddleware_test

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/testenv"
)

func (f *fixture) leased(id string, lease time.Duration) *message.Message {
	return delivered(f.t.Context(), id, delivery.Origin{Lease: lease})
}

// replica returns another instance on pool.
func (f *fixture) replica(pool *pgxpool.Pool, logger watermill.LoggerAdapter) *fixture {
	inbox, err := inboxmiddleware.NewInbox(pool, inboxmiddleware.Config{}, logger)
	require.NoError(f.t, err)
	f.t.Cleanup(func() { assert.NoError(f.t, inbox.Close()) })
	return &fixture{Inbox: inbox, t: f.t, url: f.url, pool: pool, observer: f.observer}
}

func TestAFrozenReplicaLosesItsMarkAndItsRowLocks(t *testing.T) {
	inEveryMode(t, func(t *testing.T, f *fixture, mode string) {
		logger := watermill.NewCaptureLogger()
		healthy := f.replica(f.pool, logger)
		proxy := f.behindProxy(inboxmiddleware.Config{})
		lockAndWrite := func(msg *message.Message) error {
			return errors.Join(inTx(msg.Context(), `select pg_advisory_xact_lock(1)`), writeID(msg))
		}
		for held, next := range map[string]string{"copy": "copy", "holder": "neighbour"} {
			frozen, thaw := make(chan struct{}), make(chan struct{})
			stale := start(func() error {
				return f.consume(mode, func(msg *message.Message) error {
					err := lockAndWrite(msg)
					proxy.Silence()
					close(frozen)
					<-thaw
					return errors.Join(err, write(msg.Context(), "stale"))
				})(f.leased(held, time.Second))
			})
			receive(t, frozen)
			testenv.Eventually(t, "the healthy replica to apply "+next, func() bool {
				err := healthy.consume(mode, lockAndWrite)(f.leased(next, time.Second))
				assert.True(t, err == nil || failure.IsUnhandled(err), "waiting uses no attempt: %v", err)
				return err == nil
			})
			proxy.Resume()
			close(thaw)
			assert.Error(t, receive(t, stale))
		}
		assert.ElementsMatch(t, []string{"copy", "neighbour"}, f.effects())
		testenv.Eventually(t, "the log to say so", func() bool {
			return len(logger.Captured()[watermill.ErrorLogLevel]) >= 2
		})
	})
}

func TestASlowHandlerKeepsItsTransactionAndItsCopiesMakeRoom(t *testing.T) {
	t.Parallel()
	const lease = 3 * time.Second
	f := newFixture(t, inboxmiddleware.Config{})
	running, finish := make(chan struct{}), make(chan struct{})
	var slow []<-chan error
	for _, mode := range []string{"pgx", "sql"} {
		handle := f.consume(mode, func(msg *message.Message) error {
			running <- struct{}{}
			<-finish
			return writeID(msg)
		})
		slow = append(slow, start(func() error { return handle(f.leased(mode, lease)) }))
		receive(t, running)
	}

	other := f.replica(testenv.Connect(t, f.url), nil)
	for began := time.Now(); time.Since(began) < lease*3/2; {
		err := other.consume("pgx", writeID)(f.leased("pgx", lease))
		assert.True(t, failure.IsUnhandled(err), "%v", err)
	}
	results := other.Batch("test", writeAll)([]*message.Message{f.leased("a", lease), f.leased("sql", lease), f.leased("b", lease)})
	assert.True(t, failure.IsUnhandled(results[1]), "%v", results[1])
	assert.Equal(t, []string{"a", "b"}, f.effects())

	close(finish)
	assert.NoError(t, errors.Join(receive(t, slow[0]), receive(t, slow[1])))
	assert.ElementsMatch(t, []string{"a", "b", "pgx", "sql"}, f.effects())
}

func queriesThePool(pool *pgxpool.Pool) message.NoPublishHandlerFunc {
	return func(msg *message.Message) error {
		err := inTx(msg.Context(), `select pg_sleep(0.05)`)
		_, onPool := pool.Exec(msg.Context(), `select 1`)
		return errors.Join(err, onPool, writeID(msg))
	}
}

func TestHandlersThatAlsoQueryThePoolFinish(t *testing.T) {
	inEveryMode(t, func(t *testing.T, f *fixture, mode string) {
		// Inboxes on one pool share its limit.
		handlers := []message.NoPublishHandlerFunc{f.consume(mode, queriesThePool(f.pool)), f.replica(f.pool, nil).consume(mode, queriesThePool(f.pool))}
		concurrently(12, func(i int) { assert.NoError(t, handlers[i%2](newMessage(strconv.Itoa(i)))) })
		assert.Len(t, f.effects(), 12)
	})
}

func TestSlowHandlersMayFillThePoolAndStillQueryIt(t *testing.T) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{})
	var all sync.WaitGroup
	all.Add(4)
	handle := f.consume("pgx", func(msg *message.Message) error {
		all.Done()
		all.Wait()
		return queriesThePool(f.pool)(msg)
	})
	concurrently(4, func(i int) { assert.NoError(t, handle(newMessage(strconv.Itoa(i)))) })
	assert.Len(t, f.effects(), 4)
}

func TestOnAPoolOfOneAHandlerThatQueriesItFinishesOrSaysWhyNot(t *testing.T) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{})
	f = f.replica(testenv.Connect(t, f.url, func(c *pgxpool.Config) { c.MaxConns = 1 }), nil)
	require.NoError(t, f.consume("pgx", queriesThePool(f.pool))(newMessage("pgx")))
	assert.ErrorContains(t, f.consume("sql", queriesThePool(f.pool))(f.leased("sql", 2*time.Second)), "enlarge the pool")

	db := stdlib.OpenDB(*f.pool.Config().ConnConfig)
	defer db.Close()
	db.SetMaxOpenConns(1)
	err := chain(func(msg *message.Message) error { return db.PingContext(msg.Context()) },
		f.Middleware("test", inboxmiddleware.WithSQL(db)))(f.leased("db", 2*time.Second))
	assert.ErrorContains(t, err, "enlarge the pool")
	assert.Equal(t, []string{"pgx"}, f.effects())
}

func TestConnectionsLeftReadOnlyAreReplaced(t *testing.T) {
	inEveryMode(t, func(t *testing.T, f *fixture, mode string) {
		admin, err := f.observer.Acquire(t.Context())
		require.NoError(t, err)
		defer admin.Release()
		setReadOnly := func(to string) {
			_, err := admin.Exec(t.Context(), fmt.Sprintf(`alter database %q set default_transaction_read_only = %s`, admin.Conn().Config().Database, to))
			require.NoError(t, err)
		}
		handle := f.consume(mode, writeID)
		setReadOnly("on")
		f.pool.Reset()
		err = handle(newMessage("m"))
		assert.True(t, failure.IsUnhandled(err), "%v", err)
		concurrently(4, func(int) {
			_, err := f.pool.Exec(t.Context(), `select pg_sleep(0.05)`)
			assert.NoError(t, err)
		})
		setReadOnly("off")
		require.NoError(t, handle(newMessage("m")))
		assert.Equal(t, []string{"m"}, f.effects())
	})
}

type tenantKey struct{}

func TestAPoolFromNew2PreparesEachConnectionFromItsMessagesContext(t *testing.T) {
	inEveryMode(t, func(t *testing.T, f *fixture, mode string) {
		pool, err := pgxpool.New2(t.Context(), f.url, pgxpool.Options{PrepareConn: func(ctx context.Context, conn *pgx.Conn) (bool, error) {
			tenant, _ := ctx.Value(tenantKey{}).(string)
			if tenant == "unknown" {
				return true, errBoom
			}
			_, err := conn.Exec(ctx, `select set_config('app.tenant', $1, false)`, tenant)
			return true, err
		}})
		require.NoError(t, err)
		t.Cleanup(pool.Close)
		handle := f.replica(pool, nil).consume(mode, func(msg *message.Message) error {
			return inTx(msg.Context(), `insert into effects (what) select (current_setting('app.tenant') = $1)::text`, msg.UUID)
		})
		as := func(tenant string) error {
			return handle(message.NewMessageWithContext(context.WithValue(t.Context(), tenantKey{}, tenant), tenant, nil))
		}
		concurrently(20, func(i int) { assert.NoError(t, as(strconv.Itoa(i))) })
		assert.Equal(t, 20, scalar[int](f, `select count(*) from effects where what = 'true'`))
		err = as("unknown")
		assert.ErrorIs(t, err, errBoom)
		assert.False(t, failure.IsUnhandled(err), "a hook's refusal is about the message")

		err = pgmill.InTx(t.Context(), testenv.Connect(t, testenv.BareURL(t)), func(ctx context.Context, _ pgx.Tx) error {
			return pgmill.InTx(ctx, pool, func(context.Context, pgx.Tx) error { return nil })
		})
		assert.ErrorIs(t, err, pgmill.ErrOtherDatabase)
	})
}
