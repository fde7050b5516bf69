// Package aside is the one shape in which every transport shows its dead
// letters and unrouted messages.
package aside

import (
	"context"
	"strconv"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/failure"
)

// Entry is a message that waits for an operator.
type Entry struct {
	// Ref names the entry in a Selection. Its form depends on the transport.
	Ref       string
	MessageID string
	Topic     string
	// Reason and Attempts say how a dead letter failed.
	Reason   string
	Attempts int
	// At is when the message was set aside.
	At       time.Time
	Metadata message.Metadata
	Payload  []byte
}

// Selection chooses entries. The zero value chooses none.
type Selection struct {
	All  bool
	Refs []string
}

// Numbers returns the Refs of a transport that numbers its entries, or none if
// all are chosen. some is false if nothing is chosen, and after an error.
func (s Selection) Numbers() (numbers []int64, some bool, err error) {
	if s.All {
		return nil, true, nil
	}
	for _, ref := range s.Refs {
		n, err := strconv.ParseInt(ref, 10, 64)
		if err != nil {
			return nil, false, failure.Config("Refs", "%.64q is not the Ref of an entry, which on this transport is a number", ref)
		}
		numbers = append(numbers, n)
	}
	return numbers, len(numbers) > 0, nil
}

// Shelf holds dead letters or unrouted messages.
type Shelf interface {
	// Count returns the number of entries.
	Count(ctx context.Context) (int, error)
	// List returns up to limit entries, oldest first.
	List(ctx context.Context, limit int) ([]Entry, error)
	// Resend replays dead letters to their own service, or routes unrouted
	// messages again, and returns how many left the shelf. A message that still
	// has no route stays.
	Resend(ctx context.Context, chosen Selection) (int, error)
	// Discard deletes entries for good, and returns how many there were.
	Discard(ctx context.Context, chosen Selection) (int, error)
}

// Unavailable is a shelf that does not exist. Its methods return Err, and with
// a nil Err it is always empty.
type Unavailable struct{ Err error }

// Count implements Shelf.
func (u Unavailable) Count(context.Context) (int, error) { return 0, u.Err }

// List implements Shelf.
func (u Unavailable) List(context.Context, int) ([]Entry, error) { return nil, u.Err }

// Resend implements Shelf.
func (u Unavailable) Resend(context.Context, Selection) (int, error) { return 0, u.Err }

// Discard implements Shelf.
func (u Unavailable) Discard(context.Context, Selection) (int, error) { return 0, u.Err }
