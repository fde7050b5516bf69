package pgmilltest_test

import (
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/envelopemarshal"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/pgmilltest"
	"github.com/pgmill/pgmill/service"
	"github.com/pgmill/pgmill/transport"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// databaseURL is one database, which all tests share as a user's would.
var databaseURL = sync.OnceValue(testenv.ExampleURL)

type (
	SignedUp    struct{ ID string }
	Paid        struct{ ID string }
	TrialEnded  struct{ ID string }
	EndTrial    struct{ ID string }
	Charge      struct{ ID string }
	RunInvoices struct{}
)

var contracts = envelopemarshal.MustNew(
	envelopemarshal.Derived[SignedUp]("accounts"),
	envelopemarshal.Derived[Paid]("billing"),
	envelopemarshal.Derived[TrialEnded]("billing"),
	envelopemarshal.Derived[EndTrial]("billing"),
	envelopemarshal.Derived[Charge]("billing"),
	envelopemarshal.Derived[RunInvoices]("billing"),
)

const day = 24 * time.Hour

var errRefused = errors.New("card refused")

func register(svc *service.Service) {
	service.On(svc, "start-trial", func(ctx context.Context, e *SignedUp) error {
		return svc.Send(ctx, EndTrial{ID: e.ID}, service.After(14*day), service.ID("trial:"+e.ID))
	})
	service.On(svc, "keep-account", func(ctx context.Context, e *Paid) error {
		return svc.Cancel(ctx, "trial:"+e.ID)
	})
	service.Handle(svc, func(ctx context.Context, c *EndTrial) error {
		return svc.Publish(ctx, TrialEnded{ID: c.ID})
	})
}

func TestSigningUpStartsATrial(t *testing.T) {
	rec := pgmilltest.NewRecorder(t, contracts)
	register(rec.Service)

	require.NoError(t, rec.Deliver(t.Context(), SignedUp{ID: "ada"}))

	timers := pgmilltest.Scheduled[EndTrial](rec)
	require.Len(t, timers, 1)
	assert.Equal(t, "trial:ada", timers[0].ID)
	assert.WithinDuration(t, time.Now().Add(14*day), timers[0].Due, time.Minute)
}

func TestTrialEndsAfterTwoWeeks(t *testing.T) {
	t.Parallel()
	pool := pgmilltest.Pool(t, databaseURL())
	h := pgmilltest.New(t, pool, contracts, transport.Config{Service: "billing"})
	register(h.Service)

	require.NoError(t, h.Publish(t.Context(), SignedUp{ID: "ada"}))
	require.NoError(t, h.Advance(13*day))
	assert.Empty(t, pgmilltest.Published[TrialEnded](h))

	require.NoError(t, h.Advance(day))
	assert.Equal(t, []TrialEnded{{ID: "ada"}}, pgmilltest.Published[TrialEnded](h))
}
