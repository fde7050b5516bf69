package storefront

import (
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/_examples/shop/contracts"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/pgmilltest"
	"github.com/pgmill/pgmill/transport"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestOnlyTheUnpaidOrderIsCancelledAfterFifteenMinutes(t *testing.T) {
	t.Parallel()
	pool := pgmilltest.Pool(t, testenv.BareURL(t))
	_, err := pool.Exec(t.Context(), Tables)
	require.NoError(t, err)
	h := pgmilltest.New(t, pool, contracts.All, transport.Config{Service: "storefront"})
	Register(h.Service, pool, http.NewServeMux())

	basket := Basket{Customer: "Ada", Card: "card", Lines: []contracts.Line{{SKU: "rye", Quantity: 1}}}
	for _, id := range []string{"paid", "unpaid"} {
		require.NoError(t, storefront{h.Service, pool}.place(t.Context(), id, basket))
	}
	require.NoError(t, h.Publish(t.Context(), contracts.PaymentCaptured{Order: contracts.Order{OrderID: "paid"}}))
	require.NoError(t, h.Advance(10*time.Minute))
	assert.Empty(t, pgmilltest.Published[contracts.OrderCancelled](h))

	require.NoError(t, h.Advance(5*time.Minute))
	want := contracts.OrderCancelled{Order: contracts.Order{OrderID: "unpaid"}, Cause: contracts.Unpaid}
	assert.Equal(t, []contracts.OrderCancelled{want}, pgmilltest.Published[contracts.OrderCancelled](h))
}
