// Package failure sorts errors into those that count as a failed attempt, those
// that no retry can mend, and outages, which are nobody's fault.
package failure

import (
	"errors"
	"fmt"
	"reflect"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
)

// Errors shared by the public packages.
var (
	ErrConfig = errors.New("pgmill: invalid configuration")
	ErrClosed = errors.New("pgmill: closed")
)

// Config returns an ErrConfig that names the field at fault.
func Config(field, format string, args ...any) error {
	return fmt.Errorf("%w: %s: %s", ErrConfig, field, fmt.Sprintf(format, args...))
}

// Default gives a zero setting its default, and refuses a negative one.
func Default[N ~int | ~int64](field string, value *N, fallback N) error {
	if *value < 0 {
		return Config(field, "%v is negative", *value)
	}
	if *value == 0 {
		*value = fallback
	}
	return nil
}

type permanent struct{ error }

func (p permanent) Unwrap() error { return p.error }

// Permanent marks err as one that no retry can mend.
func Permanent(err error) error {
	if err == nil {
		return nil
	}
	return permanent{err}
}

// IsPermanent reports whether err is marked. Joined errors are permanent only
// if all are: giving up on one handler must not give up on another.
func IsPermanent(err error) bool {
	switch e := err.(type) { //nolint:errorlint // This is the walk along the chain.
	case permanent:
		return true
	case interface{ Unwrap() error }:
		return IsPermanent(e.Unwrap())
	case interface{ Unwrap() []error }:
		// fmt.Errorf with several %w describes one failure, not several.
		if !isJoin(err) {
			return errors.As(err, new(permanent))
		}
		for _, part := range e.Unwrap() {
			if !IsPermanent(part) {
				return false
			}
		}
		return true
	}
	return false
}

func isJoin(err error) bool { return reflect.TypeOf(err) == joinType }

var joinType = reflect.TypeOf(errors.Join(ErrClosed))

type outage struct{ error }

func (o outage) Unwrap() error { return o.error }

// Outage marks err as caused by a database or transport that was unavailable.
func Outage(err error) error {
	if err == nil {
		return nil
	}
	return outage{err}
}

// IsOutage reports whether err is marked, or is Postgres being unreachable,
// shutting down, read-only after a failover, or out of a resource.
func IsOutage(err error) bool {
	if errors.As(err, new(outage)) || errors.As(err, new(*pgconn.ConnectError)) || errors.Is(err, pgconn.ErrConnClosed) {
		return true
	}
	code := Code(err)
	return strings.HasPrefix(code, "08") && code != "08P01" ||
		strings.HasPrefix(code, "57P") || strings.HasPrefix(code, "53") || code == "25006"
}

// Results of Code that callers act on.
const (
	UniqueViolation      = "23505"
	SerializationFailure = "40001"
	DeadlockDetected     = "40P01"
	UndefinedTable       = "42P01"
	LockNotAvailable     = "55P03"
)

// Code returns the SQLSTATE of a Postgres error, or "".
func Code(err error) string {
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok {
		return pgErr.Code
	}
	return ""
}

const maxText = 4096

// Text returns err's message in a form that a text or jsonb column accepts:
// valid UTF-8 without NUL, and at most about 4 KiB.
func Text(err error) string {
	text := err.Error()
	if len(text) > maxText {
		text = text[:maxText] + "…"
	}
	return Storable(text)
}

// Storable replaces what Postgres cannot hold as text with U+FFFD.
func Storable(text string) string {
	return strings.ReplaceAll(strings.ToValidUTF8(text, "\uFFFD"), "\x00", "\uFFFD")
}
