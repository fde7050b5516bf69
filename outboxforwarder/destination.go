package outboxforwarder

import (
	"context"
	"errors"
	"fmt"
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

// maxHung is how many calls that never returned a destination may pile up.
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

	health health
	outage retry.Outage
	hung   atomic.Int32
}

func (f *Forwarder) newDestination(d Destination) (_ *destination, err error) {
	logger := f.logger.With(watermill.LogFields{"destination": d.Name})
	dest := &destination{
		Destination: d, timeout: f.config.PublishTimeout, logger: logger, place: telemetry.At(system, d.Name),
		outage: retry.Outage{Logger: logger, What: "forward messages"},
	}
	if p, ok := d.Publisher.(interface{ Pool() *pgxpool.Pool }); ok && p.Pool() != nil && !d.BestEffort {
		dest.joins, err = txctx.SameDatabase(context.Background(), f.pool, p.Pool())
	}
	return dest, err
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
		return failure.Outage(fmt.Errorf("%w, and %d calls to it have yet to return", errHung, maxHung))
	}
	ctx, cancel := context.WithTimeoutCause(ctx, d.timeout, errHung)
	defer cancel()
	result, left := make(chan error), make(chan struct{})
	go func() {
		select {
		case result <- d.publish(ctx, topic, msgs):
		case <-left:
			d.hung.Add(-1)
		}
	}()
	select {
	case err := <-result:
		if err == nil || ctx.Err() == nil {
			return err
		}
	case <-ctx.Done():
		d.hung.Add(1)
		close(left)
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
