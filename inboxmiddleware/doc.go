// Package inboxmiddleware makes a handler's effects happen once, however often
// its message is delivered.
//
// The inbox begins a transaction and writes a mark, keyed on the consumer's name
// and the message's id. If the mark exists, the message is acked and the handler
// does not run. Otherwise the handler runs with the transaction in its context,
// and the mark commits with its writes and with the messages that it publishes or
// returns. Postgres refuses to commit that transaction for anyone but the inbox.
//
// [Inbox.Plugin] does this for every handler of a router, and [Inbox.Batch] for
// many messages at once. A [Receiver] offers each message of one subscription to
// many typed handlers, each in its own transaction.
//
// # Concurrency
//
// The mark's primary key is the only lock. A second copy of a message waits at
// its mark until the first commits, which makes it a repeat, or rolls back, which
// lets it run. Every 100 ms it gives up its connection, and ends the transactions
// of processes that have stopped answering.
//
// With [Grouped], messages that arrive while the consumer's transactions are busy
// go together in the next one. Row locks would not keep their handlers apart, so
// those run in turn. If one fails, the transaction rolls back and they run again
// in smaller groups.
package inboxmiddleware
