package inboxmiddleware

import (
	"errors"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/handlertx"
)

// Errors to be matched with errors.Is. After any of them the message is not
// marked as applied.
var (
	// ErrNoMessageID means that a message has neither a UUID nor a messageId
	// header, so its repeats cannot be told from other messages. It is permanent.
	ErrNoMessageID = errors.New("inboxmiddleware: the message has no id")
	// ErrNoOutbox means that a handler returned messages and Config.Outbox is nil.
	ErrNoOutbox = handlertx.ErrNoOutbox
	// ErrTxUnusable means that a handler reported success, but left a
	// transaction that cannot commit.
	ErrTxUnusable = handlertx.ErrUnusable
	// ErrMiddlewareOrder means that a middleware which hides failures runs
	// inside the inbox.
	ErrMiddlewareOrder = handlertx.ErrOrder
	// ErrNoHandler means that a queue was bound to a name that no handler wants.
	ErrNoHandler = errors.New("inboxmiddleware: no handler")
)

var (
	errNoID = failure.Permanent(ErrNoMessageID)
	// errRepeat is the outcome of a message that was applied before.
	errRepeat = errors.New("inboxmiddleware: repeat")

	errHeld       = errors.New("inboxmiddleware: another transaction holds the message's mark")
	errUnanswered = errors.New("inboxmiddleware: the connection was lost at the commit")
)
