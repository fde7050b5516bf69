package failure

import (
	"errors"
	"fmt"
	"runtime/debug"
)

// maxCauses is more than any real error wraps. One that wraps itself has no end.
const maxCauses = 10_000

// safe has no Unwrap, so that every look at its cause goes through Is or As.
type safe struct {
	text  string
	cause error
}

// Safe returns err in a form that cannot panic or loop when it is printed or
// matched. Every error from a user's code passes through it first: a nil pointer
// returned as an error is a common slip.
func Safe(err error) error {
	if _, already := err.(*safe); already || err == nil { //nolint:errorlint // Only the outermost error counts.
		return err
	}
	s, budget := &safe{}, maxCauses
	if !unlessPanic(func() bool { s.text = err.Error(); return true }) {
		s.text = fmt.Sprintf("an error of type %T, whose Error method panics; is it a nil pointer?", err)
	}
	if unlessPanic(func() bool { count(err, &budget); return true }); budget > 0 {
		s.cause = err
	}
	return s
}

// count takes err and its causes off the budget, until that is spent.
func count(err error, budget *int) {
	if *budget--; *budget <= 0 {
		return
	}
	switch e := err.(type) { //nolint:errorlint // This is the walk along the chain.
	case interface{ Unwrap() error }:
		count(e.Unwrap(), budget)
	case interface{ Unwrap() []error }:
		for _, part := range e.Unwrap() {
			count(part, budget)
		}
	}
}

func (s *safe) Error() string { return s.text }

func (s *safe) Is(target error) bool {
	return unlessPanic(func() bool { return errors.Is(s.cause, target) })
}

func (s *safe) As(target any) bool {
	return unlessPanic(func() bool { return errors.As(s.cause, target) })
}

// unlessPanic returns the result of test, or false if it panics.
func unlessPanic(test func() bool) (result bool) {
	defer func() { _ = recover() }()
	return test()
}

// Panicked returns the error for a value that was just recovered, with its stack.
func Panicked(value any) error { return fmt.Errorf("panic: %v\n%s", value, debug.Stack()) }
