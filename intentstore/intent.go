package intentstore

import (
	"cmp"
	"errors"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/handlertx"
	"github.com/pgmill/pgmill/internal/intents"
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
	// ErrStarted means that a command could not be moved or cancelled, because it
	// is running. Nothing was changed, and the caller's transaction stays usable.
	ErrStarted = errors.New("intentstore: the command has started")
	// ErrKept means that an awaited command has failed for good, and is kept for
	// an operator. The error's text includes that of the last failure.
	ErrKept = errors.New("intentstore: the command has failed and is kept")
	// ErrAwaitInTx means that a command was awaited inside a transaction.
	ErrAwaitInTx = errors.New("intentstore: a command cannot be awaited in a transaction, since it runs only after that commits; " +
		"await it afterwards, or use pgmill.WithoutTx")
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

	due     *due // Nil unless it is scheduled.
	awaited bool
}

// maxNameBytes keeps ids, topics and aggregates within what an index can hold.
const maxNameBytes = 1024

// check refuses what would abort the caller's transaction.
func (c Command) check() error {
	if err := cmp.Or(checkName("ID", c.ID), checkName("Topic", c.Topic), checkName("AggregateID", cmp.Or(c.AggregateID, "-")),
		checkName(intents.ServiceHeader, cmp.Or(c.Metadata[intents.ServiceHeader], "-"))); err != nil {
		return err
	}
	if year := c.RecordedAt.Year(); year < 1 || year > 9999 {
		return failure.Permanent(failure.Config("RecordedAt", "the year %d is out of range", year))
	}
	return nil
}

func checkName(field, name string) error {
	if name == "" || len(name) > maxNameBytes || !wire.IsText(name) {
		return failure.Permanent(failure.Config(field, "%.64q must be 1 to %d bytes of UTF-8 without NUL", name, maxNameBytes))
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
func scanIntent(row pgx.CollectableRow) (Intent, error) { return scanIntentAnd(row) }

// scanIntentAnd reads intentColumns and those that follow them.
func scanIntentAnd(row pgx.Row, more ...any) (Intent, error) {
	var i Intent
	var metadata string
	var claimed, handedOver, kept pgtype.Timestamptz
	err := row.Scan(append([]any{&i.ID, &i.Topic, &i.Payload, &metadata, &i.AggregateID, &i.Heavy, &i.RecordedAt,
		&i.State, &i.Attempts, &i.Conflicts, &claimed, &handedOver, &i.LastFailure, &kept}, more...)...)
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
