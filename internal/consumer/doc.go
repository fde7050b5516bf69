// Package consumer delivers the messages of a queue in Postgres to handlers. It
// is the only place that has leases, order per key, attempts, backoff, dead
// letters and draining, so every transport has the same ones.
//
// A feed.Feed claims the rows and settles them in batches. This package decides
// what becomes of each: it is acked, waits for a retry, waits for a replica with
// a handler that this one lacks, or becomes a dead letter.
package consumer
