package transport

import (
	"errors"

	"github.com/pgmill/pgmill/transport/internal/aside"
)

type (
	// Shelf holds dead letters or unrouted messages. Its methods are the same on
	// every transport:
	//
	//	Count(ctx) (int, error)
	//	List(ctx, limit int) ([]Entry, error)  // oldest first
	//	Resend(ctx, Selection) (int, error)    // replay, or route again
	//	Discard(ctx, Selection) (int, error)
	//
	// Resend and Discard return how many entries left the shelf.
	Shelf = aside.Shelf
	// Entry is a message on a [Shelf], with the fields Ref, MessageID, Topic,
	// Reason, Attempts, At, Metadata and Payload.
	Entry = aside.Entry
	// Selection chooses entries: All of them, or those with the given Refs. The
	// zero value chooses none.
	Selection = aside.Selection
)

// DeadLetters returns the messages that this service's handlers gave up on.
func (t *Transport) DeadLetters() Shelf {
	if t.config.queueName() == "" {
		return aside.Unavailable{Err: errNoService}
	}
	if c, ok := t.carrier.(*pgmqCarrier); ok {
		return c.DeadLetters()
	}
	return aside.Unavailable{Err: errors.ErrUnsupported}
}

// Unrouted returns the messages that were published to a topic that no service
// had subscribed to.
func (t *Transport) Unrouted() Shelf { return t.carrier.Unrouted() }
