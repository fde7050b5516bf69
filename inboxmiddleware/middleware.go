package inboxmiddleware

import (
	"errors"
	"sync"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/handlertx"
)

// Middleware applies each message once for the named consumer. Inside the
// handler, pgmill.Tx is the transaction that holds the mark. The name is
// stored: under a new one, old messages would be applied again.
//
// Add it to one handler, after Retry and PoisonQueue. It refuses to serve a
// second, which would take the first one's marks for its own: for a whole
// router, see [Inbox.PerHandler].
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
			return nil, failure.Config("consumer", "handlers %q and %q share the middleware of %q, so a message that one has applied would never reach the other; give each its own, or use PerHandler",
				owner, handlerName, consumerName)
		}
		return c, nil
	})
}

// PerHandler is [Inbox.Middleware] for a whole router, such as one that cqrs
// processors add handlers to. Each handler's name is its consumer name.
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
		)
		handler := &handlertx.Handler{Next: next}
		return func(msg *message.Message) ([]*message.Message, error) {
			ctx := delivery.Ensure(msg)
			once.Do(func() { c, refusal = consumerFor(message.HandlerNameFromCtx(ctx)) })
			err := refusal
			if err == nil {
				err = c.apply(msg, handler)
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
