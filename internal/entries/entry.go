package entries

import (
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

// Store is a kind of place in which messages are kept.
type Store string

// The stores.
const (
	Outbox  Store = "outbox"
	Log     Store = "log"
	Queue   Store = "queue"
	Intents Store = "intents"
)

// stores lists them in the order in which a message comes by.
var stores = []Store{Outbox, Log, Queue, Intents}

// CompareStores sorts stores in that order.
func CompareStores(a, b Store) int { return slices.Index(stores, a) - slices.Index(stores, b) }

// State is where an entry stands.
type State string

// The states, which package admin explains.
const (
	Ready     State = "ready"
	Running   State = "running"
	Retrying  State = "retrying"
	Scheduled State = "scheduled"
	Blocked   State = "blocked"
	Parked    State = "parked"
	Dead      State = "dead"
	Unrouted  State = "unrouted"
	Kept      State = "kept"
	Done      State = "done"
)

// States returns every state.
func States() []State {
	return []State{Ready, Running, Retrying, Scheduled, Blocked, Parked, Dead, Unrouted, Kept, Done}
}

// SetAside reports whether an entry in this state waits for an operator.
func (s State) SetAside() bool { return slices.Contains(Discard.States(), s) }

// Entry is a stored message, as one queue, destination or runner sees it.
type Entry struct {
	// Ref names the entry in Filter.Refs.
	Ref   string
	Store Store
	// Schema is empty for a pgmq queue.
	Schema string
	// Place is the queue's name, the outbox's destination, the command's name, or
	// the service that has yet to read the log.
	Place string
	// Service is the one that is to handle it or, in an outbox, that wrote it. It may be unknown.
	Service string
	// Row is its number in its table.
	Row   int64
	State State

	MessageID, Topic, Key string
	// CausedBy is the id of the message whose handler published it.
	CausedBy string
	// Attempts counts its failures. Reason is the latest, and Handler says whose it was.
	Attempts        int
	Reason, Handler string

	// Created is when it was stored here. At is when it was set aside or done, and
	// otherwise the same.
	Created, At time.Time
	// Due is when a scheduled or retrying entry runs next, and otherwise zero.
	Due time.Time

	// A blocked entry waits for the earlier one of its key whose ref is BlockedBy,
	// or for a replica that has the handlers in Awaits.
	BlockedBy string
	Awaits    []string
	// Paused says that its place is paused.
	Paused bool

	// Message has the headers and the payload. It is nil unless it was asked for.
	Message *message.Message
}

// Verb is a change to entries.
type Verb string

// The verbs, which package admin explains.
const (
	Retry   Verb = "retry"
	RunNow  Verb = "run-now"
	Cancel  Verb = "cancel"
	Discard Verb = "discard"
)

// States returns the states of the entries that the verb applies to.
func (v Verb) States() []State {
	return map[Verb][]State{
		Retry:   {Retrying, Parked, Dead, Unrouted, Kept},
		RunNow:  {Retrying, Scheduled},
		Cancel:  {Ready, Retrying, Scheduled, Blocked},
		Discard: {Parked, Dead, Unrouted, Kept},
	}[v]
}

// Deletes reports whether the verb gives up on entries for good.
func (v Verb) Deletes() bool { return v == Cancel || v == Discard }
