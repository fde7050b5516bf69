package service_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/service"
)

func TestTimersAreMovedAndCancelledByID(t *testing.T) {
	t.Parallel()
	pool, ctx := database(t), t.Context()
	svc := open(t, pool, named("billing"))
	due := time.Now().Add(300 * time.Millisecond)
	note := func(ctx context.Context, what string) error {
		assert.False(t, time.Now().Before(due), "%s is early", what)
		return effect(ctx, what)
	}
	service.Handle(svc, func(ctx context.Context, c *EndTrial) error { return note(ctx, c.ID) })
	service.On(svc, "reminder", func(ctx context.Context, e *SignedUp) error { return note(ctx, e.ID) })
	require.NoError(t, errors.Join(
		svc.Send(ctx, EndTrial{ID: "cancelled"}, service.At(due), service.ID("trial:1")),
		svc.Cancel(ctx, "trial:1"),
		svc.Send(ctx, EndTrial{ID: "replaced"}, service.After(time.Hour), service.ID("trial:2")),
		svc.Send(ctx, EndTrial{ID: "moved"}, service.At(due), service.ID("trial:2")),
		svc.Publish(ctx, SignedUp{ID: "delayed"}, service.After(300*time.Millisecond)),
	))
	run(t, svc)
	assert.ElementsMatch(t, []string{"moved", "delayed"}, effects(t, pool, 2))
	assert.Empty(t, column(t, pool, `select id from pgmill.intent_timers union all select id from pgmill.intents`))
}

func TestCallReturnsTheResultOrTheFinalFailureOfAnotherReplica(t *testing.T) {
	t.Parallel()
	pool, ctx := database(t), t.Context()
	caller, worker := open(t, pool, named("billing")), open(t, pool, named("billing"))
	var refusals atomic.Int32
	service.HandleCall(worker, func(_ context.Context, c *Charge) (Receipt, error) {
		if c.ID == "bad" {
			refusals.Add(1)
			return Receipt{}, errors.New("card refused")
		}
		return Receipt{Number: "for " + c.ID}, nil
	}, service.Attempts(2), service.Backoff(time.Millisecond, time.Millisecond), service.Timeout(time.Minute), service.Concurrency(1))
	run(t, worker)

	receipt, err := service.Call[Receipt](ctx, caller, Charge{ID: "a"})
	require.NoError(t, err)
	assert.Equal(t, "for a", receipt.Number)

	_, err = service.Call[Receipt](ctx, caller, Charge{ID: "bad"}, service.ID("charge:bad"))
	require.ErrorIs(t, err, intentstore.ErrKept)
	assert.ErrorContains(t, err, "card refused")
	assert.EqualValues(t, 2, refusals.Load())

	require.NoError(t, pgmill.InTx(ctx, pool, func(ctx context.Context, _ pgx.Tx) error {
		_, err := service.Call[Receipt](ctx, caller, Charge{ID: "bad"})
		assert.ErrorIs(t, err, intentstore.ErrAwaitInTx)
		return caller.Send(ctx, Charge{ID: "b"}, service.ID("charge:b"), service.Awaited())
	}))
	receipt, err = service.Await[Receipt](ctx, caller, "charge:b")
	require.NoError(t, err)
	assert.Equal(t, "for b", receipt.Number)
}

func TestServicesInOneSchemaKeepTheirCommandsIDsAndSchedules(t *testing.T) {
	t.Parallel()
	pool, ctx := database(t), t.Context()
	var ticks [2]notes
	services := make([]*service.Service, 2)
	for i, name := range []string{"billing", "crm"} {
		services[i] = open(t, pool, named(name))
		service.Handle(services[i], func(ctx context.Context, c *Charge) error { return effect(ctx, name+" ran "+c.ID) })
		service.Handle(services[i], func(context.Context, *RunInvoices) error { ticks[i].add(name); return nil })
		services[i].Schedule("invoices", "@every 1s", RunInvoices{})
	}
	billing, crm := services[0], services[1]
	service.Handle(crm, func(ctx context.Context, c *EndTrial) error { return effect(ctx, "crm ran "+c.ID) })
	soon := service.After(time.Millisecond)
	require.NoError(t, errors.Join(
		billing.Send(ctx, Charge{ID: "billing's"}),
		billing.Send(ctx, Charge{ID: "billing's timer"}, soon, service.ID("same")),
		crm.Send(ctx, Charge{ID: "cancelled"}, soon, service.ID("same")),
		crm.Cancel(ctx, "same"),
		billing.Send(ctx, EndTrial{ID: "what only it handles"}),
		crm.Send(ctx, Charge{ID: "crm's"}),
	))

	run(t, crm)
	ticks[1].await(t, 1)
	assert.ElementsMatch(t, []string{"crm ran what only it handles", "crm ran crm's"}, effects(t, pool, 2))
	run(t, billing)
	ticks[0].await(t, 1)
	assert.ElementsMatch(t, []string{"billing ran billing's", "billing ran billing's timer"}, effects(t, pool, 4)[2:])
	assert.Equal(t, []string{"billing/invoices", "crm/invoices"}, column(t, pool, `select name from pgmill.intent_schedules order by 1`))
}

func TestModulesWithTheirOwnSchemasShareAProcess(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"", "sql"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			pool := database(t)
			module := func(module string) *service.Service {
				config := named(module)
				config.Transport = name
				svc := open(t, pool, config, service.WithSchema(module))
				service.On(svc, "welcome", func(ctx context.Context, _ *SignedUp) error { return effect(ctx, module) })
				run(t, svc)
				return svc
			}
			accounts, _ := module("accounts"), module("billing")
			require.NoError(t, accounts.Publish(t.Context(), SignedUp{}))
			assert.ElementsMatch(t, []string{"accounts", "billing"}, effects(t, pool, 2))
			assert.Len(t, column(t, pool, `select consumer from billing.inbox`), 1)
		})
	}
}

func TestServicesInOneSchemaDoNotHoldEachOthersKeys(t *testing.T) {
	t.Parallel()
	pool, ctx, key := database(t), t.Context(), service.Key("42")
	billing, crm := open(t, pool, named("billing")), open(t, pool, named("crm"))
	service.Handle(billing, func(ctx context.Context, c *Charge) error { return effect(ctx, c.ID) })
	service.Handle(crm, func(ctx context.Context, c *EndTrial) error { return effect(ctx, c.ID) })
	require.NoError(t, errors.Join(
		crm.Send(ctx, EndTrial{ID: "crm 1"}, key),
		billing.Send(ctx, Charge{ID: "billing 1"}, key),
		billing.Send(ctx, Charge{ID: "billing 2"}, key),
		// A command that any service may run is in line with those of all.
		crm.Send(ctx, Charge{ID: "anyone's"}, key),
		crm.Send(ctx, EndTrial{ID: "crm 2"}, key),
	))
	run(t, billing)
	assert.Equal(t, []string{"billing 1", "billing 2"}, effects(t, pool, 2))
	run(t, crm)
	assert.Equal(t, []string{"crm 1", "anyone's", "crm 2"}, effects(t, pool, 5)[2:])
}

func TestHeavyHoldsWhenTheSenderHasNoHandler(t *testing.T) {
	t.Parallel()
	pool, ctx := database(t), t.Context()
	api, worker := open(t, pool, named("billing")), open(t, pool, named("billing"))
	var started notes
	finish := make(chan struct{})
	defer close(finish)
	service.Handle(worker, func(context.Context, *RunInvoices) error { started.add("heavy"); <-finish; return nil }, service.Heavy())
	service.Handle(worker, func(ctx context.Context, c *Charge) error { return effect(ctx, c.ID) })
	run(t, worker)
	for _, command := range []any{RunInvoices{}, RunInvoices{}, Charge{ID: "light"}} {
		require.NoError(t, api.Send(ctx, command, service.Key("k")))
	}
	started.await(t, 2)
	assert.Equal(t, []string{"light"}, effects(t, pool, 1))
}
