// Package transport turns config into a publisher and a subscriber, so that a
// service can move between transports by changing one key.
//
//	local        the outbox's rows go straight into the service's own queue
//	pgmq-queue   a pgmq queue for each service, or queues that you name
//	pgmq-topics  a pgmq queue for each service, bound to the topics it handles
//	amqp         RabbitMQ
//	sql          a log in plain Postgres tables
//
// [Load] reads the config and [Open] connects. A topic is a message's stable name
// on every transport. A transport only brings messages into the service's queue
// in Postgres, and one consumer delivers from there: at least once, in order per
// key, with retries and then a dead letter.
//
// # Starting
//
// A service reads one queue, however many handlers it has. Subscribe only adds a
// handler to a list; reading begins with [Transport.Run] or [Transport.Start],
// when that list is complete. Each message then goes to every subscription of its
// topic and is acked when all have acked it. If one fails, all get it again,
// and the inbox spares those that have applied it.
package transport
