package main

import (
	"encoding/json"
	"io"
	"net/http"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/testenv"
)

// forward starts the command as a process, and returns it with a wait for its health.
func (o operator) forward(flags string) (child *testenv.Child, awaitHealth func(status string, code int)) {
	child = testenv.StartChild(o.t, "pgmill", o.args("forward --health 127.0.0.1:0 "+flags)...)
	url := regexp.MustCompile(`http://\S+`).FindString(child.WaitLine("time="))
	require.NotEmpty(o.t, url)
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	return child, func(status string, code int) {
		testenv.Eventually(o.t, "health to be "+status, func() bool {
			response, err := client.Get(url)
			require.NoError(o.t, err)
			defer response.Body.Close()
			var v verdict
			require.NoError(o.t, json.NewDecoder(response.Body).Decode(&v))
			return v.Status == status && response.StatusCode == code
		})
	}
}

func TestForwardLosesAndRepeatsNothingOverASIGTERM(t *testing.T) {
	t.Parallel()
	o := migrated(t).withConfig("pgmq: {publisher: {queue: shop}}\nforwarder: {batchSize: 20}")
	o.ok("migrate --schema billing --schema other")
	o.sql(`select pgmq.create('shop'), other.publish('t', '{}')`)
	o.sql(`select pgmill.publish('t', '{}'), billing.publish('t', '{}') from generate_series(1, 1000)`)

	for _, atLeast := range []int{1, 2000} {
		child, _ := o.forward("--schema pgmill --schema billing")
		testenv.Eventually(t, "messages in the queue", func() bool { return o.count("pgmq.q_shop") >= atLeast })
		child.Signal(syscall.SIGTERM)
		require.NoError(t, child.Wait())
		assert.Contains(t, child.Output(), "Stopped")
		assert.NotContains(t, child.Output(), "ERROR")
		assert.Equal(t, 2000, o.count("pgmq.q_shop")+o.count("pgmill.outbox")+o.count("billing.outbox"))
	}
	assert.Equal(t, 2000, o.count(`(select distinct headers->>'messageId' from pgmq.q_shop) as ids`))
	assert.Equal(t, 1, o.count("other.outbox"))
}

func TestHealthFollowsTheDestinationAndTheDatabase(t *testing.T) {
	t.Parallel()
	o := migrated(t).withConfig("pgmq: {publisher: {queue: shop}}\nforwarder: {retryDelay: 20ms, maxRetryDelay: 50ms}")
	proxy, err := testenv.StartProxy(o.url)
	require.NoError(t, err)
	defer proxy.Close()
	o.url = proxy.URL()
	o.sql(`select pgmq.create('shop')`)
	o.sql(`create function refuse() returns trigger language plpgsql as $$ begin raise disk_full using message = new.message->>0; end $$`)
	o.sql(`create trigger refuse before insert on pgmq.q_shop for each row execute function refuse()`)
	child, awaitHealth := o.forward("--max-lag 200ms")
	awaitHealth("ok", http.StatusOK)

	o.sql(`select pgmill.publish('t', jsonb_build_array($1::text))`, hostile)
	awaitHealth("lagging", http.StatusServiceUnavailable)
	assertInert(t, child.WaitLine("time="))
	o.sql(`drop trigger refuse on pgmq.q_shop`)
	awaitHealth("ok", http.StatusOK)

	proxy.Cut()
	awaitHealth("unreachable", http.StatusServiceUnavailable)
	proxy.Resume()
	awaitHealth("ok", http.StatusOK)
	assert.Equal(t, 1, o.count("pgmq.q_shop"))
}

func TestCommandsWorkBehindATransactionPooler(t *testing.T) {
	t.Parallel()
	o := operate(t, testenv.URL(t)).withConfig("service: shop")
	pooler, err := testenv.StartPgBouncer(t.Context(), o.url)
	require.NoError(t, err)
	defer pooler.Close()
	o.url = pooler.URL()
	o.ok("migrate")
	o.seed("dead", 1, "no")
	o.seed("parked", 1, "no")
	for _, line := range []string{"status", "status", "doctor", "trace m1", "dead retry --all", "parked retry --all", "prune inbox -y --older-than 1d"} {
		o.ok(line)
	}
	child, _ := o.forward("")
	testenv.Eventually(t, "both messages in the queue", func() bool { return o.count("pgmq.q_shop") == 2 })
	assert.NotContains(t, child.Output(), "ERROR")
}

func TestForwardServesMetricsAndOutlastsAReadOnlySpell(t *testing.T) {
	t.Parallel()
	o := migrated(t).withConfig("pgmq: {publisher: {queue: shop}}\nforwarder: {retryDelay: 20ms, maxRetryDelay: 50ms}")
	o.sql(`select pgmq.create('shop')`)
	child, awaitHealth := o.forward("")
	writer := must(o.pool.Acquire(t.Context()))
	defer writer.Release()
	run := func(query string) { must(writer.Exec(t.Context(), query)) }
	database := writer.Conn().Config().Database
	run(`alter database ` + database + ` set default_transaction_read_only = on`)
	run(`select pg_terminate_backend(pid) from pg_stat_activity where datname = current_database() and application_name = 'pgmill'`)
	awaitHealth("ok", http.StatusOK)
	run(`select pgmill.publish('t', '{}')`)
	testenv.Eventually(t, "a refused write", func() bool { return strings.Contains(child.Output(), "read-only") })
	assert.Contains(t, o.ok("status --json"), `"pending": 1`)
	assert.Regexp(t, `warn +server +the database is read-only`, o.ok("doctor"))
	assert.Contains(t, o.expect(exitFailed, "cancel --all --yes").log, "read-only")
	run(`alter database ` + database + ` reset default_transaction_read_only`)
	testenv.Eventually(t, "the message in the queue", func() bool { return o.count("pgmq.q_shop") == 1 })

	request := must(http.NewRequestWithContext(t.Context(), http.MethodGet, regexp.MustCompile(`http://[^/]+`).FindString(child.Output())+metricsPath, nil))
	request.Close = true
	response, err := http.DefaultClient.Do(request)
	require.NoError(t, err)
	defer response.Body.Close()
	metrics := string(must(io.ReadAll(response.Body)))
	assert.Regexp(t, `(?m)^messaging_client_sent_messages_total\{.*\} [1-9]`, metrics)
	assert.Regexp(t, `(?m)^pgmill_backlog_messages\{.*"pgmill/default".*\} 0$`, metrics)
}
