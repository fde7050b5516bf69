package consoletest

import (
	"context"
	"flag"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/admin"
	"github.com/pgmill/pgmill/service"
	"github.com/pgmill/pgmill/transport"
)

// haveABadDay leaves entries in nearly every state.
func (s *shop) haveABadDay() {
	ctx := s.t.Context()
	_, stop := s.start("analytics", transport.ConsumerConfig{}, func(svc *service.Service) {
		service.On(svc, "daily-sales", func(context.Context, *PaymentCaptured) error { return nil })
	})
	stop()
	s.order(10401, 10412, "billing", "card gateway answered 503 Service Unavailable after 2104 ms")
	s.order(10413, 10415, "shipping", "warehouse API: context deadline exceeded")
	s.order(10416, 10420, "", "")
	require.NoError(s.t, s.billing.Publish(ctx, OrderAmended{"ord-10413"}, service.Key("ord-10413")))
	require.NoError(s.t, s.billing.Send(ctx, SendReceipt{"ord-10416"}, service.Key("ord-10416")))
	for i, account := range []string{"acme", "globex", "initech"} {
		require.NoError(s.t, s.billing.Send(ctx, EndTrial{account}, service.ID("trial:"+account), service.After(time.Duration(5+i*i*80)*time.Hour)))
	}
	s.await(13, admin.Filter{}, admin.Dead, admin.Kept)
	s.await(3, admin.Filter{}, admin.Retrying)
	s.await(4, admin.Filter{Place: "shipping"}, admin.Blocked)
	s.await(8, admin.Filter{Place: "analytics"}, admin.Ready)
	s.await(8, admin.Filter{}, admin.Ready, admin.Running)
}

func (s *shop) pageOf(f admin.Filter, state admin.State) string {
	f.States = []admin.State{state}
	page, err := s.admin.List(s.t.Context(), f)
	require.NoError(s.t, err)
	require.NotEmpty(s.t, page.Entries)
	return "message?ref=" + url.QueryEscape(page.Entries[0].Ref)
}

// lookAtEveryPage does so in light on a desk, and in dark on a phone.
func lookAtEveryPage(b browser, s *shop, home string) {
	t := b.t
	defer b.look("light", 1280)
	for name, page := range map[string]string{
		"overview": "", "messages": "messages", "nothing-found": "messages?q=ord-999", "failures": "failures",
		"timers": "timers", "services": "services", "replay": "replay?service=shipping&schema=pgmill",
		"dead-letter": s.pageOf(admin.Filter{}, admin.Dead), "blocked": s.pageOf(admin.Filter{Place: "shipping"}, admin.Blocked),
		"question": "confirm?do=discard&state=dead&service=billing",
	} {
		b.open(home + page)
		require.Zero(t, b.count("#trouble, .note.warn:not([hidden])"), name)
		backgrounds := map[string]bool{}
		for scheme, width := range map[string]int64{"light": 1280, "dark": 375} {
			b.look(scheme, width)
			assert.True(t, evaluate[bool](b, `document.documentElement.scrollWidth <= %d`, width), "%s is wider than %d", name, width)
			backgrounds[evaluate[string](b, `getComputedStyle(document.documentElement).backgroundColor`)] = true
			b.photograph(fmt.Sprint(name, "-", scheme))
		}
		assert.Len(t, backgrounds, 2, name)
	}
}

func (b browser) look(scheme string, width int64) {
	_, err := chromedp.Call(b.ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
		Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: scheme}},
	})
	require.NoError(b.t, err)
	b.do(chromedp.EmulateViewport(width, 700))
}

// photograph costs time, so it does nothing unless go test -artifacts keeps the pictures.
func (b browser) photograph(name string) {
	if flag.Lookup("test.artifacts").Value.String() != "true" {
		return
	}
	picture, err := chromedp.Run(b.ctx, chromedp.FullScreenshot(100))
	require.NoError(b.t, err)
	require.NoError(b.t, os.WriteFile(filepath.Join(b.t.ArtifactDir(), name+".png"), picture, 0o644))
}
