package service_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/service"
	"github.com/pgmill/pgmill/transport"
)

// sessionEffect writes down the tenant of the context and that of the transaction.
func sessionEffect(ctx context.Context, what string) error {
	_, err := pgmill.Tx(ctx).Exec(ctx, `insert into effects (what) values ($1 || current_setting('app.tenant'))`, what+" "+tenantOf(ctx)+" ")
	return err
}

func TestSessionReachesEventsCommandsTimersAndEveryReplica(t *testing.T) {
	t.Parallel()
	pool := database(t)
	svc := open(t, pool, named("billing"), service.WithSession(tenants))
	var live notes
	service.On(svc, "welcome", func(ctx context.Context, _ *SignedUp) error {
		return errors.Join(sessionEffect(ctx, "event"), svc.Send(ctx, Charge{}))
	})
	service.Handle(svc, func(ctx context.Context, _ *Charge) error {
		return errors.Join(sessionEffect(ctx, "command"), svc.Send(ctx, EndTrial{}, service.After(time.Millisecond)))
	})
	service.Handle(svc, func(ctx context.Context, _ *EndTrial) error { return sessionEffect(ctx, "timer") })
	service.OnEveryReplica(svc, func(ctx context.Context, _ *SignedUp) error { live.add(tenantOf(ctx)); return nil })
	run(t, svc)

	require.NoError(t, svc.Publish(withTenant(t.Context(), "it's"), SignedUp{}))
	assert.Equal(t, []string{"event it's it's", "command it's it's", "timer it's it's"}, effects(t, pool, 3))
	require.NoError(t, svc.Publish(t.Context(), SignedUp{}))
	assert.Equal(t, []string{"event  ", "command  ", "timer  "}, effects(t, pool, 6)[3:])
	assert.Equal(t, []string{"it's", ""}, live.await(t, 2))
}

func TestBatchesNeverMixSessionsAndKeepEachKeyInOrderThroughFailures(t *testing.T) {
	t.Parallel()
	const count = 120
	pool, config := database(t), named("billing")
	config.Transport = transport.Local
	session := tenants
	var failed sync.Map
	firstTime := func(what string) bool { _, before := failed.LoadOrStore(what, true); return !before }
	session.Restore = func(ctx context.Context, values map[string]string) (context.Context, error) {
		if values["tenant"] == "2" && firstTime("restore") {
			panic("the directory is down")
		}
		return tenants.Restore(ctx, values)
	}
	svc := open(t, pool, config, service.WithSession(session))
	var sizes notes
	service.OnBatch(svc, "totals", func(ctx context.Context, events []*SignedUp) error {
		sizes.add(strconv.Itoa(len(events)))
		for _, e := range events {
			if len(events) == 1 && firstTime("alone") || e.ID[len(e.ID)-3:] == "7 1" && firstTime(e.ID) {
				return errors.New("not now")
			}
			if err := sessionEffect(ctx, e.ID); err != nil {
				return err
			}
		}
		return nil
	})

	random, want := rand.New(rand.NewPCG(1, 2)), map[byte][]string{}
	require.NoError(t, pgmill.InTx(t.Context(), pool, func(ctx context.Context, _ pgx.Tx) error {
		for i := range count {
			key, tenant := string(rune('a'+random.IntN(8))), strconv.Itoa(random.IntN(3))
			id := fmt.Sprintf("%s%03d %s", key, i, tenant)
			want[key[0]] = append(want[key[0]], id+" "+tenant+" "+tenant)
			require.NoError(t, svc.Publish(withTenant(ctx, tenant), SignedUp{ID: id}, service.Key(key)))
		}
		return nil
	}))
	run(t, svc)

	got := map[byte][]string{}
	for _, what := range effects(t, pool, count) {
		got[what[0]] = append(got[what[0]], what)
	}
	assert.Equal(t, want, got)
	assert.True(t, slices.ContainsFunc(sizes.await(t, 1), func(size string) bool { return size != "1" }), "some events came together")
}

func TestSessionBeginsInTheTransactionOfAPlainCommandHandler(t *testing.T) {
	t.Parallel()
	pool := database(t)
	svc := open(t, pool, named("billing"), service.WithSession(tenants))
	svc.Router().AddConsumerHandler("plain", contracts.Name(Charge{}), svc.Runner(), svc.Runner().Handler(func(msg *message.Message) error {
		return sessionEffect(msg.Context(), "plain")
	}))
	run(t, svc)
	_, err := service.Call[any](withTenant(t.Context(), "acme"), svc, Charge{})
	require.NoError(t, err)
	assert.Equal(t, []string{"plain acme acme"}, effects(t, pool, 1))
}
