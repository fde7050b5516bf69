// Package outboxforwarder is a transactional outbox for Watermill.
//
// The [Publisher] writes messages in the business transaction, so they exist
// only if it commits. The [Forwarder] then moves them into any
// message.Publisher: in batches, keys side by side, and each key in order.
//
// Any number of forwarders share an outbox. They lease rows instead of locking
// them, so no transaction stays open across a call to a broker, and one takes
// over from another that dies. Delivery is at least once under the same message
// id, and exactly once into pgmq in the same database.
//
// Each [Destination] has its own workers and its own progress in every row.
// Destinations are recorded in the database, and a row stays until all have it.
//
// A message that keeps failing is parked: it shows in [Admin], and holds back its
// key. It is still tried, and goes on by itself, unless its error is permanent.
package outboxforwarder
