package inboxmiddleware

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/envelopemarshal"
	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/handlertx"
	"github.com/pgmill/pgmill/internal/wire"
)

// ReceiverConfig configures how a [Receiver] works as a publisher. Behind a
// subscriber, concurrency and order are the subscriber's.
type ReceiverConfig struct {
	// Concurrency is how many keys of one Publish call are handled at once. The
	// default is 32.
	Concurrency int
	// KeyHeader is the header whose value orders messages. It must be the
	// forwarder's. The default is aggregateId.
	KeyHeader string
}

// Receiver offers each message to every handler that wants its name. Each runs
// in its own inbox transaction: if one fails the others still commit, and the
// next delivery runs only the one that failed.
//
// Feed it from a subscription with [Receiver.Handle] or [Receiver.HandleBound],
// or straight from the outbox's forwarder, as a message.Publisher.
type Receiver struct {
	config ReceiverConfig
	logger watermill.LoggerAdapter

	mu     sync.RWMutex // Guards routes, whose slices are only appended to.
	routes map[string][]route
}

// route is a registered handler.
type route struct {
	consumer *consumer
	versions []int
	handle   *handlertx.Handler
}

// NewReceiver returns a Receiver with no handlers. The logger may be nil.
func NewReceiver(config ReceiverConfig, logger watermill.LoggerAdapter) (*Receiver, error) {
	if err := failure.Default("Concurrency", &config.Concurrency, 32); err != nil {
		return nil, err
	}
	config.KeyHeader = cmp.Or(config.KeyHeader, wire.AggregateID)
	if logger == nil {
		logger = watermill.NopLogger{}
	}
	return &Receiver{config: config, logger: logger, routes: map[string][]route{}}, nil
}

// Handler is a typed handler for [Receiver.Register]. Make one with [On].
type Handler struct {
	consumer string
	opts     []Option
	newEvent func() any
	handle   func(ctx context.Context, event any) error
}

// On returns a handler of the contract T, whose marks go under the consumer's
// name. In its context, pgmill.Tx is the inbox's transaction and
// cqrs.OriginalMessageFromCtx is the message.
func On[T any](consumerName string, handle func(ctx context.Context, event *T) error, opts ...Option) Handler {
	h := Handler{consumer: consumerName, opts: opts, newEvent: func() any { return new(T) }}
	if handle != nil {
		h.handle = func(ctx context.Context, event any) error { return handle(ctx, event.(*T)) }
	}
	return h
}

// Register adds a module's handlers, with the inbox that they run in and the
// contracts that they read by. On an error it adds none. Register every module
// before messages flow: a name that nobody wants yet is skipped.
func (r *Receiver) Register(inbox *Inbox, contracts *envelopemarshal.Marshaler, handlers ...Handler) error {
	if inbox == nil || contracts == nil {
		return failure.Config("Register", "it needs an inbox and contracts")
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	routes, versions := maps.Clone(r.routes), contracts.Versions()
	for _, h := range handlers {
		if h.handle == nil {
			return failure.Config("Handler", "%q has no function", h.consumer)
		}
		name, err := contracts.HandlerTopic(h.newEvent())
		if err != nil {
			return fmt.Errorf("inboxmiddleware: handler %q: %w", h.consumer, err)
		}
		if slices.ContainsFunc(routes[name], func(other route) bool {
			return other.consumer.name == h.consumer && other.consumer.inbox.schema == inbox.schema
		}) {
			return failure.Config("consumer", "%q already handles %s, and a second handler would take its marks for its own", h.consumer, name)
		}
		c, err := inbox.newConsumer(h.consumer, h.opts)
		if err != nil {
			return err
		}
		routes[name] = append(routes[name], route{c, versions[name], &handlertx.Handler{Next: h.reading(contracts)}})
	}
	r.routes = routes
	return nil
}

// reading decodes inside the inbox, so that a repeat is never decoded and each
// run gets an event of its own.
func (h Handler) reading(contracts *envelopemarshal.Marshaler) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		event := h.newEvent()
		if err := contracts.Unmarshal(msg, event); err != nil {
			return nil, err
		}
		return nil, h.handle(cqrs.CtxWithOriginalMessage(msg.Context(), msg), event)
	}
}

// Names returns the stable names that have a handler, sorted.
func (r *Receiver) Names() []string { return slices.Sorted(maps.Keys(r.Versions())) }

// Consumers returns the names of the consumers that handle a stable name, sorted.
func (r *Receiver) Consumers(name string) []string {
	var consumers []string
	for _, route := range r.routesOf(name) {
		consumers = append(consumers, route.consumer.name)
	}
	slices.Sort(consumers)
	return slices.Compact(consumers)
}

// Versions returns each of those names with every version that one of its
// handlers can read, oldest first.
func (r *Receiver) Versions() map[string][]int {
	r.mu.RLock()
	defer r.mu.RUnlock()
	byName := make(map[string][]int, len(r.routes))
	for name, routes := range r.routes {
		var versions []int
		for _, route := range routes {
			versions = append(versions, route.versions...)
		}
		slices.Sort(versions)
		byName[name] = slices.Compact(versions)
	}
	return byName
}

// Handle is the router handler for a queue that carries everything. It skips a
// name that no handler wants. It needs no inbox middleware around it.
func (r *Receiver) Handle(msg *message.Message) error { return r.handle(msg, false) }

// HandleBound is the router handler for a queue that is bound by name. There a
// name that no handler wants was asked for, perhaps by a newer instance of the
// service, so it fails with [ErrNoHandler]: it is retried, then dead-lettered.
func (r *Receiver) HandleBound(msg *message.Message) error { return r.handle(msg, true) }

func (r *Receiver) handle(msg *message.Message, bound bool) (err error) {
	leaveOuterInbox(msg)
	ctx := delivery.Ensure(msg)
	name := msg.Metadata[wire.Name]
	switch routes := r.routesOf(name); {
	case name == "":
		_, err = envelopemarshal.FromMessage(msg)
	case len(routes) == 0 && bound:
		err = fmt.Errorf("%w for %.255q, which this queue is bound to; register one or remove the binding", ErrNoHandler, name)
	default:
		err = r.offer(msg, name, routes)
	}
	delivery.Report(ctx, err)
	return err
}

func (r *Receiver) routesOf(name string) []route {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.routes[name]
}

// offer runs the handlers in turn, so that a message holds one connection at a time.
func (r *Receiver) offer(msg *message.Message, name string, routes []route) error {
	if len(routes) == 0 {
		r.logger.Trace("No handler wants the message, skipping", watermill.LogFields{"name": name, "message_uuid": msg.UUID})
	}
	var errs []error
	for _, route := range routes {
		if err := route.consumer.apply(msg, route.handle); err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", route.consumer.name, err))
		}
	}
	return errors.Join(errs...)
}
