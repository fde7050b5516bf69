// Package service wires pgmill's plugins in one call: outbox, forwarder,
// transport, router, inbox, intents and broadcast. It only composes them, and
// the guarantees are theirs.
//
// Make a service with [New], register its handlers with [On], [OnBatch],
// [OnEveryReplica] and [Handle], and call [Service.Run]. [Service.Publish],
// [Service.Send] and [Service.Cancel] work from the moment that New returns.
//
// An event says that something happened, and reaches every handler of every
// service that wants it. A command asks for something to be done, now or later,
// and runs once.
package service
