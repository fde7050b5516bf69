// Package delivery keeps, in a handled message's context, what Watermill has no
// place for: which message is being handled, and why its handler failed.
package delivery

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/failure"
)

// Metadata keys that link a message to the one that caused it.
const (
	CorrelationID = "correlation_id"
	CausationID   = "causation_id"
)

// ErrNoReason stands in for the error of a nack that nobody reported.
var ErrNoReason = errors.New("nacked without a reason; add pgmill.ReportErrors as the router's first middleware to record the error")

type key struct{}

// handling is its own context, which saves an allocation for every message.
type handling struct {
	context.Context
	id, correlation string
	origin          Origin
	err             atomic.Pointer[error]
	watched         atomic.Bool // A ReportErrors has seen it.
}

func (h *handling) Value(k any) any {
	if k == (key{}) {
		return h
	}
	return h.Context.Value(k)
}

func from(ctx context.Context) *handling {
	h, _ := ctx.Value(key{}).(*handling)
	return h
}

// Begin returns the context in which a subscriber delivers msg.
func Begin(ctx context.Context, msg *message.Message) context.Context {
	return &handling{Context: ctx, id: msg.UUID, correlation: cmp.Or(msg.Metadata[CorrelationID], msg.UUID)}
}

// Origin is what pgmill's consumer knows of a message that it delivers. From any
// other subscriber it is zero.
type Origin struct {
	// Topic is what the message was published to.
	Topic string
	// Service names the service or consumer group that receives it, if any.
	Service string
	// Key is equal for the messages that stay in order with each other.
	Key int64
	// Lease is how long the message stays hidden once its process stops answering.
	Lease time.Duration
}

// SetOrigin records the origin, before the message is delivered.
func SetOrigin(ctx context.Context, origin Origin) { from(ctx).origin = origin }

// OriginOf returns what SetOrigin recorded.
func OriginOf(ctx context.Context) Origin {
	if h := from(ctx); h != nil {
		return h.origin
	}
	return Origin{}
}

// Ensure calls Begin on behalf of a subscriber that is not pgmill's, and
// returns msg's context.
func Ensure(msg *message.Message) context.Context {
	if h := from(msg.Context()); h == nil || h.id != msg.UUID {
		msg.SetContext(Begin(msg.Context(), msg))
	}
	return msg.Context()
}

// Report records the result of the latest attempt to handle the message.
func Report(ctx context.Context, err error) {
	if h := from(ctx); h != nil {
		err = failure.Safe(err)
		h.err.Store(&err)
	}
}

// Reason returns the reported error of a nacked message, or ErrNoReason.
func Reason(ctx context.Context) error {
	if h := from(ctx); h != nil {
		if err := h.err.Load(); err != nil && *err != nil {
			return *err
		}
	}
	return ErrNoReason
}

// Lineage returns the correlation and causation ids for the message with the
// given id, published under ctx. They are empty outside a handler, and for the
// handled message itself, which is not its own cause.
func Lineage(ctx context.Context, id string) (correlation, causation string) {
	if h := from(ctx); h != nil && h.id != id {
		return h.correlation, h.id
	}
	return "", ""
}
