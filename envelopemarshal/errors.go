package envelopemarshal

import (
	"errors"
	"fmt"

	"github.com/pgmill/pgmill/internal/failure"
)

// Errors to be matched with errors.Is. None is permanent: during a rolling
// deploy, the next delivery may reach an instance that knows better.
var (
	// ErrUnknownContract means that a Go type was not registered.
	ErrUnknownContract = errors.New("envelopemarshal: unknown contract")
	// ErrUnknownVersion means that a message has a version which was not
	// registered, or which cannot be upcast to the type asked for.
	ErrUnknownVersion = errors.New("envelopemarshal: unknown version")
	// ErrUnknownContentType means that no codec reads a message's content type.
	ErrUnknownContentType = errors.New("envelopemarshal: unknown content type")
)

// HeaderError says which envelope header is missing or malformed. It is always
// returned as a permanent error, so match it with errors.As.
type HeaderError struct {
	Header string
	// Value is empty if the header is missing.
	Value string
	// Want describes a good value.
	Want string
}

func (e *HeaderError) Error() string {
	if e.Value == "" {
		return fmt.Sprintf("envelopemarshal: header %s is missing, want %s", e.Header, e.Want)
	}
	return fmt.Sprintf("envelopemarshal: header %s is %.64q, want %s", e.Header, e.Value, e.Want)
}

func badHeader(header, value, want string) error {
	return failure.Permanent(&HeaderError{Header: header, Value: value, Want: want})
}
