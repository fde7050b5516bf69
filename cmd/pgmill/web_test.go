package main

import (
	"bufio"
	"bytes"
	"context"
	"io"
	"net/http"
	"net/http/cookiejar"
	"os/user"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// serveConsole starts the command. stop ends it, and returns what it logged.
func (o operator) serveConsole(more ...string) (home, token string, stop func() string) {
	ctx, cancel := context.WithCancel(o.t.Context())
	printed, out := io.Pipe()
	var log bytes.Buffer
	code := make(chan int, 1)
	go func() {
		defer out.Close()
		code <- run(ctx, o.args("console", more...), newTerminal(nil, out, &log))
	}()
	stop = sync.OnceValue(func() string {
		cancel()
		assert.Zero(o.t, <-code, log.String())
		return log.String()
	})
	o.t.Cleanup(func() { stop() })
	line, err := bufio.NewReader(printed).ReadString('\n')
	require.NoError(o.t, err)
	require.Regexp(o.t, `^http://127\.0\.0\.1:\d+/\?token=\w{26,}\n$`, line)
	home, token, _ = strings.Cut(strings.TrimSpace(line), "?")
	return home, token, stop
}

// visitor is a browser with cookies of its own.
func visitor(t *testing.T) func(method, url string, headers ...string) (int, string) {
	jar, err := cookiejar.New(nil)
	require.NoError(t, err)
	client := &http.Client{Jar: jar, Transport: &http.Transport{DisableKeepAlives: true}}
	return func(method, url string, headers ...string) (int, string) {
		request, err := http.NewRequestWithContext(t.Context(), method, url, nil)
		require.NoError(t, err)
		for i := 0; i < len(headers); i += 2 {
			request.Header.Set(headers[i], headers[i+1])
		}
		request.Host = request.Header.Get("Host")
		response, err := client.Do(request)
		require.NoError(t, err)
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		require.NoError(t, err)
		return response.StatusCode, string(body)
	}
}

const pauseOrders = "change?do=pause&kind=queue&name=orders"

func TestConsoleLetsInOnlyItsTokenOnALocalHost(t *testing.T) {
	t.Parallel()
	o := migrated(t)
	o.sql(`select pgmq.create('orders')`)
	home, token, stop := o.serveConsole()
	_, otherToken, _ := o.serveConsole("--listen", ":0")
	visit := visitor(t)
	expect := func(want int, method, page string, headers ...string) string {
		t.Helper()
		status, body := visit(method, home+page, headers...)
		assert.Equal(t, want, status, "%s %s %q", method, page, headers)
		return body
	}

	for _, page := range []string{"", "?token=", "?" + otherToken, "?" + token + "x", "console.css", "messages"} {
		expect(http.StatusForbidden, "GET", page)
	}
	expect(http.StatusForbidden, "POST", pauseOrders)
	for _, host := range []string{"shop.example", "localhost.shop.example:80", "127.0.0.1.shop.example"} {
		expect(http.StatusForbidden, "GET", "?"+token, "Host", host)
	}
	for _, host := range []string{"localhost:9000", "[::1]:9000", ""} {
		assert.NotContains(t, expect(http.StatusOK, "GET", "?"+token, "Host", host), strings.TrimPrefix(token, "token="))
	}

	// The cookie stands for the token now, but not for another site's requests.
	expect(http.StatusForbidden, "POST", pauseOrders, "Sec-Fetch-Site", "same-site")
	require.Zero(t, o.count("pgmill.pauses"))
	assert.Contains(t, expect(http.StatusOK, "POST", pauseOrders), "Paused queue")
	assert.Equal(t, 1, o.count("pgmill.pauses"))
	account, err := user.Current()
	require.NoError(t, err)
	log := stop()
	assert.Contains(t, log, "user="+account.Username)
	assert.Contains(t, log, "action=pause")
	assert.NotContains(t, log, token)
}

func TestConsoleCanBeReadOnlyAndHidePayloads(t *testing.T) {
	t.Parallel()
	o := migrated(t)
	o.sql(`select pgmq.create('orders')`)
	o.sql(`select pgmq.send('orders', '{"card": "4242-secret"}'::jsonb)`)
	home, token, _ := o.serveConsole("--read-only", "--hide-payloads")
	visit := visitor(t)

	_, page := visit("GET", home+"message?ref=orders/1&"+token)
	assert.Contains(t, page, "Payload hidden")
	assert.NotContains(t, page, "4242-secret")
	status, _ := visit("POST", home+pauseOrders)
	assert.Equal(t, http.StatusForbidden, status)
	assert.Zero(t, o.count("pgmill.pauses"))
}

func TestConsoleListensOnlyOnLoopback(t *testing.T) {
	t.Parallel()
	for listen, want := range map[string]string{":80": "127.0.0.1:80", "LocalHost:1": "127.0.0.1:1", "[::1]:0": "[::1]:0"} {
		got, err := loopbackAddress(listen)
		assert.NoError(t, err)
		assert.Equal(t, want, got)
	}
	for _, listen := range []string{"0.0.0.0:80", "[::]:80", "192.0.2.1:80", "shop.example:80", "80", "127.0.0.1:", "127.0.0.1:99999"} {
		_, err := loopbackAddress(listen)
		assert.ErrorAs(t, err, new(usageError), listen)
	}
}
