package pgmilltest_test

import (
	"context"
	"errors"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/pgmilltest"
	"github.com/pgmill/pgmill/service"
	"github.com/pgmill/pgmill/transport"
)

// harness retries only when time is moved.
func harness(t testing.TB) *pgmilltest.Harness {
	var config transport.Config
	config.Consumer.MaxDeliveries, config.Consumer.RetryDelay, config.Intents.RetryDelay = 3, time.Hour, time.Hour
	config.Intents.MaxRetryDelay = time.Hour
	return pgmilltest.New(t, pgmilltest.Pool(t, databaseURL()), contracts, config)
}

func TestParallelTestsShareNeitherMessagesNorTablesAndLeaveNothing(t *testing.T) {
	t.Parallel()
	url := testenv.BareURL(t)
	t.Run("group", func(t *testing.T) {
		for i := range 2 {
			t.Run(strconv.Itoa(i), func(t *testing.T) {
				t.Parallel()
				pool, ctx := pgmilltest.Pool(t, url), t.Context()
				defer pool.Close()
				_, err := pool.Exec(ctx, `create table accounts (id text)`)
				require.NoError(t, err)
				h := pgmilltest.New(t, pool, contracts, transport.Config{Service: "billing", Transport: transport.AMQP})
				service.On(h.Service, "open", func(ctx context.Context, e *SignedUp) error {
					_, err := pgmill.Tx(ctx).Exec(ctx, `insert into accounts values ($1)`, e.ID)
					return err
				})
				require.NoError(t, h.Publish(ctx, SignedUp{ID: t.Name()}))
				require.NoError(t, h.RunUntilIdle())
				var ids []string
				require.NoError(t, pool.QueryRow(ctx, `select array(table accounts)`).Scan(&ids))
				assert.Equal(t, []string{t.Name()}, ids)
			})
		}
	})
	rows, _ := testenv.Connect(t, url).Query(t.Context(), `select nspname::text from pg_namespace where nspname like 'pgmill%'`)
	left, err := pgx.CollectRows(rows, pgx.RowTo[string])
	require.NoError(t, err)
	assert.Empty(t, left)
}

func TestRunUntilIdleFollowsWorkThroughEventsCommandsAndBroadcasts(t *testing.T) {
	t.Parallel()
	h := harness(t)
	var laps atomic.Int32
	service.On(h.Service, "charge", func(ctx context.Context, _ *SignedUp) error { return h.Send(ctx, Charge{}) })
	service.Handle(h.Service, func(ctx context.Context, _ *Charge) error { return h.Publish(ctx, Paid{}) })
	service.OnEveryReplica(h.Service, func(ctx context.Context, _ *Paid) error {
		if laps.Add(1) == 10 {
			return nil
		}
		return h.Publish(ctx, SignedUp{})
	})
	require.NoError(t, h.Publish(t.Context(), SignedUp{}))
	require.NoError(t, h.RunUntilIdle())
	assert.EqualValues(t, 10, laps.Load())
}

func TestAdvanceLetsThingsHappenInTheirOrder(t *testing.T) {
	t.Parallel()
	h, ctx := harness(t), t.Context()
	register(h.Service)
	require.NoError(t, errors.Join(
		h.Publish(ctx, SignedUp{ID: "pays in time"}), h.Publish(ctx, Paid{ID: "pays in time"}, service.After(13*day)),
		h.Publish(ctx, SignedUp{ID: "pays late"}), h.Publish(ctx, Paid{ID: "pays late"}, service.At(time.Now().Add(15*day))),
		h.Publish(ctx, SignedUp{ID: "signs up later"}, service.At(time.Now().Add(10*day))),
	))
	require.NoError(t, h.Advance(25*day))
	assert.Equal(t, []TrialEnded{{"pays late"}, {"signs up later"}}, pgmilltest.Published[TrialEnded](h))
}

func TestAdvanceRunsEachOccurrenceAndEachTurnOfARate(t *testing.T) {
	t.Parallel()
	h := harness(t)
	occurrences := make(chan time.Time, 10)
	var charges atomic.Int32
	service.Handle(h.Service, func(ctx context.Context, _ *RunInvoices) error {
		at, _ := intentstore.Occurrence(ctx)
		occurrences <- at
		return nil
	})
	service.Handle(h.Service, func(context.Context, *Charge) error { charges.Add(1); return nil }, service.Rate(2, time.Hour))
	h.Schedule("invoices", "0 3 * * *", RunInvoices{})
	for range 5 {
		require.NoError(t, h.Send(t.Context(), Charge{}))
	}
	require.NoError(t, h.RunUntilIdle())
	assert.EqualValues(t, 2, charges.Load())

	require.NoError(t, h.Advance(3*day))
	assert.EqualValues(t, 5, charges.Load())
	require.GreaterOrEqual(t, len(occurrences), 3)
	first := <-occurrences
	assert.Equal(t, 3, first.UTC().Hour())
	assert.Equal(t, day, (<-occurrences).Sub(first))
	assert.Equal(t, 2*day, (<-occurrences).Sub(first))
}

func failuresIn(err error) (all []pgmilltest.Failure) {
	if err != nil {
		for _, part := range err.(interface{ Unwrap() []error }).Unwrap() { //nolint:errorlint // It is a join.
			failure, _ := errors.AsType[*pgmilltest.Failure](part)
			all = append(all, *failure)
		}
	}
	return all
}

func TestFailuresNameTheMessageAndItsError(t *testing.T) {
	t.Parallel()
	h, ctx := harness(t), t.Context()
	var followed atomic.Bool
	service.On(h.Service, "welcome", func(_ context.Context, e *SignedUp) error {
		if e.ID == "bad" {
			return errRefused
		}
		followed.Store(true)
		return nil
	})
	service.Handle(h.Service, func(context.Context, *Charge) error { return errRefused })
	service.OnEveryReplica(h.Service, func(context.Context, *Paid) error { return errRefused })
	require.NoError(t, errors.Join(
		h.Publish(ctx, SignedUp{ID: "bad"}, service.ID("e"), service.Key("k")), h.Publish(ctx, SignedUp{}, service.Key("k")),
		h.Send(ctx, Charge{}, service.ID("c")), h.Publish(ctx, Paid{}, service.ID("p")), h.Publish(ctx, TrialEnded{}),
	))
	event := pgmilltest.Failure{Name: "accounts.signed-up", ID: "e", Handler: "welcome", State: pgmilltest.Retrying, Reason: "card refused"}
	command := pgmilltest.Failure{Name: "billing.charge", ID: "c", State: pgmilltest.Retrying, Reason: "card refused"}
	missed := pgmilltest.Failure{Name: "billing.paid", ID: "p", Handler: "OnEveryReplica", State: pgmilltest.Missed, Reason: "card refused"}

	err := h.RunUntilIdle()
	assert.Equal(t, []pgmilltest.Failure{event, command, missed}, failuresIn(err))
	assert.ErrorContains(t, err, `accounts.signed-up e in handler "welcome" (retrying): card refused`)
	assert.False(t, followed.Load())

	event.State, command.State = pgmilltest.Dead, pgmilltest.Kept
	assert.Equal(t, []pgmilltest.Failure{event, command}, failuresIn(h.Advance(day)))
	assert.True(t, followed.Load())
	require.NoError(t, h.RunUntilIdle())

	require.NoError(t, h.Send(ctx, EndTrial{}, service.ID("t"), service.After(day)))
	assert.ErrorContains(t, h.Advance(day), "billing.end-trial t (unhandled)")
}

func TestHarnessFailsTheTestOnAMistakeOrAHandlerThatHangs(t *testing.T) {
	t.Parallel()
	assert.Contains(t, fatal(t, func(t testing.TB) {
		h := harness(t)
		h.Schedule("invoices", "at night", RunInvoices{})
		_ = h.RunUntilIdle()
	}), `Schedule("invoices")`)

	finish := make(chan struct{})
	defer close(finish)
	assert.Contains(t, fatal(t, func(t testing.TB) {
		h := harness(t)
		service.Handle(h.Service, func(context.Context, *Charge) error { <-finish; return nil })
		assert.NoError(t, h.RunUntilIdle())
		assert.NoError(t, h.Send(t.Context(), Charge{}))
		h.Patience = 200 * time.Millisecond
		_ = h.RunUntilIdle()
	}), "still busy after 200ms, with: billing.charge")
}

func TestAwaitingAResultStartsTheService(t *testing.T) {
	t.Parallel()
	h := harness(t)
	service.HandleCall(h.Service, func(_ context.Context, c *Charge) (string, error) { return "paid " + c.ID, nil })
	ctx, cancel := context.WithTimeout(t.Context(), h.Patience)
	defer cancel()
	result, err := service.Call[string](ctx, h.Service, Charge{ID: "a"})
	require.NoError(t, err)
	assert.Equal(t, "paid a", result)
}
