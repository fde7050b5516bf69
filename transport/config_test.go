package transport_test

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/transport"
)

const sample = `service: fulfilment
transport: pgmq-queue      # local | pgmq-queue | pgmq-topics | amqp | sql
pgmq:
  publisher: {queue: shop}
  subscriber: {maxDeliveries: 5, longPollTimeout: "00:00:10"}
amqp:
  url: amqp://guest:guest@127.0.0.1:5672/
`

func sampleConfig() transport.Config {
	c := transport.Config{Service: "fulfilment", Transport: transport.PGMQQueue}
	c.PGMQ.Publisher.Queue = "shop"
	c.PGMQ.Subscriber.MaxDeliveries, c.PGMQ.Subscriber.LongPollTimeout = 5, 10*time.Second
	c.AMQP.URL = "amqp://guest:guest@127.0.0.1:5672/"
	return c
}

func TestEveryWayToSaveAConfigLoadsTheSame(t *testing.T) {
	t.Parallel()
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(sample)
	require.NoError(t, err)
	const asJSON = "{\n\t\"Service\": \"fulfilment\",\n\t\"Pgmq\": {\n\t\t\"Publisher\": {\"Queue\": \"shop\", \"Queues\": []},\n" +
		"\t\t\"Subscriber\": {\"MaxDeliveries\": 5, \"LongPollTimeout\": \"10s\", \"Lease\": null}\n\t},\n" +
		"\t\"Amqp\": {\"Url\": \"amqp:\\/\\/guest:guest@127.0.0.1:5672\\/\"}\n}"
	for name, file := range map[string]string{
		"plain":           sample,
		"BOM and CRLF":    "\uFEFF" + strings.ReplaceAll(sample, "\n", "\r\n"),
		"UTF-16":          utf16,
		"quoted number":   strings.Replace(sample, " 5,", ` "5",`, 1),
		"decimal point":   strings.Replace(sample, " 5,", " 5.0,", 1),
		"bare time span":  strings.Replace(sample, `"00:00:10"`, `00:00:10`, 1),
		"other case":      strings.NewReplacer("maxDeliveries", "MAX_DELIVERIES", "longPollTimeout", "long-poll-timeout", "pgmq:", "PGMQ:").Replace(sample),
		"empty sections":  "---\n" + sample + "inbox:\nsql: {}\n---\n",
		"JSON":            asJSON,
		"JSON with a BOM": "\uFEFF" + asJSON,
	} {
		config, err := transport.Parse([]byte(file), nil)
		require.NoError(t, err, name)
		assert.Equal(t, sampleConfig(), config, name)
	}
}

func TestVariablesOverrideTheFile(t *testing.T) {
	t.Parallel()
	config, err := transport.Parse([]byte(sample), []string{
		"PGMILL_TRANSPORT=amqp", "PGMILL_PGMQ_SUBSCRIBER_MAX_DELIVERIES=7", "Pgmill_Forwarder__PublishTimeout=1.02:03:04.5",
		"PGMILL_INTENTS_HEAVY_TOPICS=a, b", "PGMILL_AMQP_QUORUM=True", "PGMILL_SERVICE=",
		"PATH=/bin", "PGMILL_CACHE=/cache", "PGMILL_SERVICE_HOST=10.0.0.1", "PGMILL_UI_PORT_80_TCP_ADDR=10.0.0.1",
	})

	require.NoError(t, err)
	want := sampleConfig()
	want.Transport, want.PGMQ.Subscriber.MaxDeliveries, want.AMQP.Quorum = transport.AMQP, 7, true
	want.Forwarder.PublishTimeout = 26*time.Hour + 3*time.Minute + 4500*time.Millisecond
	want.Intents.HeavyTopics = []string{"a", "b"}
	assert.Equal(t, want, config)
}

func TestLoadReadsAFileAndTheEnvironment(t *testing.T) {
	path := filepath.Join(t.TempDir(), "pgmill.yaml")
	_, err := transport.Load(path)
	require.ErrorIs(t, err, os.ErrNotExist)
	require.NoError(t, os.WriteFile(path, nil, 0o600))
	_, err = transport.Load(path)
	require.ErrorContains(t, err, "is empty")
	require.NoError(t, os.WriteFile(path, []byte(sample), 0o600))
	t.Setenv("PGMILL_TRANSPORT", "sql")

	config, err := transport.Load(path)
	require.NoError(t, err)
	assert.Equal(t, []string{"fulfilment", "sql"}, []string{config.Service, config.Transport})

	config, err = transport.Load("")
	require.NoError(t, err)
	assert.Equal(t, transport.Config{Transport: "sql"}, config)
}

var mistakes = map[string]string{
	`pgmq: {subscriber: {longPolTimeout: 5s}}`:    "pgmq.subscriber.longPolTimeout: line 1: unknown key; did you mean pgmq.subscriber.longPollTimeout?",
	`pgmq: {publisher: {queuesFor: x}}`:           "pgmq.publisher.queuesFor: line 1: unknown key",
	`pgmq: {publisher: {queue: a, queues: [b]}}`:  "pgmq.publisher: pgmill: invalid configuration: Queue, Queues",
	`pgmq: {publisher: {queue: a, topics: true}}`: "at most one",
	`pgmq: {publisher: {topics: true}}`:           "pgmq.publisher.topics",
	`pgmq: {publisher: {queues: [a, ~]}}`:         "pgmq.publisher.queues",
	`pgmq: {publisher: {queues: {a: b}}}`:         "pgmq.publisher.queues",
	`pgmq: {publisher: {unrouted: lose}}`:         "Unrouted",
	`pgmq: {subscriber: {consumerGroup: a}}`:      "pgmq.subscriber.consumerGroup",
	`pgmq: shop`:                                  "pgmq: line 1: must hold keys",
	`consumer: {retryDelay: 5}`:                   "consumer.retryDelay: line 1: must be a duration",
	`consumer: {retryDelay: "00:05"}`:             "consumer.retryDelay",
	`consumer: {retryDelay: -1s}`:                 "consumer.retryDelay",
	`consumer: {concurrency: 1.5}`:                "consumer.concurrency: line 1: must be a whole number",
	`consumer: {concurrency: [1]}`:                "consumer.concurrency",
	`consumer: {unordered: maybe}`:                "consumer.unordered",
	`amqp: {prefetch: 70000}`:                     "amqp.prefetch",
	`sql: {lease: 1ms}`:                           "sql.lease",
	`sql: {schema: "a b"}`:                        "sql: pgmill: invalid configuration: Schema",
	`inbox: {isolation: eventual}`:                "inbox: pgmill: invalid configuration: Isolation",
	`intents: {schema: pg_x}`:                     "intents: pgmill: invalid configuration: Schema",
	`consumer: {concurrency: 1.000}`:              "consumer.concurrency",
	`service: unrouted`:                           "service: cannot be",
	`outbox: {maxMessageBytes: 999999999}`:        "outbox: pgmill: invalid configuration: MaxMessageBytes",
	`forwarder: {lease: 1ms}`:                     "forwarder: pgmill: invalid configuration: Lease",
	`transport: kafka`:                            "transport: must be one of amqp, ",
	`service: Order Service`:                      "service",
	"service: a\nSERVICE: b":                      "SERVICE: line 2: is given twice",
	"service: a\n---\nservice: b":                 "a second document",
	"service: a\n\ttransport: sql":                "is not valid YAML or JSON",
	`[1, 2]`:                                      "must hold keys",
}

func TestAMistakeFailsAtLoadAndNamesTheKey(t *testing.T) {
	t.Parallel()
	for file, want := range mistakes {
		_, err := transport.Parse([]byte(file), nil)
		assert.ErrorIs(t, err, pgmill.ErrConfig, file)
		assert.ErrorContains(t, err, want, file)
	}
	for variables, want := range map[string]string{
		"PGMILL_AMQP_URI=x":                      "PGMILL_AMQP_URI: unknown variable; did you mean PGMILL_AMQP_URL?",
		"PGMILL_SQL_LEASE=soon":                  "PGMILL_SQL_LEASE: sql.lease must be a duration",
		"PGMILL_SQL_LEASE=5s PGMILL_SQLLEASE=6s": "and so does PGMILL_SQL_LEASE",
	} {
		_, err := transport.Parse(nil, strings.Fields(variables))
		assert.ErrorIs(t, err, pgmill.ErrConfig, variables)
		assert.ErrorContains(t, err, want, variables)
	}
}

var leaks = []string{
	"amqp:\n  url: amqp://u:hunter2@h:port/",
	"amqp:\n  url: amqp://u:hunter2%zz@h/",
	"amqp:\n  url: amqp://u:12/hunter2@h/",
	"amqp:\n  url: amqp://u:a@hunter2#b@h/",
	"amqp:\n  url: http://u:hunter2@h/",
	"amqp:\n  url: \"amqp://u:hunter2@h/",
	"amqp:\n  url:amqp://u:hunter2@h/",
	"amqp:\n  url: *hunter2",
	"amqp:\n  url: [amqp://u:hunter2@h/]",
	"amqp:\n  uri: amqp://u:hunter2@h/",
	"amqp:\n  prefetch: amqp://u:hunter2@h/",
	"amqp: {url:amqp://u:hunter2@h/}",
	"amqp: amqp://u:hunter2@h/",
	"transport: amqp://u:hunter2@h/",
	"service: amqp://u:hunter2@h/",
	"pgmq: {publisher: {queue: 'amqp://u:hunter2@h/'}}",
}

func TestPasswordsNeverShow(t *testing.T) {
	t.Parallel()
	for _, file := range leaks {
		_, err := transport.Parse([]byte(file), nil)
		require.Error(t, err, file)
		assert.NotContains(t, err.Error(), "hunter2", file)
	}

	config, err := transport.Parse(nil, []string{"PGMILL_AMQP_URL=amqp://u:hunter2@h/"})
	require.NoError(t, err)
	var shown strings.Builder
	fmt.Fprintf(&shown, "%v %+v %#v %s %q %d", config, &config, config, config.AMQP.URL, config.AMQP.URL, any(config.AMQP.URL))
	require.NoError(t, json.NewEncoder(&shown).Encode(config.AMQP))
	slog.New(slog.NewTextHandler(&shown, nil)).Info("config", "all", config, "url", config.AMQP.URL)
	assert.NotContains(t, shown.String(), "hunter2")
	assert.Contains(t, string(config.AMQP.URL), "hunter2")
}

func FuzzParse(f *testing.F) {
	f.Add([]byte(sample), "PGMILL_CONSUMER_RETRY_DELAY=1.00:00:01")
	for file := range mistakes {
		f.Add([]byte(file), "")
	}
	f.Add([]byte("amqp: &a {url: *a}"), "PGMILL_AMQP_QUORUM=1")
	f.Fuzz(func(t *testing.T, file []byte, variable string) {
		config, err := transport.Parse(file, []string{variable})
		if err != nil {
			require.ErrorIs(t, err, pgmill.ErrConfig)
			require.Zero(t, config)
			return
		}
		require.NoError(t, config.Validate())
		again, err := transport.Parse(file, []string{variable, variable})
		require.NoError(t, err)
		require.Equal(t, config, again)
	})
}
