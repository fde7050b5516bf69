package inboxmiddleware

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/handlertx"
	"github.com/pgmill/pgmill/internal/intents"
	"github.com/pgmill/pgmill/internal/memo"
	"github.com/pgmill/pgmill/internal/wire"
)

// Plugin puts every handler of a router in the inbox, under the handler's name.
// Inside the handler, pgmill.Tx is the transaction that holds the mark. It stands
// innermost, in whatever order the router's other middleware was added.
//
// It leaves alone the handlers that have a transaction already: those under
// [Inbox.Middleware], a [Receiver]'s, and the commands of an intent runner.
// Router.Run returns the error of an option that cannot work.
func (in *Inbox) Plugin(opts ...Option) message.RouterPlugin {
	return func(router *message.Router) error {
		if _, err := in.options(opts); err != nil {
			return err
		}
		router.AddMiddleware(func(next message.HandlerFunc) message.HandlerFunc {
			once := in.PerHandler(opts...)(next)
			return func(msg *message.Message) ([]*message.Message, error) {
				switch {
				case handlertx.Inside(msg):
					return handlertx.Join(next, msg)
				case handlertx.IsExempt(msg.Context()):
					return next(msg)
				}
				return once(msg)
			}
		})
		return nil
	}
}

// Middleware applies each message of one handler once, under the given consumer
// name. The name is stored: under a new one, old messages would be applied again.
//
// Add it after all other middleware. It refuses to serve a second handler, which
// would take the first one's marks for its own: for a whole router, see
// [Inbox.Plugin].
//
// Like the router's own methods, it panics on an argument that cannot work. The
// value is an error that matches pgmill.ErrConfig.
func (in *Inbox) Middleware(consumerName string, opts ...Option) message.HandlerMiddleware {
	c, err := in.newConsumer(consumerName, opts)
	if err != nil {
		panic(err)
	}
	var claim sync.Once
	var owner string
	return wrap(func(handlerName string) (*consumer, error) {
		if claim.Do(func() { owner = handlerName }); owner != handlerName {
			return nil, failure.Config("consumer", "handlers %q and %q share the middleware of %q, so a message that one has applied would never reach the other; give each its own, or use Plugin",
				owner, handlerName, consumerName)
		}
		return c, nil
	})
}

// PerHandler is [Inbox.Middleware] under the name of each handler that it is
// added to. Unlike [Inbox.Plugin], it stands where it was added.
func (in *Inbox) PerHandler(opts ...Option) message.HandlerMiddleware {
	if _, err := in.options(opts); err != nil {
		panic(err)
	}
	return wrap(func(handlerName string) (*consumer, error) { return in.newConsumer(handlerName, opts) })
}

// wrap asks for a handler's consumer at its first message, since a middleware
// learns the handler's name no sooner.
func wrap(consumerFor func(handlerName string) (*consumer, error)) message.HandlerMiddleware {
	return func(next message.HandlerFunc) message.HandlerFunc {
		var (
			once    sync.Once
			c       *consumer
			refusal error
			// delegated has the names of the messages that next passes to an inbox of its own.
			delegated memo.Map[string, *atomic.Bool]
		)
		handler := &handlertx.Handler{Next: next, MayLeave: true}
		return func(msg *message.Message) ([]*message.Message, error) {
			leaveOuterInbox(msg)
			passedOn := delegated.Get(msg.Metadata[wire.Name], func() *atomic.Bool { return new(atomic.Bool) })
			if passedOn.Load() || intents.IsCommand(msg) {
				return next(msg)
			}
			ctx := delivery.Ensure(msg)
			once.Do(func() { c, refusal = consumerFor(message.HandlerNameFromCtx(ctx)) })
			err := refusal
			if err == nil {
				err = c.apply(msg, handler)
			}
			if errors.Is(err, handlertx.ErrLeft) {
				passedOn.Store(true)
				err = nil
			}
			delivery.Report(ctx, err)
			// The panic belongs to an outer Recoverer, which will not see its stack.
			if p, ok := errors.AsType[*handlertx.Panic](err); ok {
				c.inbox.logger.Error("Handler panicked, rolled back", p, watermill.LogFields{"consumer": c.name, "message_uuid": msg.UUID})
				panic(p.Value)
			}
			return nil, err
		}
	}
}

// leaveOuterInbox tells an inbox around this one to keep no mark of its own. That
// would hide the message from a consumer which is added here later.
func leaveOuterInbox(msg *message.Message) {
	if handlertx.Inside(msg) {
		handlertx.Leave(msg.Context())
	}
}
