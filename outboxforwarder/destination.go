package outboxforwarder

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/telemetry"
	"github.com/pgmill/pgmill/internal/txctx"
)

// maxHung is how many calls in a row may be left behind before a destination
// gets only one at a time.
const maxHung = 64

var errHung = errors.New("the destination did not answer in time")

// destination is a Destination with what the forwarder has learned about it.
type destination struct {
	Destination
	timeout time.Duration
	logger  watermill.LoggerAdapter
	place   *telemetry.Place
	// joins says that it writes to the outbox's own database, in the transaction
	// that a message's context carries.
	joins bool
	// own says that the publisher is one of pgmill's, with nothing around it.
	own bool

	health  health
	outage  retry.Outage
	hung    atomic.Int32 // Calls left behind since the last that returned in time.
	probing sync.Mutex   // Held by the one call that is made past maxHung.
}

func (f *Forwarder) newDestination(d Destination) (_ *destination, err error) {
	logger := f.logger.With(watermill.LogFields{"destination": d.Name})
	dest := &destination{
		Destination: d, timeout: f.config.PublishTimeout, logger: logger, place: telemetry.At(system, d.Name),
		outage: retry.Outage{Logger: logger, What: "forward messages"},
		own:    strings.HasPrefix(packageOf(d.Publisher), "github.com/pgmill/pgmill/"),
	}
	if p, ok := d.Publisher.(interface{ Pool() *pgxpool.Pool }); ok && p.Pool() != nil && !d.BestEffort {
		dest.joins, err = txctx.SameDatabase(context.Background(), f.pool, p.Pool())
	}
	return dest, err
}

func packageOf(value any) string {
	t := reflect.TypeOf(value)
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	return t.PkgPath()
}

// resultsIn returns each message's result if err holds them, for a call of n.
// A wrapper may pass on such an error without having done the rest of its work,
// so only pgmill's own publishers are believed when they say that some got through.
func (d *destination) resultsIn(err error, n int) failure.Each {
	if results, _ := errors.AsType[failure.Each](err); len(results) == n && (d.own || n == 1) && !d.joins {
		return results
	}
	return nil
}

// wants applies the filter.
func (d *destination) wants(topic string, msg *message.Message) (wanted bool, err error) {
	if d.Filter == nil {
		return true, nil
	}
	err = recovered(func() error {
		wanted = d.Filter(topic, msg)
		return nil
	})
	return wanted, err
}

// publish calls the publisher under ctx, and keeps each message in its own trace.
func (d *destination) publish(ctx context.Context, topic string, msgs []*message.Message) error {
	ops := make([]telemetry.Operation, len(msgs))
	for i, msg := range msgs {
		msg.SetContext(telemetry.Extract(ctx, msg.Metadata))
		ops[i] = d.place.Send(msg.Context(), 1)
	}
	err := recovered(func() error { return d.Publisher.Publish(topic, msgs...) })
	for _, op := range ops {
		op.End(ctx, err)
	}
	return err
}

// publishWithin is publish with a timeout that holds even if the publisher
// ignores its context. Such a call is left behind, since nothing can end it.
func (d *destination) publishWithin(ctx context.Context, topic string, msgs []*message.Message) error {
	if d.hung.Load() >= maxHung {
		if !d.probing.TryLock() {
			return failure.Outage(fmt.Errorf("%w, %d times in a row", errHung, maxHung))
		}
		defer d.probing.Unlock()
	}
	ctx, cancel := context.WithTimeoutCause(ctx, d.timeout, errHung)
	defer cancel()
	result := make(chan error, 1)
	go func() { result <- d.publish(ctx, topic, msgs) }()
	select {
	case err := <-result:
		if err == nil || ctx.Err() == nil {
			d.hung.Store(0)
			return err
		}
	case <-ctx.Done():
		d.hung.Add(1)
	}
	return context.Cause(ctx)
}

func recovered(call func() error) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("panic: %v", value)
		}
	}()
	return call()
}
