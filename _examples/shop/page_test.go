package main

import (
	"context"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/admin"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/transport"
)

// browse opens a page in headless Chromium. chromedp turns the sandbox off only under root.
func browse(t *testing.T, url string) context.Context {
	path, err := testenv.Chromium(t.Context())
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(context.Background(), 4*time.Minute)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewExecAllocator(ctx, append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.ExecPath(path), chromedp.DisableGPU, chromedp.WindowSize(1100, 900),
		chromedp.Flag("disable-quic", true), chromedp.Flag("disable-component-update", true))...)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewContext(ctx)
	t.Cleanup(cancel)
	require.NoError(t, chromedp.Do(ctx, chromedp.Navigate(url)))
	return ctx
}

func request(t *testing.T, method, url, body string) (status int, answer string) {
	t.Helper()
	r, err := http.NewRequestWithContext(t.Context(), method, url, strings.NewReader(body))
	require.NoError(t, err)
	r.Close = true
	response, err := http.DefaultClient.Do(r)
	require.NoError(t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	return response.StatusCode, string(text)
}

func TestPageFollowsOrdersLive(t *testing.T) {
	t.Parallel()
	shop, _ := open(t, transport.PGMQQueue)
	ctx := browse(t, shop.URL())
	textOf := func(selector string) string {
		text, err := chromedp.Run(ctx, chromedp.TextContent(chromedp.CSS(selector)))
		require.NoError(t, err)
		return text
	}
	await := func(selector string, texts ...string) {
		for _, text := range texts {
			testenv.Eventually(t, selector+" to show "+text, func() bool { return strings.Contains(textOf(selector), text) })
		}
	}
	order := func(name, card, sku, quantity string) {
		require.NoError(t, chromedp.Do(ctx,
			chromedp.WaitEnabled(chromedp.CSS("button")),
			chromedp.Reset(chromedp.CSS("form")),
			chromedp.SetValue(chromedp.CSS("[name="+sku+"]"), quantity),
			chromedp.SendKeys(chromedp.CSS("[name=customer]"), name),
			chromedp.SetValue(chromedp.CSS("[name=card]"), card),
			chromedp.Click(chromedp.CSS("button"))))
	}
	await("#feed", "live")

	order("Empty basket", "card-good", "rye", "0")
	await("#problem", "the basket is empty")

	order("Short of stock", "card-good", "millstone", "11")
	await(".order", "Short of stock", "not enough in stock", "fulfilment.stock-short", "storefront.order-cancelled")

	order("Declined card", "card-declined", "spelt", "1")
	await(".order", "Declined card", "the card was declined", "payments.payment-declined", "storefront.order-cancelled")

	// While the provider refuses the shop, an order's charge is kept for an operator.
	toggleSuspension := func() {
		require.NoError(t, chromedp.Do(ctx, chromedp.Click(chromedp.CSS("#suspended")), chromedp.WaitEnabled(chromedp.CSS("#suspended"))))
	}
	apply := func(verb admin.Verb, state admin.State) {
		testenv.Eventually(t, "a command that is "+string(state), func() bool {
			result, err := shop.Admin.Apply(t.Context(), verb, admin.Filter{Store: admin.Intents, States: []admin.State{state}}, nil)
			require.NoError(t, err)
			return result.Changed == 1
		})
	}
	toggleSuspension()
	order("Stuck and mended", "card-good", "oats", "1")
	await(".order", "Stuck and mended", "stock-reserved")
	inspect, err := chromedp.Run(ctx, chromedp.Evaluate[string](`document.querySelector(".inspect").href`))
	require.NoError(t, err)
	testenv.Eventually(t, "the console to say why the order is stuck", func() bool {
		_, page := request(t, http.MethodGet, inspect, "")
		return strings.Contains(page, "has suspended the shop")
	})
	toggleSuspension()
	apply(admin.Retry, admin.Kept)
	await(".order", "On its way as shipment")

	order("Never paid", "card-unapproved", "wheat", "1")
	await(".order", "Never paid", "stock-reserved")
	apply(admin.RunNow, admin.Scheduled)
	await(".order", "did not arrive in time", "storefront.order-cancelled")

	const markup = `<img src=x> & "</h3>" '); --`
	order(markup, "card-good", "rye", "2")
	await(".order", "On its way as shipment", "€5.80")
	// Only the broadcast can fill this list.
	await(".order .events", "order-placed", "stock-reserved", "payment-captured", "order-confirmed", "shipment-booked")
	assert.Equal(t, markup, textOf(".order .customer"))
	counts, err := chromedp.Run(ctx, chromedp.Evaluate[[]int](
		`["img", ".order", ".order:first-child .done", ".failed"].map((s) => document.querySelectorAll(s).length)`))
	require.NoError(t, err)
	assert.Equal(t, []int{0, 5, 5, 3}, counts)

	// go test -artifacts keeps the picture.
	picture, err := chromedp.Run(ctx, chromedp.FullScreenshot(100))
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(t.ArtifactDir(), "page.png"), picture, 0o644))
}

func TestStorefrontRefusesBadOrdersAndTakesARepeatOnce(t *testing.T) {
	t.Parallel()
	shop, _ := open(t, transport.Local)
	const good = `{"customer": "A", "card": "card-good", "lines": [{"sku": "rye", "quantity": 1}]}`
	with := func(old, replacement string) string { return strings.Replace(good, old, replacement, 1) }
	for _, c := range []struct {
		id, body string
		status   int
		answer   string
	}{
		{"a", good, http.StatusAccepted, ""},
		{"a", good, http.StatusAccepted, ""},
		{"a", with("rye", "oats"), http.StatusConflict, "another order"},
		{"B%00", good, http.StatusBadRequest, "the id"},
		{"b", "{", http.StatusBadRequest, "unreadable"},
		{"b", with("A", strings.Repeat("A", 20_000)), http.StatusBadRequest, "too large"},
		{"b", with("A", `A\u0000`), http.StatusBadRequest, "the name"},
		{"b", with("card-good", ""), http.StatusBadRequest, "the card"},
		{"b", with("rye", "gold"), http.StatusBadRequest, "no product"},
		{"b", with("1", "-1"), http.StatusBadRequest, "quantity"},
		{"b", with("}]", `}, {"sku": "rye", "quantity": 1}]`), http.StatusBadRequest, "twice"},
	} {
		status, answer := request(t, http.MethodPut, shop.URL()+"/orders/"+c.id, c.body)
		assert.Equal(t, c.status, status, answer)
		assert.Contains(t, answer, c.answer)
	}

	var orders, events int
	testenv.Eventually(t, "the order to ship", func() bool {
		require.NoError(t, shop.Pool.QueryRow(t.Context(), `
			select count(shipment), (select count(*) from pgmill.inbox where consumer = 'fulfilment.reserve')
			from storefront.orders`).Scan(&orders, &events))
		return orders > 0
	})
	assert.Equal(t, []int{1, 1}, []int{orders, events})
}
