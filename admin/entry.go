package admin

import "github.com/pgmill/pgmill/internal/entries"

type (
	// Entry is a stored message, as one queue, destination or runner sees it. Its fields are:
	//
	//	Ref                    names it in Filter.Refs and Admin.Get
	//	Store, Schema, Row     the table that it is in, and its number there; Schema is empty on pgmq
	//	Place                  the queue, the outbox's destination or the command's name
	//	Service                the one that is to handle it or, in an outbox, that wrote it
	//	State, Paused          where it stands, and whether its place is paused
	//	MessageID, Topic, Key
	//	CausedBy               the id of the message whose handler published it
	//	Attempts               how often it has failed
	//	Reason, Handler        the latest failure, and whose it was
	//	Created, At            when it was stored, and when it was set aside or done, if it was
	//	Due                    when a scheduled or retrying entry runs next
	//	BlockedBy              the ref of the entry that holds back a blocked one's key
	//	Awaits                 the handlers that a blocked one needs a replica for
	//	Message                its headers and payload, if Filter.WithMessage is set
	Entry = entries.Entry

	// Filter chooses the entries that match all of its fields. A zero field matches every entry.
	//
	//	States, Refs           any of these; nil States means all but Done, and an empty list matches nothing
	//	Store, Schema, Place, Service, MessageID, Topic, Key, Handler
	//	                       the entry's field, exactly
	//	Owner                  a service: its entries, and those of none
	//	CausedBy               the id of the message whose handler published it
	//	Group                  the ID of a failure Group
	//	Reason, Payload        a part of the reason, or of the payload
	//	Search                 a part of the message id, key, topic or reason, in any case
	//	Since, Before, OlderThan
	//	                       bound the entry's At
	//	AsOf                   leaves out what was stored or set aside since, or has grown old enough since; see Count.At
	//	Cursor, Limit, NewestFirst, WithMessage
	//	                       for listings: the last page's Next, and 100 entries by default
	//
	// Its method For narrows it to the states that a verb applies to.
	Filter = entries.Filter

	// Page is a part of a listing.
	//
	//	Entries                table by table, each in the order of its rows
	//	Next                   the Cursor of the next page, or empty on the last
	//	CutShort               time ran out before the page was full; Next goes on from there
	//	Unsure                 some entries that are shown as ready may be blocked
	//	Errors                 one for each table that could not be read
	Page = entries.Page

	// Result says how far a change has got. Changed counts the entries that it changed.
	// Skipped counts those that matched but stay as they were: they began to run, were
	// changed or locked by someone else, still have no route, or are in a shared log.
	Result = entries.Result

	// Store is a kind of place in which messages are kept.
	Store = entries.Store
	// State is where an entry stands. Its method SetAside reports whether the entry
	// waits for an operator.
	State = entries.State
	// Verb is a change to entries. Its method States returns the states that it applies
	// to, and Deletes reports whether it gives up on them for good.
	Verb = entries.Verb
)

// The stores, in the order in which a message comes by.
const (
	// Outbox has an entry for each row and destination.
	Outbox = entries.Outbox
	// Log is the sql transport's. It has an entry for each row and service that has yet to read it.
	Log = entries.Log
	// Queue is a pgmq queue or, on other transports, a service's rows of pgmill's table.
	Queue = entries.Queue
	// Intents are commands and timers.
	Intents = entries.Intents
)

// The states of an entry.
const (
	// Ready is due, and waits for a worker.
	Ready = entries.Ready
	// Running is in a worker's hands. No verb touches it.
	Running = entries.Running
	// Retrying has failed, and waits for its next attempt.
	Retrying = entries.Retrying
	// Scheduled is not yet due.
	Scheduled = entries.Scheduled
	// Blocked waits for an earlier entry of its key, or for a replica with its handler.
	Blocked = entries.Blocked
	// Parked is an outbox row that a destination refused. It holds back its key.
	Parked = entries.Parked
	// Dead is a message that a consumer gave up on.
	Dead = entries.Dead
	// Unrouted is a message whose topic nobody has subscribed to.
	Unrouted = entries.Unrouted
	// Kept is a command that ran out of attempts.
	Kept = entries.Kept
	// Done was delivered, and is still in an archive, the outbox or the log.
	Done = entries.Done
)

// States returns every state.
func States() []State { return entries.States() }

// The verbs.
const (
	// Retry sends what was set aside on its way again with all its attempts, and ends
	// the wait of a retrying entry. A dead letter goes to the end of its queue.
	Retry = entries.Retry
	// RunNow makes a scheduled or retrying entry due.
	RunNow = entries.RunNow
	// Cancel deletes an entry that is ready, retrying, scheduled or blocked.
	Cancel = entries.Cancel
	// Discard deletes an entry that was set aside.
	Discard = entries.Discard
)
