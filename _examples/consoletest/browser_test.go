package consoletest

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/testenv"
)

// browser is a tab of headless Chromium. Its methods take CSS selectors.
type browser struct {
	t   *testing.T
	ctx context.Context
}

func browse(t *testing.T) browser {
	path, err := testenv.Chromium(t.Context())
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(context.Background(), 8*time.Minute)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewExecAllocator(ctx, append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.ExecPath(path), chromedp.DisableGPU, chromedp.WindowSize(1280, 900), chromedp.WSURLReadTimeout(time.Minute),
		chromedp.Flag("disable-quic", true), chromedp.Flag("disable-component-update", true))...)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewContext(ctx)
	t.Cleanup(cancel)
	return browser{t, ctx}
}

func (b browser) do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	require.NoError(b.t, chromedp.Do(b.ctx, steps...))
}

func (b browser) open(url string) { b.do(chromedp.Navigate(url)) }

func (b browser) press(keys string) { b.do(chromedp.KeyEvent(keys)) }

func evaluate[T any](b browser, format string, args ...any) T {
	b.t.Helper()
	value, err := chromedp.Run(b.ctx, chromedp.Evaluate[T](fmt.Sprintf(format, args...)))
	require.NoError(b.t, err)
	return value
}

// until waits for an expression to be true in a page that has loaded. Asking fails
// while one page gives way to the next, and is then repeated.
func (b browser) until(format string, args ...any) {
	b.t.Helper()
	condition := fmt.Sprintf(format, args...)
	testenv.Eventually(b.t, condition, func() bool {
		is, err := chromedp.Run(b.ctx, chromedp.Evaluate[bool](`document.readyState === "complete" && !document.querySelector(".busy") && Boolean(`+condition+`)`))
		return err == nil && is
	})
}

// find is an expression for the first visible match that has some text.
func find(selector, text string) string {
	return fmt.Sprintf(`[...document.querySelectorAll(%q)].find((e) => e.checkVisibility() && e.innerText.includes(%q))`, selector, text)
}

func (b browser) sees(selector string, texts ...string) {
	b.t.Helper()
	for _, text := range texts {
		b.until("%s", find(selector, text))
	}
}

// click finds and clicks in one step, since a live page may replace an element at any time.
func (b browser) click(selector, text string) {
	b.t.Helper()
	b.sees(selector, text)
	evaluate[bool](b, `(%s.click(), true)`, find(selector, text))
}

func (b browser) count(selector string) int {
	return evaluate[int](b, `document.querySelectorAll(%q).length`, selector)
}

// row selects within the table row that links to a place.
func row(place, selector string) string {
	return `tr:has(th a[href*="place=` + place + `&"]) ` + selector
}
