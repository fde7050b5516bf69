package outboxforwarder

import (
	"context"
	"errors"
	"fmt"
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

const (
	// maxHung is how many calls in a row may be left behind before a destination
	// gets only one at a time.
	maxHung = 64
	// A call whose time is up gets this long to say what it has finished, and why not the rest.
	lastWord = time.Second
)

var errHung = errors.New("the destination did not answer in time")

// What a publisher may say about itself, with methods beyond message.Publisher.
type (
	// pooled writes to the pool's database, in the transaction that a message's context carries.
	pooled interface{ Pool() *pgxpool.Pool }
	// addressed sends to the same place as any other with its address, unless that is empty.
	addressed interface{ Address() string }
	// eachReporter returns failure.Each. A wrapper may pass such an error on without
	// having done the rest of its own work, and gets this method too if it embeds
	// the publisher. So the publisher says whether outer is itself.
	eachReporter interface {
		ReportsEach(outer message.Publisher) bool
	}
)

// destination is a Destination with what the forwarder has learned about it.
type destination struct {
	Destination
	timeout time.Duration
	logger  watermill.LoggerAdapter
	place   *telemetry.Place
	address string
	// joins says that it is pooled, on the outbox's own database.
	joins       bool
	reportsEach bool
	// oneByOne says that a batch would only hide which message failed.
	oneByOne bool

	limits  limits
	outage  retry.Outage
	hung    atomic.Int32 // Calls left behind since the last that returned in time.
	probing sync.Mutex   // Held by the one call that is made past maxHung.
}

func (f *Forwarder) newDestination(d Destination) (_ *destination, err error) {
	logger := f.logger.With(watermill.LogFields{"destination": d.Name})
	dest := &destination{
		Destination: d, timeout: f.config.PublishTimeout, logger: logger, place: telemetry.At(system, d.Name),
		outage: retry.Outage{Logger: logger, What: "forward messages"},
	}
	_, dest.oneByOne = d.Publisher.(Func)
	if p, ok := d.Publisher.(eachReporter); ok {
		dest.reportsEach = p.ReportsEach(d.Publisher)
	}
	// With a filter it does not stand for another that sends to the same place.
	if p, ok := d.Publisher.(addressed); ok && d.Filter == nil {
		dest.address = failure.Storable(p.Address())
	}
	if p, ok := d.Publisher.(pooled); ok && p.Pool() != nil && !d.BestEffort {
		dest.joins, err = txctx.SameDatabase(context.Background(), f.pool, p.Pool())
	}
	return dest, err
}

// resultsIn returns each message's result if err holds them, for a call of n.
func (d *destination) resultsIn(err error, n int) failure.Each {
	if results, _ := errors.AsType[failure.Each](err); len(results) == n && d.reportsEach && !d.joins {
		return results
	}
	return nil
}

// isOutage reports whether one of pgmill's own publishers says that it is away.
func isOutage(err error) bool { return failure.IsOutage(err) || errors.Is(err, failure.ErrClosed) }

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
		msg.SetContext(ops[i].Context(msg.Context()))
		telemetry.Inject(msg.Context(), msg.Metadata)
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
			return failure.Unhandled(fmt.Errorf("%w, %d times in a row", errHung, maxHung))
		}
		defer d.probing.Unlock()
	}
	call, cancel := context.WithTimeoutCause(ctx, d.timeout, errHung)
	defer cancel()
	result := make(chan error, 1)
	go func() { result <- d.publish(call, topic, msgs) }()

	var err error
	select {
	case err = <-result:
	case <-call.Done():
		patience := min(lastWord, d.timeout)
		if ctx.Err() != nil {
			patience /= 4 // The forwarder is stopping, or has lost a lease.
		}
		select {
		case err = <-result:
		case <-time.After(patience):
			d.hung.Add(1)
			return context.Cause(call)
		}
	}
	d.hung.Store(0)
	if err != nil && call.Err() != nil {
		return fmt.Errorf("%s: %w", context.Cause(call).Error(), err)
	}
	return err
}

// recovered runs a user's code, and returns its panic or its error in a safe form.
func recovered(call func() error) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("panic: %v", value)
		}
	}()
	return failure.Safe(call())
}
