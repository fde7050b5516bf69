package pgmilltest

import "fmt"

// State is what has become of a message that failed.
type State string

// The states of a [Failure].
const (
	// Retrying waits for its next attempt, which [Harness.Advance] brings on.
	Retrying State = "retrying"
	// Dead is an event whose handler has used up its attempts.
	Dead State = "dead"
	// Kept is a command whose handler has used up its attempts.
	Kept State = "kept"
	// Unhandled is a command that is due, and has no handler.
	Unhandled State = "unhandled"
	// Missed is an event that an OnEveryReplica handler failed on.
	Missed State = "missed"
)

// Failure is a message that has not been handled. Match it with errors.As.
type Failure struct {
	// Name is the stable name of the event or command.
	Name string
	ID   string
	// Handler is empty for a command, which has only one.
	Handler string
	State   State
	// Reason is the text of the handler's last error.
	Reason string
}

func (f *Failure) Error() string {
	if f.Handler == "" {
		return fmt.Sprintf("%s %s (%s): %s", f.Name, f.ID, f.State, f.Reason)
	}
	return fmt.Sprintf("%s %s in handler %q (%s): %s", f.Name, f.ID, f.Handler, f.State, f.Reason)
}
