package service

import (
	"context"
	"fmt"
	"maps"
	"net/url"
	"strings"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/txctx"
)

// sessionPrefix starts the headers that hold a session's values.
const sessionPrefix = "session."

// Session carries a user or a tenant from the context in which a message is
// published or sent to that of its handler. Any of the hooks may be nil.
type Session struct {
	// Save returns the values that travel with an event, a command or a timer.
	// They are stored as headers, so leave secrets out.
	Save func(ctx context.Context) map[string]string
	// Restore returns the handler's context, which must derive from ctx. A message
	// without a session, such as a schedule's, has no values.
	Restore func(ctx context.Context, values map[string]string) (context.Context, error)
	// Begin runs at the start of each handler's transaction, under the restored
	// context. It is the place for the settings that row-level security reads.
	Begin func(ctx context.Context) error
}

// WithSession sets the session's hooks. An error from one fails the message as
// its handler's would.
func WithSession(session Session) Option {
	return func(o *options) error {
		o.session = session
		return nil
	}
}

// save replaces any session in metadata, as a copy of another message's has, with that of ctx.
func (s Session) save(ctx context.Context, metadata message.Metadata) {
	if s.Save == nil {
		return
	}
	maps.DeleteFunc(metadata, func(header, _ string) bool { return strings.HasPrefix(header, sessionPrefix) })
	for name, value := range s.Save(ctx) {
		metadata[sessionPrefix+name] = value
	}
}

func sessionOf(msg *message.Message) map[string]string {
	values := map[string]string{}
	for header, value := range msg.Metadata {
		if name, ok := strings.CutPrefix(header, sessionPrefix); ok {
			values[name] = value
		}
	}
	return values
}

// restore puts msg's session in its context.
func (s Session) restore(msg *message.Message) error {
	if s.Restore == nil {
		return nil
	}
	return safely(func() error {
		ctx, err := s.Restore(msg.Context(), sessionOf(msg))
		if err != nil {
			return fmt.Errorf("restore the session: %w", failure.Safe(err))
		}
		if ctx == nil {
			return failure.Config("Session.Restore", "it returned no context")
		}
		msg.SetContext(ctx)
		return nil
	})
}

// safely calls the user's code where no router would catch its panic.
func safely(call func() error) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("panic: %v", value)
		}
	}()
	return failure.Safe(call())
}

// restoring is the outermost middleware, so that all others and the pool's hooks see the session.
func (s Session) restoring(next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		if err := s.restore(msg); err != nil {
			return nil, err
		}
		return next(msg)
	}
}

// restored is restoring for a handler outside the router.
func (s Session) restored(next message.NoPublishHandlerFunc) message.NoPublishHandlerFunc {
	return func(msg *message.Message) error {
		if err := s.restore(msg); err != nil {
			return err
		}
		return next(msg)
	}
}

func (s Session) begin(ctx context.Context) error {
	if s.Begin == nil || txctx.From(ctx) == nil {
		return nil
	}
	if err := s.Begin(ctx); err != nil {
		return fmt.Errorf("begin the session: %w", failure.Safe(err))
	}
	return nil
}

// beginning is the middleware inside the inbox and the runner.
func (s Session) beginning(next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		if err := s.begin(msg.Context()); err != nil {
			return nil, err
		}
		return next(msg)
	}
}

// begun is beginning for a batch.
func (s Session) begun(h handler) handler {
	handle := h.handle
	h.handle = func(ctx context.Context, msgs []*message.Message) error {
		if err := s.begin(ctx); err != nil {
			return err
		}
		return handle(ctx, msgs)
	}
	return h
}

type batchFunc = func([]*message.Message) []error

// apart gives apply the messages of one session at a time.
func (s Session) apart(apply batchFunc) batchFunc {
	if s.Restore == nil && s.Begin == nil {
		return apply
	}
	return func(msgs []*message.Message) []error {
		results := make([]error, len(msgs))
		held := map[int64]bool{} // The keys of which a message has failed.
		settle := func(i int, err error) {
			if results[i] = err; err != nil && keyOf(msgs[i]) != noKey {
				held[keyOf(msgs[i])] = true
			}
		}
		for _, group := range bySession(msgs) {
			var places []int
			var ready []*message.Message
			for _, i := range group {
				if held[keyOf(msgs[i])] {
					results[i] = failure.ErrSkipped
				} else if err := s.restore(msgs[i]); err != nil {
					settle(i, err)
				} else {
					places, ready = append(places, i), append(ready, msgs[i])
				}
			}
			if len(ready) > 0 {
				for n, err := range apply(ready) {
					settle(places[n], err)
				}
			}
		}
		return results
	}
}

const noKey = 0

func keyOf(msg *message.Message) int64 { return delivery.OriginOf(msg.Context()).Key }

// bySession returns the indexes of msgs in groups of one session. Taken in
// turn, the groups keep each key in order.
func bySession(msgs []*message.Message) (groups [][]int) {
	lastOfSession, lastOfKey := map[string]int{}, map[int64]int{}
	for i, msg := range msgs {
		values := url.Values{}
		for name, value := range sessionOf(msg) {
			values.Set(name, value)
		}
		session, key := values.Encode(), keyOf(msg)
		group, known := lastOfSession[session]
		if !known || key != noKey && group < lastOfKey[key] {
			group, groups = len(groups), append(groups, nil)
		}
		groups[group] = append(groups[group], i)
		lastOfSession[session], lastOfKey[key] = group, group
	}
	return groups
}
