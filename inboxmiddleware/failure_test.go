package inboxmiddleware_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/internal/txctx"
)

func TestAnErrorRollsBackAndReachesTheTransport(t *testing.T) {
	inEveryMode(t, func(t *testing.T, f *fixture, mode string) {
		msg := newMessage("m")
		delivered := delivery.Begin(t.Context(), msg)
		msg.SetContext(delivered)
		err := f.consume(mode, func(msg *message.Message) error { return errors.Join(writeID(msg), pgmill.Permanent(errBoom)) })(msg)
		assert.ErrorIs(t, err, errBoom)
		assert.True(t, pgmill.IsPermanent(err))
		assert.False(t, failure.IsUnhandled(err))
		assert.Equal(t, err, delivery.Reason(delivered))
		f.requireNothingApplied()
	})
}

func TestAPanicRollsBackAndGoesOn(t *testing.T) {
	inEveryMode(t, func(t *testing.T, f *fixture, mode string) {
		handle := f.consume(mode, func(msg *message.Message) error {
			require.NoError(t, writeID(msg))
			panic("out of stock")
		})
		msg := newMessage("m")
		assert.PanicsWithValue(t, "out of stock", func() { _ = handle(msg) })
		assert.ErrorContains(t, delivery.Reason(msg.Context()), "out of stock")
		f.requireNothingApplied()
	})
}

func TestASwallowedSQLErrorIsAFailure(t *testing.T) {
	inEveryMode(t, func(t *testing.T, f *fixture, mode string) {
		err := f.consume(mode, func(msg *message.Message) error {
			assert.Error(t, inTx(msg.Context(), `select 1/0`))
			return nil
		})(newMessage("m"))
		assert.ErrorIs(t, err, inboxmiddleware.ErrTxUnusable)
		assert.False(t, failure.IsUnhandled(err))
		f.requireNothingApplied()
	})
}

func TestAHandlerCanCarryOnAfterAnErrorInASavepoint(t *testing.T) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{})
	require.NoError(t, f.consume("pgx", func(msg *message.Message) error {
		assert.Error(t, pgmill.InTx(msg.Context(), f.pool, func(ctx context.Context, _ pgx.Tx) error { return inTx(ctx, `select 1/0`) }))
		return writeID(msg)
	})(newMessage("m")))
	assert.Equal(t, []string{"m"}, f.effects())
}

func TestRowsLeftOpenAreAFailure(t *testing.T) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{})
	err := f.consume("pgx", func(msg *message.Message) error {
		require.NoError(t, writeID(msg))
		_, err := pgmill.Tx(msg.Context()).Query(msg.Context(), `select 1`)
		return err
	})(newMessage("m"))
	assert.ErrorIs(t, err, inboxmiddleware.ErrTxUnusable)
	assert.False(t, failure.IsUnhandled(err))
	f.requireNothingApplied()
}

type appError struct{ text string }

func (e *appError) Error() string { return e.text }

func TestNoErrorOfAHandlerIsJudgedByItsType(t *testing.T) {
	inEveryMode(t, func(t *testing.T, f *fixture, mode string) {
		for name, handler := range map[string]message.NoPublishHandlerFunc{
			"a nil pointer":     func(*message.Message) error { return (*appError)(nil) },
			"out of a resource": func(*message.Message) error { return &pgconn.PgError{Code: pgerrcode.ConfigurationLimitExceeded} },
			"another database": func(msg *message.Message) error {
				_, err := pgx.Connect(msg.Context(), f.url+"&dbname=absent")
				return err
			},
			"kills its connection": func(msg *message.Message) error {
				return inTx(msg.Context(), `select pg_terminate_backend(pg_backend_pid())`)
			},
			"has it killed in silence": func(msg *message.Message) error {
				var pid int
				require.NoError(t, txctx.From(msg.Context()).QueryRow(msg.Context(), `select pg_backend_pid()`).Scan(&pid))
				f.exec(fmt.Sprintf(`select pg_terminate_backend(%d, 60000)`, pid))
				return nil
			},
		} {
			err := f.consume(mode, handler)(newMessage("m"))
			require.Error(t, err, name)
			assert.False(t, failure.IsUnhandled(err), "%s: %v", name, err)
		}
		f.requireNothingApplied()
	})
}

func TestAMessageThatItsHandlerNackedIsNotCommitted(t *testing.T) {
	inEveryMode(t, func(t *testing.T, f *fixture, mode string) {
		err := f.consume(mode, func(msg *message.Message) error {
			msg.Nack()
			return writeID(msg)
		})(newMessage("m"))
		assert.ErrorContains(t, err, "nacked")
		f.requireNothingApplied()
	})
}

func TestACancelledMessageIsNotCommitted(t *testing.T) {
	inEveryMode(t, func(t *testing.T, f *fixture, mode string) {
		ctx, cancel := context.WithCancel(t.Context())
		err := f.consume(mode, func(msg *message.Message) error {
			defer cancel()
			return writeID(msg)
		})(message.NewMessageWithContext(ctx, "m", nil))
		assert.ErrorIs(t, err, context.Canceled)
		f.requireNothingApplied()
	})
}

func (f *fixture) behindProxy(config inboxmiddleware.Config) *testenv.Proxy {
	proxy, err := testenv.StartProxy(f.url)
	require.NoError(f.t, err)
	f.t.Cleanup(func() { assert.NoError(f.t, proxy.Close()) })
	f.open(proxy.URL(), config)
	return proxy
}

func TestALostConnectionIsAnOutage(t *testing.T) {
	inEveryMode(t, func(t *testing.T, f *fixture, mode string) {
		proxy := f.behindProxy(inboxmiddleware.Config{})
		handle := f.consume(mode, func(msg *message.Message) error {
			proxy.Cut()
			if writeID(msg) != nil {
				return errBoom
			}
			return nil
		})
		during := handle(newMessage("m"))
		assert.ErrorIs(t, during, errBoom)
		assert.True(t, failure.IsUnhandled(during), "%v", during)
		concurrently(8, func(int) {
			before := handle(newMessage("m"))
			assert.True(t, failure.IsUnhandled(before), "%v", before)
		})
		f.requireNothingApplied()
	})
}

func TestALostReplyToTheCommitStillAppliesOnce(t *testing.T) {
	inEveryMode(t, func(t *testing.T, f *fixture, mode string) {
		proxy := f.behindProxy(inboxmiddleware.Config{})
		handle := f.consume(mode, writeID)
		cut := proxy.CutAtCommit()
		assert.NoError(t, handle(newMessage("m")), "the mark shows that it has committed")
		receive(t, cut)
		require.NoError(t, handle(newMessage("m")))
		assert.Equal(t, []string{"m"}, f.effects())
	})
}

// pgx closes the connection of a query that runs out of time. Were that an
// outage, the message would be retried for ever.
func TestASlowHandlerFailsWhereverTimeoutStands(t *testing.T) {
	inEveryMode(t, func(t *testing.T, f *fixture, mode string) {
		timeout := middleware.Timeout(2 * time.Second) // Long enough for the handler to be reached.
		slow := func(msg *message.Message) error {
			_ = inTx(msg.Context(), `select pg_sleep(60)`)
			return nil
		}
		for _, handle := range []message.NoPublishHandlerFunc{
			chain(slow, timeout, f.Middleware("outside", f.options(mode)...)),
			chain(slow, f.Middleware("inside", f.options(mode)...), timeout),
		} {
			err := handle(newMessage("m"))
			assert.Error(t, err)
			assert.False(t, failure.IsUnhandled(err), "%v", err)
		}
		f.requireNothingApplied()
	})
}
