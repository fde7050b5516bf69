package handlertx

import (
	"context"
	"sync/atomic"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/txctx"
)

type (
	runKey    struct{}
	exemptKey struct{}
)

// run is the context of one call of a handler. Through it, a layer of pgmill's
// that stands further inside tells the one that owns the transaction what it saw.
type run struct {
	context.Context
	id string // The message's.

	over, asked, left atomic.Bool
	failed            atomic.Pointer[error]
}

func (r *run) Value(key any) any {
	if key == (runKey{}) {
		return r
	}
	value := r.Context.Value(key)
	if _, isTx := value.(*txctx.Tx); isTx {
		r.asked.Store(true)
	}
	return value
}

// runOf returns the call of a handler that ctx belongs to, or nil.
func runOf(ctx context.Context) *run {
	if r, ok := ctx.Value(runKey{}).(*run); ok && !r.over.Load() {
		return r
	}
	return nil
}

// Inside reports whether msg already runs in a handler's transaction. A Pub/Sub in
// memory can carry such a context on to another handler, which does not count.
func Inside(msg *message.Message) bool {
	ctx := msg.Context()
	r := runOf(ctx)
	return r != nil && r.id == msg.UUID && message.HandlerNameFromCtx(r) == message.HandlerNameFromCtx(ctx)
}

// Join calls next for a message that is [Inside] a transaction. If that fails, the
// transaction does not commit, whatever the middleware in between makes of the error.
func Join(next message.HandlerFunc, msg *message.Message) ([]*message.Message, error) {
	r := runOf(msg.Context())
	before := r.failed.Swap(&errCutShort)
	produced, err := next(msg)
	if err != nil {
		before = new(failure.Safe(err))
	}
	r.failed.Store(before)
	return produced, err
}

// Leave says that the handler whose context this is has transactions of its own.
// If it may leave, and does not ask for the one around it, [Handler.Run] returns ErrLeft.
func Leave(ctx context.Context) {
	if r := runOf(ctx); r != nil {
		r.left.Store(true)
	}
}

// Exempt returns a context whose messages the inbox's plugin lets through untouched.
func Exempt(ctx context.Context) context.Context { return context.WithValue(ctx, exemptKey{}, true) }

// IsExempt reports whether ctx comes from Exempt.
func IsExempt(ctx context.Context) bool { return ctx.Value(exemptKey{}) != nil }
