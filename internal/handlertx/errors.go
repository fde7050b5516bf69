package handlertx

import (
	"errors"
	"fmt"

	"github.com/pgmill/pgmill/internal/failure"
)

// Errors that the public packages export.
var (
	ErrNoOutbox = errors.New("pgmill: the handler returned messages, but Config.Outbox is not set")
	ErrUnusable = errors.New("pgmill: the handler left the transaction unusable")
	ErrOrder    = errors.New("pgmill: wrong order of middleware")
)

// The ways in which a handler can leave its transaction unusable.
var (
	ErrAborted = fmt.Errorf("%w: a statement failed and its error was not returned; to carry on after one, run it in pgmill.InTx", ErrUnusable)
	ErrEnded   = fmt.Errorf("%w: only pgmill may commit it or roll it back", ErrUnusable)
	ErrClosed  = fmt.Errorf("%w: its connection is closed", ErrUnusable)
	errBusy    = fmt.Errorf("%w: rows or batch results were not closed", ErrUnusable)
)

// ErrNoTopic means that returned messages have nowhere to go.
var ErrNoTopic = failure.Config("publish topic", "the handler returned messages, but was added to the router without one")

// ErrLeft is the result of a handler that succeeded after [Leave] and never
// asked for its transaction, which is not to commit.
var ErrLeft = errors.New("pgmill: the handler has transactions of its own")

var (
	errNacked    = errors.New("pgmill: the handler nacked the message")
	errCutShort  = errors.New("pgmill: the handler panicked, and a middleware inside the transaction hid it")
	errExhausted = errors.New("pgmill: every connection of the pool has been taken for a whole lease; in a handler, use its transaction and not the pool, or enlarge the pool")
)

// Panic carries a handler's panic past the rollback.
type Panic struct {
	Value any
	stack []byte
}

func (p *Panic) Error() string {
	return fmt.Sprintf("pgmill: the handler panicked: %v\n%s", p.Value, p.stack)
}

// explained puts cause in front of err, which may only be its symptom.
func explained(cause, err error) error {
	switch {
	case cause == nil || errors.Is(err, cause):
		return err
	case err == nil:
		return cause
	}
	return fmt.Errorf("%w (and then: %w)", cause, err)
}
