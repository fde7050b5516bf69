package failure

import (
	"errors"
	"fmt"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

type nilPointer struct{ cause error }

func (e *nilPointer) Error() string { return e.cause.Error() }
func (e *nilPointer) Unwrap() error { return e.cause }

type panicsWhenMatched struct{}

func (panicsWhenMatched) Error() string { return "fine so far" }
func (panicsWhenMatched) Is(error) bool { panic("Is") }
func (panicsWhenMatched) As(any) bool   { panic("As") }

type wrapsItself struct{}

func (wrapsItself) Error() string   { return "round and round" }
func (e wrapsItself) Unwrap() error { return e }

func TestSafeTamesAnyError(t *testing.T) {
	var slip *nilPointer
	for text, hostile := range map[string]error{
		"*failure.nilPointer": slip,
		"wrapped: <nil>":      fmt.Errorf("wrapped: %w", slip),
		"fine so far":         panicsWhenMatched{},
		"round and round":     wrapsItself{},
	} {
		err := errors.Join(Safe(hostile))
		assert.Contains(t, Text(err), text)
		assert.NotErrorIs(t, err, io.EOF)
		assert.False(t, IsPermanent(err) || IsOutage(err) || IsUnhandled(err), text)
	}
	assert.True(t, IsPermanent(Safe(Permanent(slip))), "the mark outlives a broken cause")
}

func TestSafeKeepsCausesAndMarks(t *testing.T) {
	err := Safe(fmt.Errorf("read: %w", RetryAfter(Permanent(io.EOF), time.Minute)))
	wait, set := Wait(err)
	assert.ErrorIs(t, err, io.EOF)
	assert.True(t, IsPermanent(err) && set)
	assert.Equal(t, time.Minute, wait)
	assert.NoError(t, Safe(nil))
}

func TestJoinedErrorsAreUnhandledOnlyIfAllAre(t *testing.T) {
	assert.True(t, IsUnhandled(errors.Join(Unhandled(io.EOF), Safe(Unhandled(io.EOF)))))
	assert.False(t, IsUnhandled(errors.Join(Unhandled(io.EOF), io.EOF)))
}
