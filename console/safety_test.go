package console

import (
	"net/http"
	"net/http/httptest"
	"net/url"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/admin"
	"github.com/pgmill/pgmill/internal/testenv"
)

var (
	everyPage   = []string{"", "messages", "message?ref=orders/1", "failures", "timers", "services"}
	everyChange = []string{"retry", "run-now", "cancel", "discard", "pause", "resume", "run-schedule", "remove-destination", "release-queue", "replay"}
)

const discardAll = "change?do=discard&confirmed=yes"

func TestThereIsNoOpenDefault(t *testing.T) {
	s := newSite(t)
	_, err := New(s.admin, Config{})
	assert.ErrorIs(t, err, pgmill.ErrConfig)
	assert.ErrorContains(t, err, "Authorize")

	s.bury(1, 1, "declined")
	for _, s.access = range []Access{None, -1, Write + 1} {
		for _, page := range append(everyPage, "payload?ref=orders/1", "console.js", "confirm?do=retry") {
			assert.NotContains(t, s.expect(http.StatusForbidden, "GET", page), "orders")
		}
		s.expect(http.StatusForbidden, "POST", discardAll)
	}
	assert.Equal(t, 1, s.count(admin.Dead))
}

func TestReaderSeesEveryPageButCanChangeNothing(t *testing.T) {
	s := newSite(t)
	s.bury(1, 1, "declined")
	require.Regexp(t, `\./(change|confirm)\?`, s.get("failures"))
	s.access = Read
	for _, page := range everyPage {
		assert.NotRegexp(t, `\./(change|confirm|replay)\?|type="checkbox"`, s.get(page))
	}
	for _, do := range everyChange {
		s.expect(http.StatusForbidden, "GET", "confirm?do="+do)
		s.expect(http.StatusForbidden, "POST", "change?confirmed=yes&do="+do)
	}
	assert.Equal(t, 1, s.count(admin.Dead))
}

func TestOnlyAPostFromItsOwnPagesChangesAnything(t *testing.T) {
	s := newSite(t)
	s.bury(1, 1, "declined")
	for _, header := range [][]string{
		{"Sec-Fetch-Site", "cross-site"}, {"Sec-Fetch-Site", "same-site"}, {"Origin", "http://localhost:81"}, {"Origin", "null"},
	} {
		s.expect(http.StatusForbidden, "POST", discardAll, header...)
	}
	for _, method := range []string{"GET", "HEAD", "PUT", "OPTIONS"} {
		s.expect(http.StatusMethodNotAllowed, method, discardAll)
	}
	assert.Equal(t, 1, s.count(admin.Dead))
	s.expect(http.StatusSeeOther, "POST", discardAll, "Origin", "http://localhost")
	assert.Zero(t, s.count(admin.Dead))
}

func TestEveryAnswerHasTheStrictPolicy(t *testing.T) {
	s := newSite(t)
	s.bury(1, 1, "declined")
	for _, page := range append(everyPage, "nowhere", "icon.svg", "payload?ref=orders/1") {
		response := s.send("GET", page)
		policy := response.Header().Get("Content-Security-Policy")
		assert.Regexp(t, `^default-src 'none';.*frame-ancestors 'none'`, policy)
		assert.NotRegexp(t, `unsafe|\*|data:|http`, policy)
		assert.Equal(t, "nosniff", response.Header().Get("X-Content-Type-Options"))
		assert.NotRegexp(t, `(src|href|action)="[^.#]| style=| on\w+=`, response.Body.String(), "all is relative, and nothing inline")
	}
}

func TestHiddenPayloadCannotBeSeenDownloadedOrSearched(t *testing.T) {
	s := newSite(t)
	s.sql(`select pgmq.send('orders', '{"card": "secret-4242"}'::jsonb, jsonb_build_object('name', topic, 'session.user', 'secret-user'))
		from unnest('{paid,shipped}'::text[]) as topic`)
	require.Contains(t, s.get("messages?payload=secret-4242"), "2 messages")
	s.config.HidePayload = func(u User, e admin.Entry) bool { return u.Name == "on-call" && e.Topic == "paid" }

	for _, page := range append(everyPage, "confirm?do=cancel") {
		assert.NotContains(t, s.get(page), "secret")
	}
	s.expect(http.StatusForbidden, "GET", "payload?ref=orders/1")
	s.expect(http.StatusBadRequest, "GET", "messages?payload=secret")
	s.expect(http.StatusBadRequest, "GET", "confirm?do=cancel&payload=secret")
	assert.Regexp(t, `(?s)secret-4242.*secret-user`, s.get("message?ref=orders/2"))
}

func TestDownloadIsExactAndIsNeverAPage(t *testing.T) {
	s := newSite(t)
	s.sql(`select pgmq.send('orders', '"<h1>"'::jsonb)`)
	response := s.send("GET", "payload?ref=orders/1")
	assert.Equal(t, `"<h1>"`, response.Body.String())
	assert.Equal(t, "application/octet-stream", response.Header().Get("Content-Type"))
	assert.Contains(t, response.Header().Get("Content-Disposition"), "attachment")
}

func TestChangeLeadsBackOnlyToTheConsole(t *testing.T) {
	s := newSite(t)
	for back, want := range map[string]string{
		"./messages?q=a+b": "./messages?q=a+b", "https://shop.example/": "./", "//shop.example": "./", "../..": "./", "javascript:1": "./", "": "./",
	} {
		assert.Equal(t, want, s.send("POST", "change?do=retry&back="+url.QueryEscape(back)).Header().Get("Location"))
	}
}

func TestItMountsUnderAnyPrefixStrippedOrNot(t *testing.T) {
	s := newSite(t)
	mux := http.NewServeMux()
	mux.Handle("/", s)
	mux.Handle("/a/messages/", s)
	mux.Handle("/b/", http.StripPrefix("/b/", s))
	mux.Handle("/c/", http.StripPrefix("/c", s))
	mux.Handle("/c", http.StripPrefix("/c", s))
	server := httptest.NewServer(mux)
	defer server.Close()
	for asked, want := range map[string]string{"/": "/", "/a/messages": "/a/messages/", "/b/": "/b/", "/c": "/c/", "/c/console.css": "/c/console.css"} {
		response, err := server.Client().Get(server.URL + asked)
		require.NoError(t, err)
		require.NoError(t, response.Body.Close())
		assert.Equal(t, []any{http.StatusOK, want}, []any{response.StatusCode, response.Request.URL.Path})
	}
	response, err := server.Client().Post(server.URL+"/c/change?do=retry&back=./failures", "", nil)
	require.NoError(t, err)
	require.NoError(t, response.Body.Close())
	assert.Equal(t, "/c/failures", response.Request.URL.Path)
}

func TestBadAddressesAreExplained(t *testing.T) {
	s := newSite(t)
	s.bury(1, 1, "declined")
	for _, query := range []string{"state=asleep", "state=", "stat=kept", "key=a&key=b", "since=noon", "older=1y", "older=-1h", "store=attic", "key=%zz", "key=a;b"} {
		s.expect(http.StatusBadRequest, "GET", "messages?"+query)
		s.expect(http.StatusBadRequest, "POST", discardAll+"&"+query)
	}
	for _, page := range []string{"messages?cursor=!", "message", "confirm", "confirm?do=pause"} {
		s.expect(http.StatusBadRequest, "GET", page)
	}
	for _, page := range []string{"nowhere", "layout.html", "message?ref=orders/9", "message?id=%00%ff", "payload", "replay?service=x", "confirm?do=remove-destination"} {
		s.expect(http.StatusNotFound, "GET", page)
	}
	assert.Contains(t, s.get("messages?q=%00%ff&ref=%00"), "No messages match")
	assert.Equal(t, 1, s.count(admin.Dead))
}

func TestEveryPageSaysThatTheDatabaseIsDown(t *testing.T) {
	s := newSite(t)
	s.bury(1, 1, "declined")
	proxy, err := testenv.StartProxy(s.url)
	require.NoError(t, err)
	t.Cleanup(func() { proxy.Close() })
	s.connect(testenv.Connect(t, proxy.URL()))
	s.get("")
	proxy.Cut()
	for _, page := range everyPage {
		assert.Contains(t, s.expect(http.StatusServiceUnavailable, "GET", page), "The database does not answer")
	}
	s.expect(http.StatusServiceUnavailable, "POST", discardAll)
	assert.Contains(t, s.log.String(), "level=ERROR")
	proxy.Resume()
	assert.Contains(t, s.get(""), "1 dead letter")
}

func TestLockedTableIsNamedAndTheRestIsShown(t *testing.T) {
	s := newSite(t)
	s.bury(1, 1, "declined")
	tx, err := s.pool.Begin(t.Context())
	require.NoError(t, err)
	defer tx.Rollback(t.Context())
	_, err = tx.Exec(t.Context(), `lock pgmill.intent_timers`)
	require.NoError(t, err)
	assert.Regexp(t, `(?s)cannot be read.*intent_timers.*declined`, s.get("messages"))
	assert.Regexp(t, `(?s)Cannot read.*intent_timers.*1 dead letter`, s.get(""))
}
