// Package pgmill holds what all of pgmill's Watermill plugins share: the
// transaction in a context, the schema migrations, and the way a handler tells
// a transport why it failed.
//
// An event is written in the business transaction, carried by any transport,
// and applied once. Start with package service, which wires all of these:
//
//   - envelopemarshal: stable names, versions and headers for the cqrs buses
//   - outboxforwarder: the outbox, and the forwarder that empties it
//   - pgmqpubsub: a Publisher and Subscriber on pgmq
//   - transport: a publisher and subscriber chosen by configuration
//   - inboxmiddleware: handlers whose effects happen once
//   - intentstore: durable commands, timers and schedules
//   - broadcast: a Pub/Sub that reaches every running replica
//
// They meet in the context. [InTx] and the inbox put a transaction there, and
// every pgmill publisher joins the one it finds in a message's context.
//
// Package pgmilltest tests handlers, and packages admin and console show and mend
// whatever waits or was set aside.
package pgmill
