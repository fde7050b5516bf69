// Package transport turns config into a publisher and a subscriber, so that a
// service can move between transports by changing one key.
//
//	local        the outbox's forwarder calls the handlers in this process
//	pgmq-queue   named pgmq queues, which carry every topic
//	pgmq-topics  a pgmq queue for each service, bound to the topics it handles
//	amqp         RabbitMQ
//	sql          plain Postgres tables
//
// [Load] reads the config and [Open] connects. A topic is a message's stable name
// on every transport. Each service gets every message of its topics at least
// once, in order per key, with retries and then a dead letter.
//
// # Starting
//
// A service reads one queue, however many handlers it has. Subscribe only adds a
// handler to a list; reading begins with [Transport.Run] or [Transport.Start],
// when that list is complete. Each message then goes to every subscription of its
// topic and is acked when all have acked it. If one fails, all get it again,
// and the inbox spares those that have applied it.
package transport
