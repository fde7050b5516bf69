package service_test

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/service"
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
