package main

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/_examples/shop/contracts"
	"github.com/pgmill/pgmill/_examples/shop/payments"
	"github.com/pgmill/pgmill/_examples/shop/provider"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/pgmilltest"
	"github.com/pgmill/pgmill/transport"
)

func TestOrderThatTimedOutCostsNothingWheneverItsChargeRuns(t *testing.T) {
	t.Parallel()
	pool := pgmilltest.Pool(t, testenv.BareURL(t))
	_, err := pool.Exec(t.Context(), payments.Tables+provider.Tables)
	require.NoError(t, err)
	cards, err := provider.Open(t.Context(), pool.Config())
	require.NoError(t, err)
	t.Cleanup(cards.Close)
	h := pgmilltest.New(t, pool, contracts.All, transport.Config{Service: "payments"})
	payments.Register(h.Service, cards)

	// taken waits out the provider's failures, and returns what it then holds.
	taken := func() (cents int) {
		require.NoError(t, h.Advance(time.Hour))
		require.NoError(t, pool.QueryRow(t.Context(), `select coalesce(sum(cents), 0) from provider.charges`).Scan(&cents))
		return cents
	}
	before, after := contracts.Order{OrderID: "charged-before"}, contracts.Order{OrderID: "charged-after"}
	require.NoError(t, h.Publish(t.Context(), contracts.OrderPlaced{Order: before, Card: provider.GoodCard, Cents: 290}))
	require.NoError(t, h.Publish(t.Context(), contracts.StockReserved{Order: before}))
	require.Equal(t, 290, taken())

	for _, order := range []contracts.Order{before, after} {
		require.NoError(t, h.Publish(t.Context(), contracts.OrderCancelled{Order: order, Cause: contracts.Unpaid}))
	}
	assert.Zero(t, taken())

	require.NoError(t, h.Send(t.Context(), contracts.ChargeCard{Order: after, Card: provider.GoodCard, Cents: 190}))
	assert.Zero(t, taken())
	assert.Equal(t, []contracts.PaymentCaptured{{Order: before}}, pgmilltest.Published[contracts.PaymentCaptured](h))
}
