// Package broadcast is a Watermill Pub/Sub that reaches every running replica,
// for caches and screens. It is no way to get work done: a replica that is not
// running gets nothing, and a message is kept for only a minute or two.
//
// Publishing inserts a row, so it can join any transaction. While a [PubSub] has
// subscriptions, one reader fetches the rows of the transactions that have
// committed since its last snapshot, and adds them to each subscription's own
// buffer in memory. The reader never waits for a subscription. One that has lost
// messages gets a notice in their place, which [Missed] recognises.
package broadcast
