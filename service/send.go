package service

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"reflect"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/envelopemarshal"
	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/txctx"
	"github.com/pgmill/pgmill/internal/wire"
)

// SendOption changes one event or command.
type SendOption func(*outgoing) error

type outgoing struct {
	*message.Message
	keyHeader string
	// named says that the caller chose the id.
	named   bool
	awaited bool
}

// At delays the message until a time. One in the past means now.
func At(due time.Time) SendOption {
	return func(o *outgoing) error {
		delete(o.Metadata, wire.DelayedFor)
		o.Metadata[wire.DelayedUntil] = due.UTC().Format(time.RFC3339Nano)
		return nil
	}
}

// After delays the message by d, on the database's clock.
func After(d time.Duration) SendOption {
	return func(o *outgoing) error {
		delete(o.Metadata, wire.DelayedUntil)
		o.Metadata[wire.DelayedFor] = d.String()
		return nil
	}
}

// ID sets the message's id. A delayed command replaces a waiting one with its id,
// and [Service.Cancel] takes the same.
// Of events with one id, a handler gets the first.
func ID(id string) SendOption {
	return func(o *outgoing) error {
		if id == "" {
			return failure.Config("ID", "it is empty")
		}
		o.UUID, o.Metadata[wire.MessageID], o.named = id, id, true
		return nil
	}
}

// Key keeps the message in order with the others that have this key. The default
// is the aggregate id of an envelopemarshal.Aggregated, and otherwise there is none.
func Key(key string) SendOption {
	return func(o *outgoing) error {
		o.Metadata[o.keyHeader] = key
		return nil
	}
}

// Awaited keeps a command's result for [Await].
func Awaited() SendOption {
	return func(o *outgoing) error {
		o.awaited = true
		intentstore.WantResult(o.Message)
		return nil
	}
}

func (s *Service) marshal(ctx context.Context, value any, keyHeader string, opts []SendOption) (*outgoing, error) {
	msg, err := s.contracts.Marshal(value)
	if err != nil {
		return nil, err
	}
	msg.SetContext(ctx)
	s.session.save(ctx, msg.Metadata)
	o := &outgoing{Message: msg, keyHeader: cmp.Or(keyHeader, s.config.PGMQ.Subscriber.KeyHeader, s.config.Consumer.KeyHeader, wire.AggregateID)}
	o.named = reflect.PointerTo(reflect.Indirect(reflect.ValueOf(value)).Type()).Implements(identified)
	for _, apply := range opts {
		if apply == nil {
			return nil, failure.Config("SendOption", "it is nil")
		}
		if err := apply(o); err != nil {
			return nil, err
		}
	}
	return o, nil
}

var identified = reflect.TypeFor[envelopemarshal.Identified]()

// Publish writes an event to the outbox, in ctx's transaction or in one of its
// own. The event is a value of a type in the contracts, or a pointer to one.
func (s *Service) Publish(ctx context.Context, event any, opts ...SendOption) error {
	msg, err := s.marshal(ctx, event, s.config.Forwarder.KeyHeader, opts)
	if err != nil {
		return err
	}
	if msg.awaited {
		return failure.Config("Awaited", "an event has no result; it is an option of Send")
	}
	return s.publish(msg.Metadata[wire.Name], msg.Message)
}

// Send records a command, in ctx's transaction or in one of its own. If this
// service has its handler, the command is for this service. Otherwise it waits
// for any service in the schema that has one.
//
// If it would replace a command that is running, the error is
// intentstore.ErrStarted, and the transaction stays usable.
func (s *Service) Send(ctx context.Context, command any, opts ...SendOption) error {
	_, err := s.send(ctx, command, opts)
	return err
}

func (s *Service) send(ctx context.Context, command any, opts []SendOption) (id string, err error) {
	o, err := s.marshal(ctx, command, s.config.Intents.KeyHeader, opts)
	if err != nil {
		return "", err
	}
	msg := o.Message
	if o.named {
		msg.UUID = s.own(msg.UUID)
		msg.Metadata[wire.MessageID] = msg.UUID
	}
	return msg.UUID, s.dispatch(msg.Metadata[wire.Name], msg)
}

// Cancel withdraws the command with this id, in ctx's transaction or in one of its
// own. It is no error if there is none. If the command is running, the error is
// intentstore.ErrStarted, and the transaction stays usable.
func (s *Service) Cancel(ctx context.Context, id string) error {
	return s.inTx(ctx, func(ctx context.Context) error {
		_, err := s.commands.Cancel(ctx, s.own(id))
		return err
	})
}

// Call sends a command and returns the result of its [HandleCall], whichever
// replica runs it. The errors are those of [Await]. ctx must carry no transaction.
func Call[Result any](ctx context.Context, s *Service, command any, opts ...SendOption) (result Result, err error) {
	if txctx.From(ctx) != nil {
		return result, fmt.Errorf("call %T: %w", command, intentstore.ErrAwaitInTx)
	}
	id, err := s.send(ctx, command, append([]SendOption{Awaited()}, opts...))
	if err != nil {
		return result, err
	}
	return await[Result](ctx, s, id)
}

// Await returns the result of a command that was sent with [Awaited] and has
// been committed. The error is intentstore.ErrKept if it failed for good, and
// intentstore.ErrNotFound if it was cancelled. The end of ctx does not cancel it.
func Await[Result any](ctx context.Context, s *Service, id string) (Result, error) {
	return await[Result](ctx, s, s.own(id))
}

func await[Result any](ctx context.Context, s *Service, id string) (result Result, err error) {
	if s.test != nil && s.test.Start != nil {
		s.test.Start()
	}
	encoded, err := s.commands.Await(ctx, id)
	if err != nil || len(encoded) == 0 {
		return result, err
	}
	if err := json.Unmarshal(encoded, &result); err != nil {
		return result, fmt.Errorf("decode the result of command %.80q: %w", id, err)
	}
	return result, nil
}
