package service_test

import (
	"context"
	"errors"
	"maps"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric/noop"
	"go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/admin"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/service"
	"github.com/pgmill/pgmill/transport"
)

// gauges returns those above zero, by "gauge system name state".
func gauges(t *testing.T, reader metric.Reader) map[string]int64 {
	t.Helper()
	var collected metricdata.ResourceMetrics
	require.NoError(t, reader.Collect(t.Context(), &collected))
	found := map[string]int64{}
	note := func(name string, attributes attribute.Set, value int64) {
		for _, key := range []attribute.Key{"messaging.system", "messaging.destination.name", "pgmill.state"} {
			if part, ok := attributes.Value(key); ok {
				name += " " + part.AsString()
			}
		}
		if value > 0 {
			found[name] = value
		}
	}
	for _, scope := range collected.ScopeMetrics {
		for _, m := range scope.Metrics {
			switch gauge := m.Data.(type) {
			case metricdata.Gauge[int64]:
				for _, point := range gauge.DataPoints {
					note(m.Name, point.Attributes, point.Value)
				}
			case metricdata.Gauge[float64]:
				for _, point := range gauge.DataPoints {
					note(m.Name, point.Attributes, min(int64(point.Value*1000), 1))
				}
			}
		}
	}
	return found
}

// It sets the global provider, and so does not run in parallel.
func TestGaugesAndTheOperatorSeeWhatWaitsAndWhatWasSetAside(t *testing.T) {
	otel.SetMeterProvider(noop.NewMeterProvider()) // Instruments made so far stay with this one.
	reader := metric.NewManualReader()
	otel.SetMeterProvider(metric.NewMeterProvider(metric.WithReader(reader)))
	defer otel.SetMeterProvider(noop.NewMeterProvider())

	pool, ctx, config := database(t), t.Context(), named("billing")
	config.Transport = transport.PGMQTopics
	svc, other := open(t, pool, config), open(t, pool, transport.Config{Service: "crm", Transport: transport.Local})
	service.On(svc, "welcome", func(_ context.Context, e *SignedUp) error {
		if e.ID == "bad" {
			return pgmill.Permanent(errors.New("never"))
		}
		return pgmill.RetryAfter(errors.New("later"), time.Hour)
	})
	service.Handle(svc, func(context.Context, *Charge) error { return pgmill.Permanent(errors.New("never")) })
	stop := run(t, svc)
	require.NoError(t, errors.Join(
		svc.Publish(ctx, SignedUp{ID: "bad"}), svc.Publish(ctx, SignedUp{}), svc.Publish(ctx, TrialEnded{}),
		svc.Send(ctx, Charge{}), svc.Send(ctx, EndTrial{}), svc.Send(ctx, RunInvoices{}, service.After(time.Hour)),
		other.Publish(ctx, SignedUp{}),
	))

	want := map[string]int64{
		"pgmill.backlog.messages pgmq billing":                        1,
		"pgmill.backlog.oldest_age pgmq billing":                      1,
		"pgmill.backlog.set_aside pgmq billing dead_letter":           1,
		"pgmill.backlog.set_aside pgmq unrouted unrouted":             1,
		"pgmill.backlog.set_aside pgmill.intents billing.charge kept": 1,
		"pgmill.backlog.messages pgmill.intents billing.end-trial":    1,
		"pgmill.backlog.oldest_age pgmill.intents billing.end-trial":  1,
	}
	var got map[string]int64
	defer func() { assert.Equal(t, want, got) }()
	testenv.Eventually(t, "the gauges", func() bool { got = gauges(t, reader); return maps.Equal(want, got) })

	operator, err := admin.New(ctx, pool, admin.Config{})
	require.NoError(t, err)
	overview, err := operator.Overview(ctx, admin.Filter{Store: admin.Intents, Topic: "billing.end-trial"})
	require.NoError(t, err)
	require.Len(t, overview.Places, 1)
	assert.True(t, overview.Places[0].Unserved, "the command has no handler anywhere")
	assert.NotEmpty(t, overview.Problems)

	require.NoError(t, stop())
	assert.Empty(t, gauges(t, reader))
}
