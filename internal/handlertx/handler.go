// Package handlertx runs a Watermill handler inside a transaction that pgmill
// commits, and makes sure that no failure of the handler's passes for a success.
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

// Errors that the public packages export.
var (
	ErrNoOutbox = errors.New("pgmill: the handler returned messages, but Config.Outbox is not set")
	ErrUnusable = errors.New("pgmill: the handler left the transaction unusable")
	ErrOrder    = errors.New("pgmill: wrong order of middleware")
)

// ErrNoTopic means that returned messages have nowhere to go.
var ErrNoTopic = failure.Config("publish topic", "the handler returned messages, but was added to the router without one")

var errNacked = errors.New("pgmill: the handler nacked the message")

// Panic carries a handler's panic past the rollback.
type Panic struct {
	Value any
	stack []byte
}

func (p *Panic) Error() string {
	return fmt.Sprintf("pgmill: the handler panicked: %v\n%s", p.Value, p.stack)
}

// Tx is a transaction as far as running one handler goes.
type Tx interface {
	// Shared is what the handler finds in its context.
	Shared() *txctx.Tx
	// Usable returns an error if the handler has left it unable to commit.
	Usable() error
}

// Handler is a handler, with whatever middleware runs inside its transaction.
type Handler struct {
	Next message.HandlerFunc
	// cleared records that the handler was seen to run with no Retry around it.
	// A chain never changes, so later messages are not watched.
	cleared atomic.Bool
}

// Run calls the handler in tx, and writes the messages that it returns to
// outbox. After an error, which may be a *[Panic], tx must not commit. msg's
// context is left as it was found.
func (h *Handler) Run(ctx context.Context, tx Tx, msg *message.Message, outbox message.Publisher) (err error) {
	defer msg.SetContext(msg.Context())
	defer func() {
		if value := recover(); value != nil {
			err = &Panic{value, debug.Stack()}
		}
	}()
	ctx = txctx.With(ctx, tx.Shared())
	msg.SetContext(ctx)

	produced, err := h.call(msg)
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
	if err := tx.Usable(); err != nil || len(produced) == 0 {
		return err
	}
	return publish(ctx, outbox, produced)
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
