package service_test

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"strconv"
	"sync/atomic"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/service"
)

func TestStoppingLetsHandlersFinishAndForwardsWhatTheyPublish(t *testing.T) {
	t.Parallel()
	pool, ctx := database(t), t.Context()
	svc := open(t, pool, named("billing"))
	var started notes
	finish := make(chan struct{})
	work := func(ctx context.Context, what string) error {
		started.add(what)
		<-finish
		return errors.Join(effect(ctx, what), svc.Publish(ctx, TrialEnded{}))
	}
	service.On(svc, "slow", func(ctx context.Context, _ *SignedUp) error { return work(ctx, "event") })
	service.Handle(svc, func(ctx context.Context, _ *Charge) error { return work(ctx, "command") })
	stop := run(t, svc)
	require.NoError(t, errors.Join(svc.Publish(ctx, SignedUp{}), svc.Send(ctx, Charge{})))
	started.await(t, 2)

	go func() { _ = stop() }()
	testenv.Eventually(t, "the service to be stopping", func() bool { return errors.Is(svc.Check(), pgmill.ErrClosed) })
	close(finish)
	require.NoError(t, stop())
	assert.ElementsMatch(t, []string{"event", "command"}, column(t, pool, `select what from effects`))
	assert.Empty(t, column(t, pool, `select topic from pgmill.outbox union all select topic from pgmill.intents`))

	require.NoError(t, errors.Join(svc.Publish(ctx, SignedUp{}), svc.Send(ctx, Charge{}), svc.Cancel(ctx, "none")), "a request outlasts the service")
	assert.Len(t, column(t, pool, `select topic from pgmill.outbox union all select topic from pgmill.intents`), 2)
}

func TestStoppingStartsNoHandlerThatWaitsForAConnection(t *testing.T) {
	t.Parallel()
	pool, ctx := database(t, func(c *pgxpool.Config) { c.MaxConns = 2 }), t.Context()
	svc := open(t, pool, named("billing"))
	var offered, answered, started notes
	svc.Router().AddMiddleware(func(next message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			offered.add(msg.UUID)
			defer answered.add(msg.UUID)
			return next(msg)
		}
	})
	finish := make(chan struct{})
	service.On(svc, "slow", func(context.Context, *SignedUp) error { started.add("event"); <-finish; return nil })
	service.Handle(svc, func(context.Context, *Charge) error { started.add("command"); return nil }, service.Attempts(1))
	stop := run(t, svc)
	require.NoError(t, svc.Publish(ctx, SignedUp{}))
	started.await(t, 1)
	require.NoError(t, svc.Send(ctx, Charge{}))
	offered.await(t, 2)

	go func() { _ = stop() }()
	answered.await(t, 1)
	close(finish)
	require.NoError(t, stop())
	assert.Equal(t, []string{"event"}, started.await(t, 1))
	assert.Equal(t, []string{"billing.charge"}, column(t, pool, `select topic from pgmill.intents where kept_at is null`))
}

func TestHealthIs200OnlyWhileTheServiceCanWork(t *testing.T) {
	t.Parallel()
	proxy, err := testenv.StartProxy(testenv.URL(t))
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, proxy.Close()) })
	svc := open(t, testenv.Connect(t, proxy.URL()), named("billing"))
	status := func() int {
		response := httptest.NewRecorder()
		svc.Health().ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/readyz", nil))
		return response.Code
	}
	assert.Equal(t, http.StatusServiceUnavailable, status())
	stop := run(t, svc)
	assert.Equal(t, http.StatusOK, status())

	proxy.Cut()
	testenv.Eventually(t, "503", func() bool { return status() == http.StatusServiceUnavailable })
	proxy.Resume()
	testenv.Eventually(t, "200", func() bool { return status() == http.StatusOK })
	require.NoError(t, stop())
	assert.Equal(t, http.StatusServiceUnavailable, status())
}

func TestHandlersFollowThePoolAndLeaveRoom(t *testing.T) {
	t.Parallel()
	pool, ctx := database(t, func(c *pgxpool.Config) { c.MaxConns = 16 }), t.Context()
	svc := open(t, pool, named("billing"))
	var started notes
	var running, most atomic.Int32
	finish := make(chan struct{})
	work := func(ctx context.Context, what string) error {
		if n := running.Add(1); n > most.Load() {
			most.Store(n)
		}
		defer running.Add(-1)
		started.add(what)
		<-finish
		return effect(ctx, what)
	}
	for _, name := range []string{"first", "second"} {
		service.On(svc, name, func(ctx context.Context, _ *SignedUp) error { return work(ctx, "event") })
	}
	service.Handle(svc, func(ctx context.Context, _ *Charge) error { return work(ctx, "command") })
	run(t, svc)

	for range 20 {
		require.NoError(t, svc.Publish(ctx, SignedUp{}))
	}
	started.await(t, 9)
	for range 20 {
		require.NoError(t, svc.Send(ctx, Charge{}))
	}
	assert.Equal(t, []string{"command", "command", "command"}, started.await(t, 12)[9:], "stuck events leave room for commands")
	for range 4 {
		conn, err := pool.Acquire(ctx)
		require.NoError(t, err)
		defer conn.Release()
	}
	close(finish)
	started.await(t, 60)
	assert.LessOrEqual(t, most.Load(), int32(12))
}

func TestAPoolOfOneIsEnoughEvenBesideAHeavyCommand(t *testing.T) {
	t.Parallel()
	pool := database(t, func(c *pgxpool.Config) { c.MaxConns = 1 })
	svc := open(t, pool, named("billing"))
	service.On(svc, "welcome", func(ctx context.Context, e *SignedUp) error { return svc.Send(ctx, Charge{ID: e.ID}) })
	service.Handle(svc, func(ctx context.Context, c *Charge) error { return effect(ctx, c.ID) })
	var started notes
	finish := make(chan struct{})
	defer close(finish)
	service.Handle(svc, func(context.Context, *RunInvoices) error { started.add("heavy"); <-finish; return nil }, service.Heavy())
	run(t, svc)
	require.NoError(t, svc.Send(t.Context(), RunInvoices{}))
	started.await(t, 1)
	for i := range 3 {
		require.NoError(t, svc.Publish(t.Context(), SignedUp{ID: strconv.Itoa(i)}))
	}
	assert.ElementsMatch(t, []string{"0", "1", "2"}, effects(t, pool, 3))
}
