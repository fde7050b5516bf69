package failure

import (
	"errors"
	"slices"
)

// ErrSkipped is the result of a message that was not tried, because an earlier
// one of its key failed.
var ErrSkipped = errors.New("skipped after an earlier failure of its key")

// Each is the error of a publisher that knows how every message of a batch
// fared, and can tell a refusal from an outage. It spares the forwarder the
// search. It has one result for each message, nil if that was accepted.
type Each []error

// Err returns e, or nil if every message was accepted.
func (e Each) Err() error {
	if e.Unwrap() == nil {
		return nil
	}
	return e
}

// Unwrap returns the failures, joined.
func (e Each) Unwrap() error {
	return errors.Join(slices.DeleteFunc(slices.Clone(e), func(err error) bool { return errors.Is(err, ErrSkipped) })...)
}

func (e Each) Error() string { return e.Unwrap().Error() }
