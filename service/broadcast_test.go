package service_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/service"
	"github.com/pgmill/pgmill/transport"
)

func TestOnEveryReplicaHearsAnotherServiceOnceOnEachReplica(t *testing.T) {
	t.Parallel()
	pool, ctx := database(t), t.Context()
	var heard [3]notes
	for i, name := range []string{"billing", "billing", "crm"} {
		svc := open(t, pool, named(name))
		service.OnEveryReplica(svc, func(_ context.Context, e *SignedUp) error {
			if e.ID == "bad" {
				return errors.New("no")
			}
			heard[i].add(e.ID)
			return nil
		})
		service.OnEveryReplica(svc, func(_ context.Context, e *TrialEnded) error { heard[i].add(e.ID); return nil })
		service.OnMissed(svc, func(context.Context) { heard[i].add("missed") })
		run(t, svc)
	}
	accounts := open(t, pool, named("accounts"))
	run(t, accounts)
	for _, event := range []any{SignedUp{ID: "1"}, TrialEnded{ID: "2"}, SignedUp{ID: "bad"}, SignedUp{ID: "3"}} {
		require.NoError(t, accounts.Publish(ctx, event, service.Key("k")))
	}
	for i := range heard {
		assert.Equal(t, []string{"1", "2", "missed", "3"}, heard[i].await(t, 4))
	}
}

func TestBroadcastFeedsSubscriptionsThatComeAndGo(t *testing.T) {
	t.Parallel()
	svc := open(t, database(t), named("billing"))
	topic := service.Broadcast[SignedUp](svc)
	run(t, svc)
	messages, err := svc.Broadcasts().Subscribe(t.Context(), topic)
	require.NoError(t, err)
	require.NoError(t, svc.Publish(t.Context(), SignedUp{ID: "a"}))

	var event SignedUp
	require.NoError(t, contracts.Unmarshal(<-messages, &event))
	assert.Equal(t, "a", event.ID)
}

func TestRemovingOnEveryReplicaMakesNoDeadLetters(t *testing.T) {
	t.Parallel()
	pool, config := database(t), named("billing")
	config.Transport, config.Consumer.RetireAfter = transport.Local, 2*time.Second
	before, after := open(t, pool, config), open(t, pool, config)
	service.OnEveryReplica(before, nothing[SignedUp])
	require.NoError(t, run(t, before)())

	service.On(after, "welcome", func(ctx context.Context, e *SignedUp) error { return effect(ctx, e.ID) })
	for _, id := range []string{"1", "2"} {
		require.NoError(t, after.Publish(t.Context(), SignedUp{ID: id}, service.Key("k")))
	}
	run(t, after)
	assert.Equal(t, []string{"1", "2"}, effects(t, pool, 2))
	assert.Empty(t, column(t, pool, `select topic from pgmill.queue_archive`))
}
