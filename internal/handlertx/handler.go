package handlertx

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"sync/atomic"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/txctx"
)

// Call calls handle with the transaction in its context. After an error, which
// may be a *[Panic], the transaction must not commit.
func (t *Tx) Call(ctx context.Context, handle func(context.Context) error) error {
	return t.call(ctx, &run{}, func(r *run) error { return handle(r) })
}

// Shared returns what a handler finds in its context, once the transaction has begun.
func (t *Tx) Shared() *txctx.Tx { return t.shared }

func (t *Tx) call(ctx context.Context, r *run, handle func(*run) error) (err error) {
	if t.sqlConn != nil {
		var interrupt context.CancelCauseFunc
		ctx, interrupt = context.WithCancelCause(ctx)
		defer interrupt(nil)
		t.mu.Lock()
		t.watch.interrupt = interrupt
		t.mu.Unlock()
	}
	r.Context = txctx.With(ctx, t.shared)
	defer func() {
		r.over.Store(true)
		if value := recover(); value != nil {
			err = &Panic{value, debug.Stack()}
		}
	}()
	err = failure.Safe(handle(r))

	unusable := t.usable()
	switch {
	case errors.Is(context.Cause(ctx), errExhausted):
		return explained(errExhausted, err)
	case err == nil || errors.Is(unusable, ErrEnded):
		return explained(unusable, err)
	}
	return explained(t.shared.Spoiled(), err)
}

// Handler is a router's handler, with whatever middleware runs inside its transaction.
type Handler struct {
	Next message.HandlerFunc
	// MayLeave lets the handler [Leave] its transaction.
	MayLeave bool
	// cleared records that the handler was seen to run with no Retry around it.
	// A chain never changes, so later messages are not watched.
	cleared atomic.Bool
}

// Run is [Tx.Call] for a message. It writes the messages that the handler returns
// to outbox, and leaves msg's context as it found it.
func (h *Handler) Run(ctx context.Context, tx *Tx, msg *message.Message, outbox message.Publisher) error {
	defer msg.SetContext(msg.Context())
	return tx.call(ctx, &run{id: msg.UUID}, func(r *run) error {
		msg.SetContext(r)
		produced, err := h.callWatched(r, msg)
		// An inner Timeout leaves its context on the message.
		if late := msg.Context().Err(); errors.Is(late, context.DeadlineExceeded) && !errors.Is(err, late) {
			if err == nil {
				return late
			}
			return fmt.Errorf("%w (%w)", err, late)
		}
		if err != nil {
			return err
		}
		select {
		case <-msg.Nacked():
			return errNacked
		default:
		}
		switch {
		case len(produced) > 0:
			if err := tx.usable(); err != nil {
				return err
			}
			return publish(r, outbox, produced)
		case h.MayLeave && r.left.Load() && !r.asked.Load():
			return ErrLeft
		}
		return nil
	})
}

// publish does inside the transaction what the router would do after it.
func publish(ctx context.Context, outbox message.Publisher, produced []*message.Message) error {
	if outbox == nil {
		return ErrNoOutbox
	}
	topic := message.PublishTopicFromCtx(ctx)
	if topic == "" {
		return ErrNoTopic
	}
	copies := make([]*message.Message, len(produced))
	for i, msg := range produced {
		copies[i] = msg.Copy()
		copies[i].SetContext(ctx)
	}
	if err := outbox.Publish(topic, copies...); err != nil {
		return fmt.Errorf("pgmill: write the returned messages to the outbox: %w", err)
	}
	return nil
}
