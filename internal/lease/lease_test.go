package lease_test

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/stretchr/testify/assert"

	"github.com/pgmill/pgmill/internal/lease"
)

const duration = 30 * time.Second

// keep keeps leases "a" and "b" for ten durations of a fake clock, and returns
// when each was lost.
func keep(t *testing.T, renew func(context.Context, []string) (renewed, lost []string, err error)) map[string]time.Duration {
	lostAt := map[string]time.Duration{}
	synctest.Test(t, func(t *testing.T) {
		began := time.Now()
		k := lease.Keeper[string]{Duration: duration, Renew: renew, Logger: watermill.NopLogger{}, Lost: func(l string) {
			assert.NotContains(t, lostAt, l)
			lostAt[l] = time.Since(began)
		}}
		k.Add("a", began)
		k.Add("b", began)
		ctx, cancel := context.WithTimeout(t.Context(), 10*duration)
		defer cancel()
		k.Run(ctx)
		for _, l := range []string{"a", "b"} {
			assert.Equal(t, lostAt[l] == 0, k.Valid(l))
		}
	})
	return lostAt
}

func TestTakenLeaseIsLostAtItsRenewalAndTheOthersLast(t *testing.T) {
	t.Parallel()
	lostAt := keep(t, func(_ context.Context, leases []string) (renewed, lost []string, err error) {
		return slices.DeleteFunc(leases, func(l string) bool { return l == "b" }), []string{"b"}, nil
	})
	assert.Len(t, lostAt, 1)
	assert.InDelta(t, duration/3, lostAt["b"], float64(duration/10))
}

func TestLeaseIsGivenUpInTimeWhileRenewalsHang(t *testing.T) {
	t.Parallel()
	lostAt := keep(t, func(ctx context.Context, _ []string) (renewed, lost []string, err error) {
		<-ctx.Done()
		return nil, nil, ctx.Err()
	})
	assert.Len(t, lostAt, 2)
	assert.LessOrEqual(t, lostAt["a"], duration)
}

func TestOneHungRenewalLosesNothing(t *testing.T) {
	t.Parallel()
	calls := 0
	assert.Empty(t, keep(t, func(ctx context.Context, leases []string) (renewed, lost []string, err error) {
		if calls++; calls == 1 {
			<-ctx.Done()
		}
		return leases, nil, ctx.Err()
	}))
}
