package inboxmiddleware

import (
	"errors"
	"fmt"
	"runtime/debug"

	"github.com/pgmill/pgmill/internal/failure"
)

// Errors to be matched with errors.Is. After any of them the message is not
// marked as applied.
var (
	// ErrNoMessageID means that a message has neither a UUID nor a messageId
	// header, so its repeats cannot be told from other messages. It is permanent.
	ErrNoMessageID = errors.New("inboxmiddleware: the message has no id")
	// ErrNoOutbox means that a handler returned messages and Config.Outbox is nil.
	ErrNoOutbox = errors.New("inboxmiddleware: the handler returned messages, but Config.Outbox is not set")
	// ErrTxUnusable means that a handler reported success, but left a
	// transaction that cannot commit.
	ErrTxUnusable = errors.New("inboxmiddleware: the handler left the transaction unusable")
	// ErrMiddlewareOrder means that a middleware which hides failures runs
	// inside the inbox.
	ErrMiddlewareOrder = errors.New("inboxmiddleware: wrong order of middleware")
	// ErrNoHandler means that a queue was bound to a name that no handler wants.
	ErrNoHandler = errors.New("inboxmiddleware: no handler")
)

var (
	errNoID = failure.Permanent(ErrNoMessageID)
	// errRepeat is the outcome of a message that was applied before.
	errRepeat = errors.New("inboxmiddleware: repeat")

	errAborted = fmt.Errorf("%w: a statement failed and its error was not returned; to carry on after one, run it in pgmill.InTx", ErrTxUnusable)
	errEnded   = fmt.Errorf("%w: only the inbox may commit it or roll it back", ErrTxUnusable)
	errBusy    = fmt.Errorf("%w: rows or batch results were not closed", ErrTxUnusable)
	errClosed  = fmt.Errorf("%w: its connection is closed", ErrTxUnusable)
)

// panicError carries a handler's panic past the rollback.
type panicError struct {
	value any
	stack []byte
}

func (p *panicError) Error() string {
	return fmt.Sprintf("inboxmiddleware: the handler panicked: %v\n%s", p.value, p.stack)
}

// catch is deferred, and turns a panic into an error.
func catch(err *error) {
	if value := recover(); value != nil {
		*err = &panicError{value, debug.Stack()}
	}
}
