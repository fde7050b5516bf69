package intentstore

import (
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"sync"
	"sync/atomic"

	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/handlertx"
	"github.com/pgmill/pgmill/internal/txctx"
	"github.com/pgmill/pgmill/internal/wire"
)

var errNoHandler = errors.New("no handler has wanted this command: no cqrs.CommandProcessor accepted it. " +
	"If its handler is a plain function, add that to the router as runner.Handler(fn); if it is a processor's, add runner.Middleware last")

// unwantedPasses is after how many offers in vain a command is logged. A few are
// usual where handlers share a topic.
const unwantedPasses = 10

// Handler makes fn the handler of a command, as [Runner.Middleware] describes. The
// command is done if fn returns nil. It needs no middleware, and works under any.
func (r *Runner) Handler(fn message.NoPublishHandlerFunc) message.NoPublishHandlerFunc {
	handle := r.PublishingHandler(func(msg *message.Message) ([]*message.Message, error) { return nil, fn(msg) })
	return func(msg *message.Message) error {
		_, err := handle(msg)
		return err
	}
}

// PublishingHandler is [Runner.Handler] for a function that returns messages. They
// go to Config.Outbox, and commit with the completion.
func (r *Runner) PublishingHandler(fn message.HandlerFunc) message.HandlerFunc {
	return r.Middleware(func(msg *message.Message) ([]*message.Message, error) {
		h := r.handling(msg.Context())
		if h == nil || h.id != msg.UUID || !handlertx.Inside(msg) {
			return fn(msg)
		}
		h.accepted.Store(true)
		return handlertx.Join(fn, msg)
	})
}

// handling takes the place of an offer in a handler's context, so that an inner
// layer of the middleware lets the command through.
type handling struct {
	id string
	tx *txctx.Tx
	// accepted is the sign without which a command does not complete.
	accepted atomic.Bool
}

func (r *Runner) handling(ctx context.Context) *handling {
	h, _ := ctx.Value(offerKey{r}).(*handling)
	return h
}

// ownID returns the id of the command whose transaction is in ctx, if any.
func (r *Runner) ownID(ctx context.Context) string {
	if h := r.handling(ctx); h != nil && txctx.Same(h.tx, txctx.From(ctx)) {
		return h.id
	}
	return ""
}

// maxKinds bounds what a handler remembers.
const maxKinds = 4096

// A kind is a command's name and version. Each command without a name is a kind
// of its own, since nothing says which others a processor would treat alike.
type kind struct {
	name, version string
	nameless      uint64
}

var kindSeed = maphash.MakeSeed()

func kindOf(msg *message.Message) kind {
	if name := msg.Metadata[wire.Name]; name != "" {
		return kind{name: name, version: msg.Metadata[wire.Version]}
	}
	return kind{nameless: maphash.Bytes(kindSeed, msg.Payload) ^ maphash.String(kindSeed, fmt.Sprint(msg.UUID, msg.Metadata))}
}

// A handler is a router's handler under the runner's middleware.
type handler struct {
	inTx handlertx.Handler

	mu      sync.Mutex // Guards the fields below.
	wants   map[kind]bool
	ignores bool // Some kind is not wanted.
}

func (r *Runner) newHandler(next message.HandlerFunc) *handler {
	h := &handler{wants: map[kind]bool{}}
	h.inTx.Next = func(msg *message.Message) ([]*message.Message, error) {
		current := r.handling(msg.Context())
		produced, err := next(msg)
		// A processor puts the message in its context once it has recognised the name.
		if cqrs.OriginalMessageFromCtx(msg.Context()) == msg {
			current.accepted.Store(true)
		}
		return produced, err
	}
	return h
}

// declines reports whether the handler is known to ignore commands like msg. It
// must then leave the hand-over alone, for another handler may have a copy. This
// also keeps a plain handler that gives no sign from running again and again.
func (h *handler) declines(msg *message.Message) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.ignores {
		return false
	}
	wanted, known := h.wants[kindOf(msg)]
	return known && !wanted
}

func (h *handler) learn(msg *message.Message, wanted bool) {
	if wanted && msg.Metadata[wire.Name] == "" {
		return
	}
	k := kindOf(msg)
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.wants) >= maxKinds {
		clear(h.wants)
	}
	h.wants[k], h.ignores = h.wants[k] || wanted, h.ignores || !wanted
}
