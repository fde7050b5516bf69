package consoletest

import (
	"net/url"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/admin"
	"github.com/pgmill/pgmill/console"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/service"
)

// The steps share a shop and a browser, which take longer to start than the steps take.
func TestOperatorMendsABadDay(t *testing.T) {
	s := openShop(t)
	s.haveABadDay()
	home := serve(t, s.admin, console.Write)
	tab := browse(t)
	step := func(name string, run func(t *testing.T, b browser)) {
		t.Run(name, func(t *testing.T) {
			b := browser{t, tab.ctx}
			defer func() {
				if t.Failed() {
					t.Log(evaluate[string](b, `location + "\n" + document.body.innerText`))
				}
			}()
			run(t, b)
		})
	}

	step("every page fits a desk and a phone", func(t *testing.T, b browser) { lookAtEveryPage(b, s, home) })

	step("a reader sees why but has no buttons", func(t *testing.T, b browser) {
		b.open(serve(t, s.admin, console.Read) + s.pageOf(admin.Filter{}, admin.Dead))
		b.sees("#why", "card gateway answered 503")
		b.sees(".user", "read-only")
		assert.Zero(t, b.count("main .button"))
		assert.Equal(t, 403, evaluate[int](b, `{ const r = new XMLHttpRequest(); r.open("POST", "change?do=retry", false); r.send(); r.status }`))
		assert.Equal(t, 12, s.count(admin.Filter{}, admin.Dead))
	})

	step("sees what blocks an order", func(t *testing.T, b browser) {
		b.open(home)
		b.sees("#problems", `Queue "shipping" is retrying 3 messages`, `Queue "billing" has 12 dead letters`, "no replica is running")
		b.open(home + "messages?q=ord-10413")
		b.click("#messages a", "ordering.order-amended")
		b.sees("#blocker", "retrying", "warehouse API: context deadline exceeded")
	})

	step("finds a stuck order by its id, sees why, and retries its group, by keyboard", func(t *testing.T, b browser) {
		b.open(home + "timers")
		b.press("/" + kb.Backspace + "ord-10407" + kb.Enter) // chromedp types a key even if the page has taken it.
		b.sees("#total", "1 message")
		b.press("j" + kb.Enter)
		b.sees("#why", "after 2 failed attempts", "order ord-10407: card gateway answered 503")
		b.sees("#payload", `"ledgerEntry": 9007199254740993`)
		b.sees("#story", "Applied by reserve-stock")

		s.mended.Store(true)
		b.press("gf")
		b.sees(".group", "card gateway answered #")
		b.press("j" + kb.Tab + kb.Tab + kb.Enter)
		b.sees("dialog", "Retry 12 messages?")
		b.photograph("dialog")
		b.press(kb.Tab + kb.Enter)
		b.sees("#notice", "Retried 12 messages.")
		testenv.Eventually(t, "all orders to be charged", func() bool { return len(s.chargedOrders()) == 20 })
		assert.Contains(t, s.chargedOrders(), "ord-10407")
		assert.Equal(t, 4, s.count(admin.Filter{}, admin.Retrying, admin.Kept), "the other groups are left alone")
	})

	step("cancels a timer", func(t *testing.T, b browser) {
		b.open(home + "timers")
		const cancel = `#timers a[aria-label="Cancel billing/trial:globex"]`
		b.click(cancel, "")
		b.sees("dialog", "Cancel 1 message?", "trial:globex")
		b.press(kb.Enter)
		b.until(`!document.querySelector("dialog").open`)
		require.Equal(t, 3, s.count(admin.Filter{}, admin.Scheduled), "Enter alone goes back")
		b.click(cancel, "")
		b.click("#yes", "")
		b.sees("#notice", "Cancelled 1 message.")
		assert.Equal(t, 2, s.count(admin.Filter{}, admin.Scheduled))
		assert.Zero(t, s.count(admin.Filter{MessageID: "trial:globex"}))
	})

	step("runs only the ticked messages", func(t *testing.T, b browser) {
		b.open(home + "messages?state=retrying")
		b.click("#messages [type=checkbox]", "")
		b.click("summary", "Filters")
		b.photograph("ticked")
		b.click(".ticked button", "Run now")
		b.click("#yes", "Run 1 message now")
		b.sees("#notice", "Made 1 message due now.")
		s.await(2, admin.Filter{}, admin.Retrying)
	})

	step("pauses and resumes a queue", func(t *testing.T, b browser) {
		b.open(home)
		b.click(row("billing", "button"), "Pause")
		b.sees("#problems", `Queue "billing" is paused`, "By on-call")
		b.photograph("paused")
		s.order(20001, 20002, "", "")
		// Shipping has had them, so billing had its chance. The page shows them without a reload.
		s.await(2, admin.Filter{Place: "shipping", Payload: "ord-2000", Topic: "ordering.order-placed"}, admin.Done)
		b.sees(row("billing", ".count.ready"), "2")
		assert.NotContains(t, s.chargedOrders(), "ord-20001")

		b.click("#problems button", "Resume")
		b.sees("#notice", "Resumed queue")
		testenv.Eventually(t, "the orders to be charged", func() bool { return len(s.chargedOrders()) == 22 })
	})

	step("hostile text stays text", func(t *testing.T, b browser) {
		const markup = `"'></title></pre><img src=x onerror=alert(1)><script>alert(1)</script>{{.}}`
		s.mended.Store(false)
		order := OrderPlaced{OrderID: "x", Customer: markup, Trouble: "billing", Error: markup + "\u202e"}
		require.NoError(t, s.billing.Publish(t.Context(), order, service.Key(markup), service.ID(markup)))
		require.NoError(t, s.billing.Send(t.Context(), EndTrial{}, service.ID(markup), service.After(time.Hour)))
		_, err := s.pool.Exec(t.Context(), `select pgmq.send('analytics', to_jsonb($1::text), jsonb_build_object('name', $1::text, $1::text, $1::text))`, markup)
		require.NoError(t, err)
		require.NoError(t, s.admin.Pause(t.Context(), admin.Pause{Kind: admin.PauseQueue, Name: "analytics", By: markup}))
		s.await(1, admin.Filter{}, admin.Dead)

		search := url.QueryEscape(markup)
		for _, page := range []string{
			"", "messages?q=" + search, "timers", s.pageOf(admin.Filter{Topic: markup}, admin.Ready), "confirm?do=discard&key=" + search, s.pageOf(admin.Filter{}, admin.Dead),
		} {
			b.open(home + page)
			b.sees("main", markup)
			assert.Equal(t, 2, b.count("img, script"), "%s has only the logo and its own script", page)
		}
		b.sees("#why", `{{.}}\u202e`)
		b.open(home + "failures")
		b.sees(".group", "<img src=x onerror=")
		b.click(".group.dead .button", "Discard all")
		b.click("#yes", "")
		b.sees("#notice", "Discarded 1 message.")
		assert.Zero(t, s.count(admin.Filter{}, admin.Dead))

		ran := evaluate[bool](b, `try { const s = document.createElement("script"); s.append("window.ran = true"); document.body.append(s) } catch {}; window.ran === true`)
		assert.False(t, ran, "the policy stops a script that got in anyway")
	})

	step("outlasts the database", func(t *testing.T, b browser) {
		proxy, err := testenv.StartProxy(s.database)
		require.NoError(t, err)
		t.Cleanup(func() { proxy.Close() })
		a, err := admin.New(t.Context(), testenv.Connect(t, proxy.URL()), admin.Config{})
		require.NoError(t, err)
		b.open(serve(t, a, console.Write))
		proxy.Cut()
		b.sees("#stale", "The database does not answer.")
		b.sees("#places", "shipping")
		b.photograph("stale")
		b.do(chromedp.Reload())
		b.sees("#trouble", "The database does not answer")
		b.photograph("down")
		proxy.Resume()
		b.sees("#places", "shipping")
	})
}
