package handlertx

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"sync/atomic"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/txctx"
)

var errRetryInside = fmt.Errorf("%w: inside the transaction, Retry would commit the writes of failed attempts; add Retry first", ErrOrder)

// callWatched looks out for two of Watermill's own middlewares, which turn a
// failure into a success and do not say so.
func (h *Handler) callWatched(r *run, msg *message.Message) ([]*message.Message, error) {
	earlier := msg.Metadata[middleware.ReasonForPoisonedKey]
	var w *watcher
	if !h.cleared.Load() || earlier != "" {
		w = &watcher{Context: r, requeued: earlier != ""}
		msg.SetContext(w)
	}

	produced, err := h.Next(msg)
	err = failure.Safe(err)

	reason := msg.Metadata[middleware.ReasonForPoisonedKey]
	switch hidden := r.failed.Load(); {
	case w != nil && w.underRetry.Load():
		return nil, errors.Join(errRetryInside, err)
	case err != nil:
		return nil, err
	case reason != "" && (reason != earlier || w.poisoned.Load()):
		return nil, fmt.Errorf("%w: inside the transaction, PoisonQueue would record a failure as applied; add PoisonQueue first. The handler's error: %s", ErrOrder, reason)
	case hidden != nil:
		return nil, fmt.Errorf("%w: a middleware inside the transaction hid a failure; add it first. The handler's error: %w", ErrOrder, *hidden)
	}
	if w != nil && w.inspected.Load() {
		h.cleared.Store(true)
	}
	return produced, nil
}

// watcher looks at the call stack when the transaction is taken from it, since
// Retry leaves no other trace and only a handler that uses the transaction can be
// harmed by it. PoisonQueue leaves none either if a requeued message fails in the
// same words again, but it reads the context.
type watcher struct {
	context.Context
	requeued                        bool
	inspected, underRetry, poisoned atomic.Bool
}

func (w *watcher) Value(key any) any {
	value := w.Context.Value(key)
	if _, isTx := value.(*txctx.Tx); isTx || w.requeued {
		w.inspect(isTx)
	}
	return value
}

func (w *watcher) inspect(usesTx bool) {
	var callers [256]uintptr
	frames := runtime.CallersFrames(callers[:runtime.Callers(0, callers[:])])
	retry, poison := false, false
	for more := true; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		retry = retry || strings.HasSuffix(frame.File, "/message/router/middleware/retry.go")
		poison = poison || strings.HasSuffix(frame.Function, "middleware.poisonQueue.publishPoisonMessage")
		// A stack that never reaches the call is another goroutine's.
		if strings.HasSuffix(frame.Function, "handlertx.(*Handler).callWatched") {
			w.inspected.CompareAndSwap(false, usesTx)
			w.underRetry.CompareAndSwap(false, usesTx && retry)
			w.poisoned.CompareAndSwap(false, poison)
			return
		}
	}
}
