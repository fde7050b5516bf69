// Package feed hands the rows of a table to workers: leased, in batches, and in
// order for each key across any number of processes. The pgmq subscriber and
// the outbox forwarder are both a Feed with a different Table and Settle.
//
// A feed has three goroutines besides its workers:
//
//   - The fetcher scans the table into a backlog.Index and claims rows from it.
//     Up to two claims are on their way at once, each on a goroutine of its own.
//   - The settler records finished rows in batches.
//   - The lease keeper renews every row in hand until it is settled.
//
// # Order
//
// The index may be out of date, so safety never rests on it alone. A row starts
// only if every earlier row of its key that the index knows was claimed by this
// feed too, or was seen to be gone. The index knows all the earlier rows that
// matter, because a row committed before another was written has a lower id and
// is visible to any snapshot that sees the later one, and backlog.Cursor reads
// every id that a snapshot could newly show.
//
// Only success lets a key go on in memory. After a failure, a hand-back or a
// lost lease, the key's other rows are handed back, and it is picked up again
// from what the table says.
//
// # Fencing
//
// Each claim raises a counter in the row. Every later statement names the value
// that it was given, so a stale worker matches nothing. An Atomic feed may read
// the counter without raising it.
//
// Ids and counters can go back, so those statements also name when the row was
// created. And they name when the server started, since a standby that takes
// over may have the claim but not the handler's commit. Such a row is delivered again.
//
// # Trouble
//
// A claim or a write that fails because of some rows is made again without
// them. They hold back their own keys, are reported, and are tried again.
package feed
