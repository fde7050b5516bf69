package outboxforwarder

import (
	"errors"
	"net"
	"sync"
	"time"

	"github.com/pgmill/pgmill/internal/failure"
)

// isOutage reports whether err says by itself that the destination is away.
func isOutage(err error) bool {
	netErr, ok := errors.AsType[*net.OpError](err)
	return ok && netErr.Op == "dial" || failure.IsOutage(err)
}

// health tells a refused message from an outage when the error does not.
//
// A failure is the message's own only if others got through since it first
// failed, and nothing else has failed without such proof since they did.
type health struct {
	mu sync.Mutex
	// succeeded is when the latest call that succeeded began.
	succeeded time.Time
	doubtful  bool
}

func (h *health) success(began time.Time) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.doubtful = false; began.After(h.succeeded) {
		h.succeeded = began
	}
}

// doubt records a failure that may be the destination's.
func (h *health) doubt() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.doubtful = true
}

// blames reports whether a message that has just failed on its own is at fault.
// Once blamed, it stays so while nothing else fails, or the last message in an
// idle outbox would never be parked.
func (h *health) blames(firstFailed time.Time, blamedBefore bool) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.doubtful = h.doubtful || !blamedBefore && !h.succeeded.After(firstFailed)
	return !h.doubtful
}
