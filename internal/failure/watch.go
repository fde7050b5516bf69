package failure

import "errors"

// watched is an error that someone wants to hear more of.
type watched struct {
	error
	tell func(marked error)
}

func (w *watched) Unwrap() error { return w.error }

// Cause is Unwrap for github.com/pkg/errors, which Watermill's middleware uses.
func (w *watched) Cause() error { return w.error }

// OnMark wraps err so that tell is called whenever Permanent or RetryAfter marks
// it, or an error that wraps it.
func OnMark(err error, tell func(marked error)) error { return &watched{err, tell} }

// told returns marked, after telling whoever watches its cause.
func told(marked error) error {
	if w, ok := errors.AsType[*watched](Safe(marked)); ok {
		w.tell(marked)
	}
	return marked
}
