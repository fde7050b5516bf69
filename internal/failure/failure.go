// Package failure holds the marks with which an error says what should follow it.
// It links no database code.
package failure

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"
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
	return told(permanent{err})
}

// IsPermanent reports whether err is marked. Joined errors are permanent only
// if all are: giving up on one handler must not give up on another.
func IsPermanent(err error) bool { return allAre[permanent](err) }

// allAre reports whether err has the mark M, or joins errors that all have it.
func allAre[M error](err error) bool {
	switch e := err.(type) { //nolint:errorlint // This is the walk along the chain.
	case M:
		return true
	case *safe:
		return unlessPanic(func() bool { return allAre[M](e.cause) })
	case interface{ Unwrap() error }:
		return allAre[M](e.Unwrap())
	case interface{ Unwrap() []error }:
		// fmt.Errorf with several %w describes one failure, not several.
		if !isJoin(err) {
			return errors.As(err, new(M))
		}
		return !slices.ContainsFunc(e.Unwrap(), func(part error) bool { return !allAre[M](part) })
	}
	return false
}

func isJoin(err error) bool { return reflect.TypeOf(err) == joinType }

var joinType = reflect.TypeOf(errors.Join(ErrClosed))

type outage struct{ error }

func (o outage) Unwrap() error { return o.error }

// Outage marks the error of one of pgmill's own calls, which a database or a
// broker did not answer. It says nothing about a handler that returns it, since
// that may have called another database than pgmill's.
func Outage(err error) error {
	if err == nil {
		return nil
	}
	return outage{err}
}

// IsOutage reports whether err is, or wraps, a result of Outage.
func IsOutage(err error) bool { return errors.As(err, new(outage)) }

type unhandled struct{ error }

func (u unhandled) Unwrap() error { return u.error }

// Unhandled marks err as pgmill's own reason for not running a handler, or for
// cutting it short. No attempt is used.
func Unhandled(err error) error {
	if err == nil {
		return nil
	}
	return unhandled{err}
}

// IsUnhandled reports whether err is marked. Of joined errors all must be, since
// a handler's real failure counts whatever became of another.
func IsUnhandled(err error) bool { return allAre[unhandled](err) }

type retryAfter struct {
	error
	wait time.Duration
}

func (r retryAfter) Unwrap() error { return r.error }

// RetryAfter marks err with the wait before the next attempt.
func RetryAfter(err error, wait time.Duration) error {
	if err == nil {
		return nil
	}
	return told(retryAfter{err, max(wait, 0)})
}

// Wait returns the wait that RetryAfter has set on err, if it has.
func Wait(err error) (wait time.Duration, set bool) {
	var r retryAfter
	set = errors.As(err, &r)
	return r.wait, set
}

const maxText = 4096

// Text returns err's message in a form that a text or jsonb column accepts:
// valid UTF-8 without NUL, and at most about 4 KiB.
func Text(err error) string {
	text := Safe(err).Error()
	if len(text) > maxText {
		text = text[:maxText] + "…"
	}
	return Storable(text)
}

// Storable replaces what Postgres cannot hold as text with U+FFFD.
func Storable(text string) string {
	return strings.ReplaceAll(strings.ToValidUTF8(text, "\uFFFD"), "\x00", "\uFFFD")
}
