package service

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/standin"
	"github.com/pgmill/pgmill/internal/wire"
)

const (
	// ownPrefix starts the names of the handlers that the service names itself.
	ownPrefix    = "pgmill."
	maxNameBytes = 200
)

type kind int

const (
	event kind = iota
	batch
	everyReplica
	command
)

type handler struct {
	kind        kind
	name, topic string
	// handle decodes the messages, of which only a batch has several, and calls the user's function.
	handle func(context.Context, []*message.Message) error
}

func (h handler) one(msg *message.Message) error {
	return h.handle(cqrs.CtxWithOriginalMessage(msg.Context(), msg), []*message.Message{msg})
}

// registry is what has been registered, for Run to hand to the plugins.
type registry struct {
	handlers  []handler
	commands  map[string]policy // By topic.
	schedules []intentstore.Schedule
	relayed   []string // The topics to broadcast.
	onMissed  []func(context.Context)
	mistakes  []error
}

// register runs add, and keeps its error for Run to report.
func (s *Service) register(call string, add func(*registry) error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.started {
		s.stop(failure.Config(call, "was called after Run, and would have no effect; register everything first"))
	} else if err := add(&s.registry); err != nil {
		s.registry.mistakes = append(s.registry.mistakes, fmt.Errorf("%s: %w", call, err))
	}
}

// On handles the event T. The handler runs in the inbox's transaction, which
// pgmill.Tx returns, so what it writes, publishes and sends happens once.
//
// The name must be unique in the service, and is stored: under a new one, a
// repeated event would be applied again.
func On[T any](s *Service, name string, handle func(ctx context.Context, event *T) error) {
	s.register(fmt.Sprintf("On(%.80q)", name), func(r *registry) error {
		return addNamed(s, r, event, name, single(handle))
	})
}

// OnBatch is [On] for as many events as are waiting, in one transaction. Repeats
// are left out, and each key's events are in order.
//
// If a batch fails, the handler is called with parts of it until the event at
// fault is found. So it should have no effect outside the transaction.
func OnBatch[T any](s *Service, name string, handle func(ctx context.Context, events []*T) error) {
	s.register(fmt.Sprintf("OnBatch(%.80q)", name), func(r *registry) error {
		return addNamed(s, r, batch, name, handle)
	})
}

func addNamed[T any](s *Service, r *registry, k kind, name string, handle func(context.Context, []*T) error) error {
	h, err := newHandler(s, k, handle)
	switch {
	case err != nil:
		return err
	case name == "" || len(name) > maxNameBytes || !wire.IsText(name) || strings.ContainsAny(name, "\r\n"):
		return failure.Config("name", "it must be one line of 1 to %d bytes", maxNameBytes)
	case strings.HasPrefix(name, ownPrefix):
		return failure.Config("name", "those that start with %q are pgmill's", ownPrefix)
	case slices.ContainsFunc(r.handlers, func(other handler) bool { return other.name == name }):
		return failure.Config("name", "another handler has it; give each its own")
	}
	h.name = name
	r.handlers = append(r.handlers, h)
	return nil
}

func newHandler[T any](s *Service, k kind, handle func(context.Context, []*T) error) (handler, error) {
	if handle == nil {
		return handler{}, failure.Config("handler", "the function is nil")
	}
	topic, err := topicOf[T](s)
	return handler{kind: k, topic: topic, handle: func(ctx context.Context, msgs []*message.Message) error {
		values := make([]*T, len(msgs))
		for i, msg := range msgs {
			values[i] = new(T)
			if err := s.contracts.Unmarshal(msg, values[i]); err != nil {
				return err
			}
		}
		return handle(ctx, values)
	}}, err
}

func topicOf[T any](s *Service) (string, error) {
	topic, err := s.contracts.HandlerTopic(new(T))
	return topic, asMistake(err)
}

// asMistake makes err match pgmill.ErrConfig, as every mistake in registration does.
func asMistake(err error) error {
	if err == nil || errors.Is(err, failure.ErrConfig) {
		return err
	}
	return fmt.Errorf("%w: %w", failure.ErrConfig, err)
}

func single[T any](handle func(context.Context, *T) error) func(context.Context, []*T) error {
	if handle == nil {
		return nil
	}
	return func(ctx context.Context, values []*T) error { return handle(ctx, values[0]) }
}

// registered serves pgmilltest.
func (s *Service) registered() standin.Registered {
	s.mu.Lock()
	defer s.mu.Unlock()
	r := &s.registry
	all := standin.Registered{Mistakes: errors.Join(r.mistakes...)}
	for _, h := range r.handlers {
		all.Handlers = append(all.Handlers, standin.Handler{Name: h.name, Topic: h.topic, Handle: s.session.restored(h.one)})
		all.EveryReplica = all.EveryReplica || h.kind == everyReplica
	}
	return all
}
