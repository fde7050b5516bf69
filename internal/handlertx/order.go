package handlertx

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"sync/atomic"
	"unsafe"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"

	"github.com/pgmill/pgmill/internal/txctx"
)

var errRetryInside = fmt.Errorf("%w: inside the transaction, Retry would commit the writes of failed attempts; add Retry first", ErrOrder)

// call looks out for two of Watermill's own middlewares, which turn a failure
// into a success and do not say so.
func (h *Handler) call(msg *message.Message) ([]*message.Message, error) {
	var w *watcher
	if !h.cleared.Load() {
		w = &watcher{Context: msg.Context()}
		msg.SetContext(w)
	}
	earlier := ownPoisonReason(msg)

	produced, err := h.Next(msg)

	if w != nil && w.underRetry.Load() {
		return nil, errors.Join(errRetryInside, err)
	}
	if err != nil {
		return nil, err
	}
	if reason := msg.Metadata[middleware.ReasonForPoisonedKey]; reason != "" && unsafe.StringData(reason) != unsafe.StringData(earlier) {
		return nil, fmt.Errorf("%w: inside the transaction, PoisonQueue would record a failure as applied; add PoisonQueue first. The handler's error: %s", ErrOrder, reason)
	}
	if w != nil && w.inspected.Load() {
		h.cleared.Store(true)
	}
	return produced, nil
}

// ownPoisonReason moves the reason of an earlier poisoning to memory of its
// own. A requeued message may fail again in the same words, and then only their
// address shows that PoisonQueue wrote them anew.
func ownPoisonReason(msg *message.Message) string {
	reason := strings.Clone(msg.Metadata[middleware.ReasonForPoisonedKey])
	if reason != "" {
		msg.Metadata[middleware.ReasonForPoisonedKey] = reason
	}
	return reason
}

// watcher looks at the call stack whenever the transaction is taken from it.
// Retry leaves no other trace, and only a handler that uses the transaction
// can be harmed by it.
type watcher struct {
	context.Context
	inspected, underRetry atomic.Bool
}

func (w *watcher) Value(key any) any {
	value := w.Context.Value(key)
	if _, ok := value.(*txctx.Tx); ok {
		w.inspect()
	}
	return value
}

func (w *watcher) inspect() {
	var callers [256]uintptr
	frames := runtime.CallersFrames(callers[:runtime.Callers(0, callers[:])])
	retry := false
	for more := true; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		retry = retry || strings.HasSuffix(frame.File, "/message/router/middleware/retry.go")
		// A stack that never reaches the call is another goroutine's.
		if strings.HasSuffix(frame.Function, "handlertx.(*Handler).call") {
			w.inspected.Store(true)
			if retry {
				w.underRetry.Store(true)
			}
			return
		}
	}
}
