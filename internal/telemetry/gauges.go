package telemetry

import (
	"context"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/metric"

	"github.com/pgmill/pgmill/internal/failure"
)

const observeTimeout = 10 * time.Second

// Level is how much waits at a place, which is named as in At.
type Level struct {
	System, Name string
	// Backlog is how many messages are still to be handled, and Oldest the age of the first.
	Backlog int64
	Oldest  time.Duration
	// SetAside is how many wait for an operator. Include zeros, so that alerts can end.
	SetAside map[Aside]int64
}

// Observe reports levels as gauges until stop is called. It calls read only when
// a meter provider collects. An error goes to that provider, along with whatever
// levels read returned.
func Observe(read func(context.Context) ([]Level, error)) (stop func()) {
	meter := otel.Meter(scope)
	// A provider that reports an error still returns a working instrument.
	backlog, _ := meter.Int64ObservableGauge("pgmill.backlog.messages",
		metric.WithUnit("{message}"), metric.WithDescription("Messages that are still to be handled."))
	oldest, _ := meter.Float64ObservableGauge("pgmill.backlog.oldest_age",
		metric.WithUnit("s"), metric.WithDescription("Age of the oldest message that is still to be handled."))
	setAside, _ := meter.Int64ObservableGauge("pgmill.backlog.set_aside",
		metric.WithUnit("{message}"), metric.WithDescription("Messages that wait for an operator now."))

	registration, err := meter.RegisterCallback(func(ctx context.Context, o metric.Observer) error {
		ctx, cancel := context.WithTimeout(ctx, observeTimeout)
		defer cancel()
		levels, err := read(ctx)
		for _, l := range levels {
			place := metric.WithAttributes(placeAttributes(l.System, failure.Storable(l.Name))...)
			o.ObserveInt64(backlog, l.Backlog, place)
			o.ObserveFloat64(oldest, max(l.Oldest, 0).Seconds(), place)
			for as, n := range l.SetAside {
				o.ObserveInt64(setAside, n, place, as.attribute())
			}
		}
		return err
	}, backlog, oldest, setAside)
	if err != nil {
		otel.Handle(err)
		return func() {}
	}
	return func() {
		if err := registration.Unregister(); err != nil {
			otel.Handle(err)
		}
	}
}
