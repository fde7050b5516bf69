// Package inboxmiddleware makes a handler's effects happen once, however often
// its message is delivered.
//
// [Inbox.Middleware] begins a transaction and writes a mark, keyed on the
// consumer's name and the message's id. If the mark exists, the message is
// acked and the handler does not run. Otherwise the handler runs with the
// transaction in its context, and the mark commits with its writes and with
// the messages that it publishes or returns. A [Receiver] offers each message
// of one subscription to many typed handlers, each in its own inbox.
//
// # Concurrency
//
// The mark's primary key is the only lock. A second copy of a message waits at
// its mark until the first commits, which makes it a repeat, or rolls back,
// which lets it run. A handler holds one connection and the inbox needs no
// other, so any number of handlers can share a small pool.
//
// With [Grouped], messages that arrive while the consumer's transactions are
// busy go together in the next one. Row locks would not keep its handlers
// apart, so only an outcome of running them in turn is ever committed. While
// each makes just one Exec, they run side by side and share round trips. Once
// one has done more, that group runs again, in turn, and so do all later ones.
// If a handler fails, the transaction rolls back and the others run again.
package inboxmiddleware
