// Package handlertx runs a handler in a pgx or database/sql transaction that
// only pgmill can commit. The inbox and the intent runner both use it.
//
// # Only pgmill commits
//
// Postgres enforces that, whatever SQL the handler sends. The transaction holds
// a cursor WITH HOLD, which Postgres evaluates at the commit, and this one fails.
// pgmill closes it first. If the handler has rolled back, the cursor is gone and
// pgmill's own commit fails. For as long as the handler has the connection, the
// session's default is read-only, so that nothing can be written after such an
// end either. Behind a pooler that default would outlive the handler, so there it
// is left alone, and only pgmill's pgx.Tx refuses the later statements.
//
// # Frozen processes
//
// A frozen or cut-off process would keep its transaction's locks for hours. So
// each transaction takes a shared advisory lock whose key says how long its lease
// is, and a process sends heartbeats for those that last. Any process that is
// kept waiting terminates the ones that have had no heartbeat for a lease. A
// short transaction sends none.
//
// # Sharing the pool
//
// Handlers that held every connection and then queried the pool would wait for
// one another for good. So the transactions of one pool leave a connection free.
// If the pool comes to a halt all the same, a transaction takes its connection
// out of it, and the pool opens another.
package handlertx
