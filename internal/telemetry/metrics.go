package telemetry

import (
	"context"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
)

type instruments struct {
	sent, consumed, retried, duplicates, setAside metric.Int64Counter
	sendDuration, processDuration, lag            metric.Float64Histogram
}

func newInstruments() *instruments {
	meter := otel.Meter(scope)
	// A provider that reports an error still returns a working instrument.
	counter := func(name, description string) metric.Int64Counter {
		c, _ := meter.Int64Counter(name, metric.WithUnit("{message}"), metric.WithDescription(description))
		return c
	}
	seconds := func(name, description string) metric.Float64Histogram {
		h, _ := meter.Float64Histogram(name, metric.WithUnit("s"), metric.WithDescription(description),
			metric.WithExplicitBucketBoundaries(.001, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 60, 300))
		return h
	}
	return &instruments{
		sent:            counter("messaging.client.sent.messages", "Messages that a producer tried to send."),
		consumed:        counter("messaging.client.consumed.messages", "Messages delivered to the application."),
		retried:         counter("pgmill.messages.retried", "Failed attempts that will be tried again."),
		duplicates:      counter("pgmill.messages.duplicates", "Repeats dropped without running the handler."),
		setAside:        counter("pgmill.messages.set_aside", "Messages that wait for an operator."),
		sendDuration:    seconds("messaging.client.operation.duration", "Duration of a send."),
		processDuration: seconds("messaging.process.duration", "Duration of handling a message."),
		lag:             seconds("pgmill.messages.lag", "Time from storing a message to taking it up."),
	}
}

// Aside is a way in which a message is set aside.
type Aside string

// The ways in which a message is set aside.
const (
	DeadLetter Aside = "dead_letter"
	Parked     Aside = "parked"
	Kept       Aside = "kept"
	Unrouted   Aside = "unrouted"
)

func (as Aside) attribute() metric.MeasurementOption {
	return metric.WithAttributes(attribute.String("pgmill.state", string(as)))
}

// Retried counts a failed attempt that will be tried again.
func (p *Place) Retried(ctx context.Context) { p.retried.Add(ctx, 1, p.set) }

// Duplicate counts a repeat that was dropped.
func (p *Place) Duplicate(ctx context.Context) { p.duplicates.Add(ctx, 1, p.set) }

// SetAside counts n messages that now wait for an operator.
func (p *Place) SetAside(ctx context.Context, as Aside, n int) {
	p.setAside.Add(ctx, int64(n), p.set, as.attribute())
}

// Lag records how long a message waited to be taken up.
func (p *Place) Lag(ctx context.Context, waited time.Duration) {
	if p.lag.Enabled(ctx) {
		p.lag.Record(ctx, max(waited, 0).Seconds(), p.set)
	}
}
