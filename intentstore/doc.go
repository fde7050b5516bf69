// Package intentstore makes commands durable. A command that was accepted is
// recorded as an intent, and is resumed until it completes or, past a bound, is
// kept for an operator.
//
// A [Runner] dispatches, hands over and handles commands, and is all that most
// programs need. A [Store] is the bookkeeping beneath it, for operators and for
// those who build an execution model of their own.
//
// # How a command runs
//
// A dispatch only inserts a row, so it can join any transaction. Each runner has
// a resumer, which is woken after a commit and also polls. In one round trip,
// under a lock that all resumers of a schema share, it claims what is due, gives
// each aggregate's turn to one command, and queues the others out of its own
// way. It hands each claim to a subscription of the runner or to a transport.
//
// The worker takes the hand-over over, which succeeds once for each claim, runs
// the handler in a transaction, and deletes the intent in that transaction.
// The stamp of the claim fences every write, so a worker whose lease has lapsed
// and been claimed by another changes nothing.
//
// # Time and limits
//
// A command that is due later waits in a table of timers, which no claim reads.
// A resumer moves it among the intents when its time has come. A recurring one is
// recorded by whichever runner first moves its schedule on to the next occurrence.
//
// Runners record their policies in the database. A claim of a limited topic takes
// a slot there, and slots are counted under the resumers' lock, so limits hold
// across processes and a command that has none stays unclaimed.
package intentstore
