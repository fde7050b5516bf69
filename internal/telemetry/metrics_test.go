package telemetry_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/internal/telemetry"
	"github.com/pgmill/pgmill/outboxforwarder"
	"github.com/pgmill/pgmill/pgmqpubsub"
	"github.com/pgmill/pgmill/transport"
)

const (
	sent        = "messaging.client.sent.messages"
	consumed    = "messaging.client.consumed.messages"
	sendTime    = "messaging.client.operation.duration"
	processTime = "messaging.process.duration"
	retried     = "pgmill.messages.retried"
	duplicates  = "pgmill.messages.duplicates"
	setAside    = "pgmill.messages.set_aside"
	lag         = "pgmill.messages.lag"
)

// reading is a place's counts and its histograms' sums. A key is a metric's
// name, followed by its error.type or pgmill.state if it has one.
type reading struct {
	counts  map[string]int
	seconds map[string]float64
}

func read(t *testing.T, system, place string) reading {
	var all metricdata.ResourceMetrics
	require.NoError(t, metrics.Collect(t.Context(), &all))
	r := reading{map[string]int{}, map[string]float64{}}
	add := func(name string, attrs attribute.Set, count int, seconds float64) {
		get := func(key attribute.Key) string {
			value, _ := attrs.Value(key)
			return value.AsString()
		}
		if get("messaging.system") == system && get("messaging.destination.name") == place {
			key := strings.TrimSpace(name + " " + get("error.type") + get("pgmill.state"))
			r.counts[key] += count
			r.seconds[key] += seconds
		}
	}
	for _, scope := range all.ScopeMetrics {
		for _, m := range scope.Metrics {
			switch data := m.Data.(type) {
			case metricdata.Sum[int64]:
				for _, p := range data.DataPoints {
					add(m.Name, p.Attributes, int(p.Value), 0)
				}
			case metricdata.Gauge[int64]:
				for _, p := range data.DataPoints {
					add(m.Name, p.Attributes, int(p.Value), 0)
				}
			case metricdata.Gauge[float64]:
				for _, p := range data.DataPoints {
					add(m.Name, p.Attributes, int(p.Value), 0)
				}
			case metricdata.Histogram[float64]:
				for _, p := range data.DataPoints {
					add(m.Name, p.Attributes, int(p.Count), p.Sum)
				}
			}
		}
	}
	return r
}

func awaitCounts(t *testing.T, system, place string, want map[string]int) {
	t.Helper()
	require.EventuallyWithT(t, func(c *assert.CollectT) {
		assert.Equal(c, want, read(t, system, place).counts, fmt.Sprint(system, " ", place))
	}, time.Minute, 20*time.Millisecond)
}

func failBad(msg *message.Message) error {
	if msg.UUID == "bad" {
		return errors.New("no carrier")
	}
	return nil
}

func TestRatesRetriesDuplicatesAndDeadLettersAreCounted(t *testing.T) {
	t.Parallel()
	for road, system := range map[string]string{transport.PGMQQueue: "pgmq", transport.SQL: "pgmill.sql"} {
		t.Run(road, func(t *testing.T) {
			t.Parallel()
			topic := unique("topic")
			s := newService(t, database(t), road, unique("counted"), "").run(topic, failBad)
			s.commit(t.Context(), topic, "good", "good", "bad")

			awaitCounts(t, "pgmill.outbox", topic, map[string]int{sent: 3, sendTime: 1})
			awaitCounts(t, "pgmill.inbox", s.name, map[string]int{
				consumed: 2, processTime: 2, duplicates: 1, consumed + " failure": 3, processTime + " failure": 3,
			})
			awaitCounts(t, system, s.name, map[string]int{
				consumed: 2, processTime: 2, consumed + " failure": 3, processTime + " failure": 3,
				retried: 2, setAside + " dead_letter": 1, lag: 5,
			})
			assert.Equal(t, 3, read(t, system, topic).counts[sent])
		})
	}
}

func TestLagAndDurationsAreInSeconds(t *testing.T) {
	t.Parallel()
	const work = 50 * time.Millisecond
	name := unique("late")
	s := newService(t, database(t), transport.PGMQQueue, name, name)
	require.NoError(t, s.road.Publisher().Publish(s.name, event(t.Context(), "a")))
	_, err := s.pool.Exec(t.Context(), `update pgmq."q_`+s.name+`" set enqueued_at = now() - interval '1 hour', vt = now() - interval '1 hour'`)
	require.NoError(t, err)
	s.run(s.name, func(*message.Message) error {
		time.Sleep(work)
		return nil
	}).awaitApplied("a")
	s.stop()

	seconds := read(t, "pgmq", s.name).seconds
	assert.InDelta(t, 3700, seconds[lag], 101)
	assert.GreaterOrEqual(t, seconds[processTime], work.Seconds())
	assert.Less(t, seconds[processTime], float64(work.Milliseconds()))
	assert.Positive(t, seconds[sendTime])
}

func TestParkedRowsAreCounted(t *testing.T) {
	t.Parallel()
	s := newService(t, database(t), transport.Local, unique("parking"), "")
	defer s.inbox.Close()
	defer s.road.Close()
	s.commit(t.Context(), "t", "bad")
	refuse := outboxforwarder.Func(func(context.Context, string, *message.Message) error { return pgmill.Permanent(errors.New("no")) })
	forwarder, err := outboxforwarder.NewForwarder(s.pool, outboxforwarder.Config{
		Schema: s.name, Destinations: []outboxforwarder.Destination{{Name: s.name, Publisher: refuse}},
	}, nil)
	require.NoError(t, err)
	defer forwarder.Close()
	_, err = forwarder.ForwardOnce(t.Context())
	require.Error(t, err)

	awaitCounts(t, "pgmill.outbox", s.name, map[string]int{lag: 1, sent + " permanent": 1, sendTime + " permanent": 1, setAside + " parked": 1})
}

func TestKeptIntentsAreCounted(t *testing.T) {
	t.Parallel()
	topic := unique("charge")
	runner, err := intentstore.NewRunner(database(t), intentstore.Config{MaxAttempts: 2, RetryDelay: 10 * time.Millisecond}, nil)
	require.NoError(t, err)
	router, err := message.NewRouter(message.RouterConfig{}, nil)
	require.NoError(t, err)
	router.AddConsumerHandler("charge", topic, runner, runner.Handler(failBad))
	stopped := make(chan error, 1)
	go func() { stopped <- router.Run(t.Context()) }()
	t.Cleanup(func() { assert.NoError(t, errors.Join(<-stopped, runner.Close())) })

	require.NoError(t, runner.Publish(topic, event(t.Context(), "good"), event(t.Context(), "bad")))
	awaitCounts(t, "pgmill.intents", topic, map[string]int{
		sent: 2, sendTime: 1, lag: 3, consumed: 1, processTime: 1, consumed + " failure": 2, processTime + " failure": 2,
		retried: 1, setAside + " kept": 1,
	})
}

func TestUnroutedMessagesAreCounted(t *testing.T) {
	t.Parallel()
	topic := unique("nobody")
	publisher, err := pgmqpubsub.NewPublisher(database(t), pgmqpubsub.PublisherConfig{Topics: true}, nil)
	require.NoError(t, err)
	defer publisher.Close()
	require.NoError(t, publisher.Publish(topic, event(t.Context(), "a"), event(t.Context(), "b")))
	awaitCounts(t, "pgmq", topic, map[string]int{sent: 2, sendTime: 1, setAside + " unrouted": 2})
}

func TestLevelsAreGaugesUntilStopped(t *testing.T) {
	t.Parallel()
	installSDK()
	name := unique("queue")
	stop := telemetry.Observe(func(context.Context) ([]telemetry.Level, error) {
		return []telemetry.Level{{
			System: "pgmq", Name: name, Backlog: 7, Oldest: time.Minute, SetAside: map[telemetry.Aside]int64{telemetry.DeadLetter: 2},
		}}, nil
	})
	assert.Equal(t, map[string]int{
		"pgmill.backlog.messages": 7, "pgmill.backlog.oldest_age": 60, "pgmill.backlog.set_aside dead_letter": 2,
	}, read(t, "pgmq", name).counts)
	stop()
	assert.Empty(t, read(t, "pgmq", name).counts)
}
