package intentstore

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/handlertx"
	"github.com/pgmill/pgmill/internal/txctx"
	"github.com/pgmill/pgmill/internal/wire"
)

var (
	errNoHandler = errors.New("no handler has wanted this command")
	errNoSign    = failure.Permanent(failure.Config("handler", "it acked a command with no sign of handling it, from behind other middleware; "+
		"add the runner's middleware last, or call intentstore.Handled, or use Runner.CommandMiddleware for a cqrs.CommandProcessor"))
)

// Handled says that the handler with this context has dealt with its command.
// It is only needed where other middleware stands between [Runner.Middleware]
// and a consumer handler that does not ask for its transaction.
//
// Such a handler cannot be told from that of a cqrs.CommandProcessor, which acks
// the commands that it does not know. So its intent is kept, not completed.
func Handled(ctx context.Context) { txctx.From(ctx) }

// witness is a context that notices when its transaction is asked for.
type witness struct {
	context.Context
	asked atomic.Bool
}

func (w *witness) Value(key any) any {
	value := w.Context.Value(key)
	if _, isTx := value.(*txctx.Tx); isTx {
		w.asked.Store(true)
	}
	return value
}

// maxKinds bounds what a handler remembers.
const maxKinds = 4096

type kind struct{ name, version string }

func kindOf(msg *message.Message) kind {
	return kind{msg.Metadata[wire.Name], msg.Metadata[wire.Version]}
}

// A handler is a router's handler under the runner's middleware.
type handler struct {
	next   message.HandlerFunc
	inTx   handlertx.Handler // Around call.
	nature nature
	// revealed says that an opaque handler has turned out to be a processor's.
	revealed atomic.Bool

	mu    sync.Mutex
	wants map[kind]bool
}

func newHandler(next message.HandlerFunc, n nature) *handler {
	h := &handler{next: next, nature: n}
	h.inTx.Next = h.call
	return h
}

// declines reports whether the handler is known to ignore commands like msg. It
// must then leave the hand-over alone, for another handler may have a copy.
func (h *handler) declines(msg *message.Message) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	wanted, known := h.wants[kindOf(msg)]
	return known && !wanted
}

func (h *handler) learn(k kind, wanted bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.wants == nil {
		h.wants = map[kind]bool{}
	}
	if k.name != "" && len(h.wants) < maxKinds {
		h.wants[k] = h.wants[k] || wanted
	}
}

// call runs the handler, and turns an ignored command into an error.
func (h *handler) call(msg *message.Message) (produced []*message.Message, err error) {
	k := kindOf(msg)
	w := &witness{Context: msg.Context()}
	msg.SetContext(w)
	if produced, err = h.next(msg); err != nil {
		return nil, err
	}
	// A processor puts the message in its context once it has recognised the name.
	accepted := cqrs.OriginalMessageFromCtx(msg.Context()) == msg
	if accepted && h.nature == opaque {
		h.revealed.Store(true)
	}
	switch {
	case h.nature == selective || h.revealed.Load():
		// Any other sign may be that of middleware in between.
		if h.learn(k, accepted); !accepted {
			return nil, errNoHandler
		}
	case h.nature == plain || w.asked.Load() || len(produced) > 0:
	// A processor's handlers are in a router, and have no topic to publish to.
	case message.HandlerNameFromCtx(w) != "" && message.PublishTopicFromCtx(w) == "":
		return nil, errNoSign
	}
	return produced, nil
}
