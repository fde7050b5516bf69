package service_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/envelopemarshal"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/service"
	"github.com/pgmill/pgmill/transport"
)

func TestEventsAndCommandsTakeEffectOnceOnAFreshDatabase(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"", transport.PGMQTopics, transport.SQL, transport.Local} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			pool, ctx, config := database(t), t.Context(), named("billing")
			config.Transport = name
			svc := open(t, pool, config)
			var tries atomic.Int32
			service.On(svc, "welcome", func(ctx context.Context, e *SignedUp) error {
				err := errors.Join(effect(ctx, "welcome "+e.ID), svc.Send(ctx, &Charge{ID: e.ID}))
				if tries.Add(1) == 1 {
					panic("the first try")
				}
				return err
			})
			service.OnBatch(svc, "totals", func(ctx context.Context, events []*SignedUp) (err error) {
				for _, e := range events {
					err = errors.Join(err, effect(ctx, "total "+e.ID))
				}
				return err
			})
			service.Handle(svc, func(ctx context.Context, c *Charge) error { return effect(ctx, "charge "+c.ID) })

			require.Error(t, pgmill.InTx(ctx, pool, func(ctx context.Context, _ pgx.Tx) error {
				require.NoError(t, svc.Publish(ctx, SignedUp{ID: "rolled back"}))
				require.NoError(t, svc.Send(ctx, Charge{ID: "rolled back"}))
				return errors.New("no")
			}))
			require.NoError(t, svc.Publish(ctx, SignedUp{ID: "a"}, service.ID("once"), service.Key("k")))
			stop := run(t, svc)
			require.NoError(t, svc.Publish(ctx, SignedUp{ID: "repeat"}, service.ID("once"), service.Key("k")))
			require.NoError(t, svc.Publish(ctx, &SignedUp{ID: "b"}, service.Key("k")))

			effects(t, pool, 6)
			require.NoError(t, stop())
			assert.ElementsMatch(t, []string{"welcome a", "total a", "charge a", "welcome b", "total b", "charge b"}, effects(t, pool, 6))
		})
	}
}

func TestRunReportsEveryMistakeInRegistration(t *testing.T) {
	t.Parallel()
	type stranger struct{}
	pool := database(t)
	svc := open(t, pool, named("billing"))
	service.On(svc, "twice", nothing[SignedUp])
	service.OnBatch(svc, "twice", func(context.Context, []*SignedUp) error { return nil })
	service.On(svc, "", nothing[SignedUp])
	service.On(svc, "pgmill.mine", nothing[SignedUp])
	service.On(svc, "unknown", nothing[stranger])
	service.On[SignedUp](svc, "nil", nil)
	service.OnEveryReplica(svc, nothing[stranger])
	service.Handle(svc, nothing[Charge])
	service.Handle(svc, nothing[Charge])
	service.Handle(svc, nothing[EndTrial], service.Rate(0, time.Second))
	svc.Schedule("nightly", "at night", RunInvoices{})
	svc.Schedule("empty", "@daily", nil)

	err := svc.Run(t.Context())
	require.ErrorIs(t, err, pgmill.ErrConfig)
	require.ErrorIs(t, err, envelopemarshal.ErrUnknownContract)
	for _, call := range []string{
		`OnBatch("twice")`, `On("")`, `On("pgmill.mine")`, `On("unknown")`, `On("nil")`, `OnEveryReplica(service_test.stranger)`,
		`Handle(service_test.Charge)`, `Handle(service_test.EndTrial)`, `Schedule("nightly")`, `Schedule("empty")`,
	} {
		assert.ErrorContains(t, err, call)
	}
	assert.ErrorContains(t, svc.Run(t.Context()), "twice")

	clash := open(t, pool, named("billing"))
	clash.Router().AddConsumerHandler("welcome", "accounts.signed-up", clash.Transport().Subscriber(), func(*message.Message) error { return nil })
	service.On(clash, "welcome", nothing[SignedUp])
	assert.ErrorIs(t, clash.Run(t.Context()), pgmill.ErrConfig)

	late := open(t, pool, named("billing"))
	stop := run(t, late)
	service.On(late, "late", nothing[SignedUp])
	assert.ErrorContains(t, stop(), `On("late"): was called after Run`)
}

func nothing[T any](context.Context, *T) error { return nil }

func TestMisuseFailsAtTheCall(t *testing.T) {
	t.Parallel()
	pool, ctx := database(t), t.Context()
	_, err := service.New(ctx, nil, contracts, named("billing"))
	require.ErrorIs(t, err, pgmill.ErrConfig)
	_, err = service.New(ctx, pool, nil, named("billing"))
	require.ErrorIs(t, err, pgmill.ErrConfig)
	_, err = service.New(ctx, pool, contracts, named("Not A Name"))
	require.ErrorIs(t, err, pgmill.ErrConfig)
	_, err = service.New(ctx, pool, contracts, named("billing"), service.WithoutMigrations())
	require.ErrorIs(t, err, pgmill.ErrNotMigrated)
	_, err = service.New(ctx, testenv.Connect(t, testenv.BareURL(t)), contracts, named("billing"))
	require.ErrorContains(t, err, "PGMILL_TRANSPORT=sql")

	svc := open(t, pool, named("billing"))
	require.NoError(t, pgmill.InTx(ctx, pool, func(ctx context.Context, _ pgx.Tx) error {
		assert.ErrorIs(t, svc.Publish(ctx, "text"), envelopemarshal.ErrUnknownContract)
		assert.ErrorIs(t, svc.Send(ctx, nil), envelopemarshal.ErrUnknownContract)
		assert.ErrorIs(t, svc.Publish(ctx, SignedUp{}, service.Awaited()), pgmill.ErrConfig)
		assert.Error(t, svc.Publish(ctx, (*SignedUp)(nil)))
		assert.ErrorIs(t, svc.Send(ctx, Charge{}, service.ID("")), pgmill.ErrConfig)
		assert.ErrorIs(t, svc.Send(ctx, Charge{}, service.ID("\x00")), pgmill.ErrConfig)
		assert.ErrorIs(t, svc.Send(ctx, Charge{}, service.At(time.Now().AddDate(10_000, 0, 0))), pgmill.ErrConfig)
		return effect(ctx, "the transaction is still usable")
	}))
}

func TestVariablesFillWhatCodeLeavesOpen(t *testing.T) {
	t.Setenv("PGMILL_TRANSPORT", transport.Local)
	t.Setenv("PGMILL_OUTBOX_SCHEMA", "elsewhere")
	pool := testenv.Connect(t, testenv.BareURL(t))
	assert.Equal(t, transport.Local, open(t, pool, transport.Config{Service: "billing"}).Transport().Name())
	assert.Equal(t, []string{"0"}, column(t, pool, `select count(*)::text from elsewhere.outbox`))

	svc := open(t, pool, transport.Config{Service: "billing", Transport: transport.SQL}, service.WithSchema("own"))
	assert.Equal(t, transport.SQL, svc.Transport().Name())
	require.NoError(t, svc.Publish(t.Context(), SignedUp{}))
	assert.Len(t, column(t, pool, `select topic from own.outbox`), 1)
}

func TestEverythingWorksBehindATransactionPooler(t *testing.T) {
	t.Parallel()
	direct := database(t)
	pooler, err := testenv.StartPgBouncer(t.Context(), direct.Config().ConnString())
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, pooler.Close()) })
	pool, err := pgxpool.New2(t.Context(), pooler.URL()+"&default_query_exec_mode=simple_protocol", pgxpool.Options{})
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	svc := open(t, pool, named("billing"), service.WithSession(tenants))
	var live notes
	service.On(svc, "welcome", func(ctx context.Context, _ *SignedUp) error {
		return svc.Send(ctx, Charge{}, service.After(time.Millisecond), service.ID("charge"))
	})
	service.Handle(svc, func(ctx context.Context, _ *Charge) error { return svc.Publish(ctx, TrialEnded{}) })
	service.OnBatch(svc, "totals", func(ctx context.Context, _ []*TrialEnded) error { return sessionEffect(ctx, "batch") })
	service.OnEveryReplica(svc, func(ctx context.Context, _ *TrialEnded) error { live.add(tenantOf(ctx)); return nil })
	run(t, svc)
	require.NoError(t, svc.Publish(withTenant(t.Context(), "acme"), SignedUp{}))
	assert.Equal(t, []string{"batch acme acme"}, effects(t, direct, 1))
	assert.Equal(t, []string{"acme"}, live.await(t, 1))
	assert.NoError(t, svc.Check())
}

func TestMiddlewarePlainHandlersAndCQRSPlugIn(t *testing.T) {
	t.Parallel()
	pool := database(t)
	svc := open(t, pool, named("billing"), service.WithSession(tenants))
	var outside atomic.Int32
	svc.Router().AddMiddleware(func(next message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			if pgmill.Tx(msg.Context()) == nil && tenantOf(msg.Context()) == "acme" {
				outside.Add(1)
			}
			return next(msg)
		}
	})
	subscriber := svc.Transport().Subscriber()
	svc.Router().AddHandler("plain", "accounts.signed-up", subscriber, "billing.trial-ended", svc.Outbox(),
		func(msg *message.Message) ([]*message.Message, error) {
			next, err := contracts.Marshal(TrialEnded{})
			return []*message.Message{next}, errors.Join(err, sessionEffect(msg.Context(), "plain"))
		})
	processor, err := cqrs.NewEventProcessorWithConfig(svc.Router(), cqrs.EventProcessorConfig{
		Marshaler: contracts, GenerateSubscribeTopic: contracts.EventProcessorTopic,
		SubscriberConstructor: func(cqrs.EventProcessorSubscriberConstructorParams) (message.Subscriber, error) {
			return subscriber, nil
		},
	})
	require.NoError(t, err)
	commands, err := cqrs.NewCommandBusWithConfig(svc.Commands(), cqrs.CommandBusConfig{Marshaler: contracts, GeneratePublishTopic: contracts.CommandBusTopic})
	require.NoError(t, err)
	require.NoError(t, processor.AddHandlers(cqrs.NewEventHandler("cqrs", func(ctx context.Context, _ *TrialEnded) error {
		return errors.Join(sessionEffect(ctx, "cqrs"), commands.Send(ctx, Charge{}))
	})))
	service.Handle(svc, func(ctx context.Context, _ *Charge) error { return sessionEffect(ctx, "command") })
	bus, err := cqrs.NewEventBusWithConfig(svc.Outbox(), cqrs.EventBusConfig{Marshaler: contracts, GeneratePublishTopic: contracts.EventBusTopic})
	require.NoError(t, err)
	run(t, svc)

	require.NoError(t, bus.Publish(withTenant(t.Context(), "acme"), SignedUp{}))
	assert.Equal(t, []string{"plain acme acme", "cqrs acme acme", "command acme acme"}, effects(t, pool, 3))
	assert.EqualValues(t, 3, outside.Load())
}

func TestHandlersOnDatabaseSQL(t *testing.T) {
	t.Parallel()
	pool := database(t)
	db := stdlib.OpenDBFromPool(pool)
	t.Cleanup(func() { assert.NoError(t, db.Close()) })
	svc := open(t, pool, named("billing"), service.WithSQL(db))
	write := func(ctx context.Context, what string) error {
		_, err := pgmill.SQLTx(ctx).ExecContext(ctx, `insert into effects (what) values ($1)`, what)
		return err
	}
	service.On(svc, "welcome", func(ctx context.Context, _ *SignedUp) error {
		return errors.Join(write(ctx, "event"), svc.Send(ctx, Charge{}))
	})
	service.Handle(svc, func(ctx context.Context, _ *Charge) error {
		return errors.Join(write(ctx, "command"), svc.Publish(ctx, TrialEnded{}))
	})
	service.OnBatch(svc, "totals", func(ctx context.Context, _ []*TrialEnded) error { return write(ctx, "batch") })
	run(t, svc)

	tx, err := db.BeginTx(t.Context(), nil)
	require.NoError(t, err)
	require.NoError(t, svc.Publish(pgmill.WithSQLTx(t.Context(), tx), SignedUp{}))
	require.NoError(t, tx.Commit())
	assert.Equal(t, []string{"event", "command", "batch"}, effects(t, pool, 3))
}
