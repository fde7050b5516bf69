package pgmilltest_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/pgmilltest"
	"github.com/pgmill/pgmill/service"
)

func TestRecorderKeepsWhatWasPublishedSentScheduledAndCancelled(t *testing.T) {
	t.Parallel()
	rec, ctx, due := pgmilltest.NewRecorder(t, contracts), t.Context(), time.Date(2100, 1, 1, 0, 0, 0, 5, time.UTC)
	require.NoError(t, errors.Join(
		rec.Publish(ctx, Paid{ID: "a"}), rec.Publish(ctx, &Paid{ID: "b"}), rec.Publish(ctx, SignedUp{}),
		rec.Send(ctx, Charge{ID: "c"}),
		rec.Send(ctx, Charge{ID: "d"}, service.At(due), service.ID("later")),
		rec.Cancel(ctx, "later"),
	))
	assert.Equal(t, []Paid{{"a"}, {"b"}}, pgmilltest.Published[Paid](rec))
	assert.Equal(t, []Charge{{"c"}}, pgmilltest.Sent[Charge](rec))
	assert.Equal(t, []pgmilltest.Timer[Charge]{{ID: "later", Due: due, Value: Charge{"d"}}}, pgmilltest.Scheduled[Charge](rec))
	assert.Equal(t, []string{"later"}, rec.Cancelled())

	rec.Reset()
	assert.Empty(t, pgmilltest.Published[Paid](rec))
	assert.ErrorIs(t, rec.Run(ctx), pgmill.ErrConfig)
	assert.NoError(t, rec.Close())
}

func TestDeliverForgetsWhatAFailedHandlerDid(t *testing.T) {
	t.Parallel()
	rec := pgmilltest.NewRecorder(t, contracts)
	service.On(rec.Service, "fails", func(ctx context.Context, _ *SignedUp) error {
		return errors.Join(rec.Send(ctx, Charge{ID: "rolled back"}), errRefused)
	})
	service.OnBatch(rec.Service, "works", func(ctx context.Context, events []*SignedUp) error {
		return rec.Send(ctx, Charge{ID: events[0].ID})
	})
	service.HandleCall(rec.Service, func(context.Context, *Charge) (int, error) { return 1, nil })

	err := rec.Deliver(t.Context(), &SignedUp{ID: "ada"})
	require.ErrorIs(t, err, errRefused)
	assert.ErrorContains(t, err, `accounts.signed-up in handler "fails"`)
	assert.Equal(t, []Charge{{"ada"}}, pgmilltest.Sent[Charge](rec))
	assert.NoError(t, rec.Deliver(t.Context(), Charge{}))
}

// doomed is a test that is expected to end with Fatal.
type doomed struct {
	testing.TB
	reason string
}

func (d *doomed) Fatalf(format string, args ...any) {
	d.reason = fmt.Sprintf(format, args...)
	runtime.Goexit()
}

func fatal(t *testing.T, test func(testing.TB)) string {
	d, done := &doomed{TB: t}, make(chan struct{})
	go func() {
		defer close(done)
		test(d)
	}()
	<-done
	return d.reason
}

func TestRecorderFailsATestThatCouldOnlyPassByMistake(t *testing.T) {
	t.Parallel()
	type stranger struct{}
	assert.Contains(t, fatal(t, func(t testing.TB) { pgmilltest.Sent[stranger](pgmilltest.NewRecorder(t, contracts)) }), "unknown contract")
	assert.Contains(t, fatal(t, func(t testing.TB) { _ = pgmilltest.NewRecorder(t, contracts).Deliver(t.Context(), Paid{}) }), "no handler of billing.paid")
}
