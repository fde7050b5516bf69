// Package pgmqpubsub is a Watermill Publisher and Subscriber on pgmq, the
// message queue that lives in Postgres tables.
//
//	Consumer groups      yes
//	Persistent           yes
//	Exactly once         no; at least once, and effects once with inboxmiddleware
//	Guaranteed order     for each key, across goroutines and processes
//
// The [Publisher] joins the transaction in a message's context, so a message
// commits or rolls back with business data.
//
// The [Subscriber] claims messages in batches under a lease, which it renews
// until they are acked. A nack retries with backoff and holds back the later
// messages of its key; after the last attempt the message is a dead letter,
// which [Admin] can list, replay or discard.
//
// Besides the pool it is given, a process uses one connection to wait for
// messages and, while it is busy, up to four for claims, acks and renewals.
// Those never wait for a handler to let go of a pooled connection.
package pgmqpubsub
