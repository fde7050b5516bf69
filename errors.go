package pgmill

import (
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/txctx"
	"github.com/pgmill/pgmill/internal/wire"
)

// Errors that any pgmill package may return, to be matched with errors.Is.
var (
	// ErrConfig means that a setting or an argument cannot work. The message names it.
	ErrConfig = failure.ErrConfig
	// ErrClosed means that the publisher, subscriber or runner was closed.
	ErrClosed = failure.ErrClosed
	// ErrNotMigrated means that pgmill's schema is missing or too old. See [Migrate].
	ErrNotMigrated = schema.ErrNotMigrated
	// ErrNoTx means that a call which needs a transaction found none in its context.
	ErrNoTx = txctx.ErrNoTx
	// ErrOtherDatabase means that the transaction in the context belongs to
	// another database than the one written to, so the two cannot commit together.
	ErrOtherDatabase = txctx.ErrOtherDatabase
	// ErrTooLarge means that a message is past a size limit. Nothing was written.
	ErrTooLarge = wire.ErrTooLarge
)

// Permanent marks err as a failure that no retry can mend. From a handler it
// makes the message a dead letter at once, from an outbox destination it parks
// the row, and from a command handler it keeps the intent. Permanent(nil) is nil.
func Permanent(err error) error { return failure.Permanent(err) }

// IsPermanent reports whether err is, or wraps, a result of [Permanent]. Of
// joined errors, all must be permanent.
func IsPermanent(err error) bool { return failure.IsPermanent(err) }

// RetryAfter sets the wait before the next attempt, in place of the backoff. It
// works from a handler, an outbox destination and a command handler, and the
// failure still uses an attempt. RetryAfter(nil, d) is nil.
func RetryAfter(err error, d time.Duration) error { return failure.RetryAfter(err, d) }

// ReportErrors is a router middleware that passes the errors and panics of all
// inside it to pgmill's subscribers, so add it first. A Watermill nack carries no
// reason: without it a dead letter cannot say why it failed, and [Permanent] and
// [RetryAfter] have no effect. The inbox and a transport's Run report what
// handlers return by themselves.
func ReportErrors(next message.HandlerFunc) message.HandlerFunc { return delivery.ReportErrors(next) }
