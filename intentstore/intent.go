package intentstore

import (
	"errors"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/handlertx"
	"github.com/pgmill/pgmill/internal/wire"
)

// Errors of this package, to be matched with errors.Is.
var (
	// ErrConflict is for a handler to return, or wrap, when it lost a race for
	// its data. The command is tried again without using up an attempt.
	ErrConflict = errors.New("intentstore: concurrency conflict")
	// ErrNotFound means that no intent has the id. It may have completed.
	ErrNotFound = errors.New("intentstore: no such intent")
	// ErrStale means that a hand-over is over: it has an outcome already, or its
	// intent has completed, been kept or been claimed again. Nothing was changed.
	ErrStale = errors.New("intentstore: the hand-over is over")
	// ErrNoOutbox means that a handler returned messages and Config.Outbox is nil.
	ErrNoOutbox = handlertx.ErrNoOutbox
	// ErrTxUnusable means that a handler left a transaction that cannot commit,
	// or tried to end it.
	ErrTxUnusable = handlertx.ErrUnusable
	// ErrMiddlewareOrder means that a middleware which hides failures runs
	// inside the runner's.
	ErrMiddlewareOrder = handlertx.ErrOrder
)

// Command is what a dispatch records.
type Command struct {
	// ID identifies the intent, and is the UUID of its message.
	ID       string
	Topic    string
	Payload  []byte
	Metadata message.Metadata
	// AggregateID is empty for a command that names no aggregate.
	AggregateID string
	// Heavy marks a long-running command, which is outside its aggregate's order.
	Heavy bool
	// RecordedAt is when the dispatch began. Zero means now, on the database's clock.
	RecordedAt time.Time
}

// maxNameBytes keeps ids, topics and aggregates within what an index can hold.
const maxNameBytes = 1024

// check refuses what would abort the caller's transaction.
func (c Command) check() error {
	if c.ID == "" || c.Topic == "" {
		return failure.Permanent(failure.Config("Command", "it needs an id and a topic"))
	}
	for _, field := range [][2]string{{"ID", c.ID}, {"Topic", c.Topic}, {"AggregateID", c.AggregateID}} {
		if len(field[1]) > maxNameBytes || !wire.IsText(field[1]) {
			return failure.Permanent(failure.Config(field[0], "%.64q must be at most %d bytes of UTF-8 without NUL", field[1], maxNameBytes))
		}
	}
	if year := c.RecordedAt.Year(); year < 1 || year > 9999 {
		return failure.Permanent(failure.Config("RecordedAt", "the year %d is out of range", year))
	}
	return nil
}

// State is where an intent stands.
type State string

// The states of an intent. One that completes is deleted.
const (
	// Pending waits for a hand-over whose attempt is already counted.
	Pending State = "pending"
	// Queued waits for another command of its aggregate.
	Queued State = "queued"
	// HandedOver is claimed and on its way to a handler.
	HandedOver State = "handed_over"
	// Running was taken over by a handler.
	Running State = "running"
	// Retrying waits for its next attempt.
	Retrying State = "retrying"
	// Kept waits for an operator, and holds nothing back.
	Kept State = "kept"
)

// Intent is a recorded command with the bookkeeping of its resume.
type Intent struct {
	Command
	State State
	// Attempts counts the hand-overs that were not given back.
	Attempts int
	// Conflicts counts the attempts that ended in a conflict.
	Conflicts int
	// ClaimedAt is the stamp of the latest claim, or zero.
	ClaimedAt time.Time
	// HandedOverAt is the time of the latest claim, take-over or renewal, or zero.
	HandedOverAt time.Time
	// LastFailure is empty if no attempt has failed.
	LastFailure string
	// KeptAt is zero unless the intent is kept.
	KeptAt time.Time
}

// HandOver names one claim of an intent, and is the fence on all that its holder
// writes. The hand-over that follows [Store.Record] has a zero Stamp.
type HandOver struct {
	ID    string
	Stamp time.Time
}

// HandOver returns the intent's latest hand-over.
func (i Intent) HandOver() HandOver { return HandOver{ID: i.ID, Stamp: i.ClaimedAt} }

// scanIntent reads intentColumns.
func scanIntent(row pgx.CollectableRow) (Intent, error) {
	var i Intent
	var metadata string
	var claimed, handedOver, kept pgtype.Timestamptz
	err := row.Scan(&i.ID, &i.Topic, &i.Payload, &metadata, &i.AggregateID, &i.Heavy, &i.RecordedAt,
		&i.State, &i.Attempts, &i.Conflicts, &claimed, &handedOver, &i.LastFailure, &kept)
	i.Metadata, _ = wire.DecodeHeaders(metadata)
	i.ClaimedAt, i.HandedOverAt, i.KeptAt = claimed.Time, handedOver.Time, kept.Time
	return i, err
}

// timestamp writes a time for a ::timestamptz cast, or nil for the zero time.
// Text is the one form that every driver and query mode takes, in arrays too.
func timestamp(t time.Time) *string {
	if t.IsZero() {
		return nil
	}
	return new(t.UTC().Format("2006-01-02T15:04:05.000000Z"))
}

// columns splits hand-overs into the arrays that unnest takes.
func columns(handOvers []HandOver) (ids []string, stamps []*string) {
	for _, h := range handOvers {
		ids, stamps = append(ids, h.ID), append(stamps, timestamp(h.Stamp))
	}
	return ids, stamps
}
