package intentstore_test

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/internal/intents"
	"github.com/pgmill/pgmill/internal/testenv"
)

func (w *world) awaitLogged(text string) {
	w.t.Helper()
	testenv.Eventually(w.t, "an error about "+text, func() bool { return strings.Contains(strings.Join(w.log.Errors(), "\n"), text) })
}

func TestFailingCommandRunsThreeTimesIsKeptAndRunsAgainWhenReturned(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	var runs atomic.Int32
	r := w.serve(intentstore.Config{}, func(msg *message.Message) error {
		assert.NoError(t, apply(msg))
		if runs.Add(1) == 2 {
			panic("a panic is a failure like any other")
		}
		return errBoom
	})
	w.dispatch(r, "a", "doomed")

	kept := w.await("doomed", intentstore.Kept)
	assert.Equal(t, []any{int32(3), 3, "boom"}, []any{runs.Load(), kept.Attempts, kept.LastFailure})
	w.awaitLogged("Intent is kept for an operator: boom")

	require.NoError(t, w.store.Return(t.Context(), "doomed"))
	w.await("doomed", intentstore.Kept)
	assert.EqualValues(t, 6, runs.Load())
	assert.Empty(t, w.effects())
}

func TestPermanentFailureIsKeptAtOnce(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.dispatch(w.serve(intentstore.Config{}, func(*message.Message) error { return pgmill.Permanent(errBoom) }), "", "a")
	assert.Equal(t, 1, w.await("a", intentstore.Kept).Attempts)
}

func TestConflictsUseNoAttemptAndHaveTheirOwnBound(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	var runs atomic.Int32
	r := w.serve(intentstore.Config{MaxAttempts: 1, MaxConflicts: 6}, func(msg *message.Message) error {
		code := []string{"", "serialization_failure", "deadlock_detected"}[runs.Add(1)%3]
		if code == "" {
			return fmt.Errorf("save the order: %w", intentstore.ErrConflict)
		}
		_, err := pgmill.Tx(msg.Context()).Exec(msg.Context(), `do $$ begin raise `+code+`; end $$`)
		return err
	})
	w.dispatch(r, "", "a")
	kept := w.await("a", intentstore.Kept)
	assert.Equal(t, []int{6, 6, 0}, []int{int(runs.Load()), kept.Conflicts, kept.Attempts})
}

func TestTimeoutUsesAnAttemptOnEitherSideOfTheMiddleware(t *testing.T) {
	t.Parallel()
	for _, outside := range []bool{true, false} {
		w := newWorld(t)
		r := w.runner(intentstore.Config{MaxAttempts: 1})
		chain := []message.HandlerMiddleware{middleware.Timeout(300 * time.Millisecond), r.Middleware}
		if !outside {
			chain[0], chain[1] = chain[1], chain[0]
		}
		w.route(func(router *message.Router) {
			router.AddConsumerHandler("slow", topic, r, r.Handler(func(msg *message.Message) error {
				_, err := pgmill.Tx(msg.Context()).Exec(msg.Context(), `select pg_sleep(60)`)
				return err
			})).AddMiddleware(chain...)
		})
		w.dispatch(r, "", "a")
		assert.Contains(t, w.await("a", intentstore.Kept).LastFailure, "deadline exceeded")
	}
}

func TestShutdownThatRunsOutOfTimeGivesTheAttemptBack(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t), newGate()
	config := intentstore.Config{MaxAttempts: 1, Concurrency: 1, CloseTimeout: 100 * time.Millisecond}
	r := w.serve(config, g.apply)
	w.dispatch(r, "", "a", "b", "c")
	stopped := receive(t, g.reached)
	require.NoError(t, r.Close())
	assert.Zero(t, w.await(stopped, intentstore.Retrying).Attempts)

	w.serve(config, apply)
	w.drained()
	assert.ElementsMatch(t, []string{"a", "b", "c"}, w.effects())
}

func (w *world) proxied() (*world, *testenv.Proxy) {
	proxy, err := testenv.StartProxy(w.url)
	require.NoError(w.t, err)
	w.t.Cleanup(func() { assert.NoError(w.t, proxy.Close()) })
	return w.through(proxy.URL()), proxy
}

func TestOutageUsesNoAttemptEvenIfItOutlastsTheLease(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	behind, proxy := w.proxied()
	var runs atomic.Int32
	lost := make(chan struct{})
	r := behind.serve(intentstore.Config{MaxAttempts: 1, Grace: 2 * time.Second}, func(msg *message.Message) error {
		switch runs.Add(1) {
		case 1:
			proxy.Cut()
			proxy.Resume()
		case 2:
			proxy.Cut()
			<-msg.Context().Done()
			close(lost)
		}
		return apply(msg)
	})
	w.dispatch(r, "", "a")
	receive(t, lost)
	proxy.Resume()
	w.drained()
	assert.Equal(t, []string{"a"}, w.effects())
}

func TestOutageUsesNoAttemptEvenIfAnotherInstanceIsBackFirst(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	behind, proxy := w.proxied()
	config := intentstore.Config{MaxAttempts: 1, Concurrency: 1, Grace: 8 * time.Second}
	var runs atomic.Int32
	started, back := make(chan struct{}), make(chan struct{})
	handle := func(msg *message.Message) error {
		if runs.Add(1) == 1 {
			close(started)
			<-back
		}
		return apply(msg)
	}
	w.dispatch(behind.serve(config, handle), "", "a")
	receive(t, started)
	w.through(proxy.URL()).serve(config, handle)

	proxy.Cut()
	testenv.Eventually(t, "the lease to run out", func() bool {
		due, err := w.store.Due(t.Context(), config.Grace, 1)
		return err == nil && len(due) == 1
	})
	w.record("b")
	proxy.Resume()
	w.awaitGone("b")
	close(back)
	w.drained()
	assert.Equal(t, []string{"b", "a"}, w.effects())
}

func TestAttemptThatADatabaseRestartEndedIsNotCounted(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.record("a")
	w.exec(`update pgmill.intents set state = 'running', claimed_at = began, handed_over_at = began
		from (select pg_postmaster_start_time() - interval '2 hours') as before (began)`)
	w.serve(intentstore.Config{MaxAttempts: 1}, apply)
	w.drained()
	assert.Equal(t, []string{"a"}, w.effects())
}

func TestWhateverAHandlerReturnsCountsWhileTheDatabaseAnswers(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	run := func(sql string) func(context.Context) error {
		return func(ctx context.Context) error { _, err := pgmill.Tx(ctx).Exec(ctx, sql); return err }
	}
	failures := map[string]func(context.Context) error{
		"its own connection killed": run(`select pg_terminate_backend(pg_backend_pid())`),
		"out of a resource":         run(`do $$ begin raise configuration_limit_exceeded; end $$`),
		"another database is down":  func(context.Context) error { return &pgconn.PgError{Code: pgerrcode.CannotConnectNow} },
		"its own cancelled call":    func(context.Context) error { return context.Canceled },
		"a nil pointer":             func(context.Context) error { return (*pgconn.PgError)(nil) },
	}
	r := w.serve(intentstore.Config{MaxAttempts: 2}, func(msg *message.Message) error { return failures[msg.UUID](msg.Context()) })
	for name := range failures {
		w.dispatch(r, "", name)
		assert.Equal(t, 2, w.await(name, intentstore.Kept).Attempts, name)
	}
}

func TestRetryAfterSetsTheWait(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.dispatch(w.serve(intentstore.Config{}, func(*message.Message) error { return pgmill.RetryAfter(errBoom, 3*time.Hour) }), "", "a")
	w.await("a", intentstore.Retrying)
	wait, _, err := intents.Next(t.Context(), w.pool, ownSchema)
	require.NoError(t, err)
	assert.InDelta(t, 3, wait.Hours(), 0.1)
}

func TestCommitWhoseReplyIsLostHasOneEffect(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	behind, proxy := w.proxied()
	var runs atomic.Int32
	r := behind.serve(intentstore.Config{MaxAttempts: 1}, func(msg *message.Message) error {
		err := apply(msg)
		if runs.Add(1) == 1 {
			// From here on the server is heard late, so the cut comes between the commit and its reply.
			proxy.SetDelay(patience)
		}
		return err
	})
	require.NoError(t, w.runner(intentstore.Config{}).Publish(topic, command(t.Context(), "a", "x"), command(t.Context(), "b", "x")))
	w.awaitGone("a")
	proxy.Cut()
	proxy.SetDelay(0)
	proxy.Resume()
	w.drained()
	require.NoError(t, r.Close())
	assert.Equal(t, []string{"a", "b"}, w.effects())
	assert.EqualValues(t, 2, runs.Load())
}

func TestLeaseIsRenewedWhileHandlersHoldThePoolEvenAtSerializable(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t), newGate()
	const grace = 3 * time.Second
	config := intentstore.Config{Grace: grace, Concurrency: 2, MaxAttempts: 1, MaxConflicts: 1, IsolationLevel: pgx.Serializable}
	single := w.through(w.url, func(c *pgxpool.Config) { c.MaxConns = 1 })
	r := single.serve(config, func(msg *message.Message) error {
		var level string
		assert.NoError(t, pgmill.Tx(msg.Context()).QueryRow(msg.Context(), `show transaction_isolation`).Scan(&level))
		assert.Equal(t, "serializable", level)
		assert.NoError(t, apply(msg))
		return g.apply(msg)
	})
	w.dispatch(r, "", "runs")
	receive(t, g.reached)
	w.dispatch(r, "", "waits")
	w.await("waits", intentstore.HandedOver)
	w.serve(config, func(*message.Message) error { return pgmill.Permanent(context.Canceled) })

	testenv.Eventually(t, "both leases to outlive the grace", func() bool {
		runs, waits := w.await("runs", intentstore.Running), w.await("waits", intentstore.HandedOver)
		return runs.HandedOverAt.Sub(runs.ClaimedAt) > grace && waits.HandedOverAt.Sub(waits.ClaimedAt) > grace
	})
	g.open()
	w.drained()
	assert.Equal(t, []string{"runs", "runs", "waits", "waits"}, w.effects())
}

func TestOutageThatFailsAnOuterMiddlewareUsesNoAttempt(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	behind, proxy := w.proxied()
	r := behind.runner(intentstore.Config{MaxAttempts: 1})
	var runs atomic.Int32
	w.route(func(router *message.Router) {
		router.AddConsumerHandler("handler", topic, r, r.Handler(apply)).AddMiddleware(func(next message.HandlerFunc) message.HandlerFunc {
			return func(msg *message.Message) ([]*message.Message, error) {
				if runs.Add(1) > 1 {
					return next(msg)
				}
				proxy.Cut()
				return nil, errBoom
			}
		})
	})
	w.record("a")
	w.awaitLogged("Cannot record the outcome")
	proxy.Resume()
	w.drained()
	assert.Equal(t, []string{"a"}, w.effects())
}
