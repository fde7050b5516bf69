// Package envelopemarshal gives messages a stable name, a version and a small
// set of headers that other languages can read, and plugs them into
// Watermill's cqrs buses and processors.
//
// A [Marshaler] is built from contracts, each of which ties a Go type to a name
// and a version. The name is the message's topic, whatever its version. Older
// versions are upcast as they are read, so a handler is written for the newest
// alone, and a version that the Marshaler does not know is an error.
//
// [Envelope] is the same wire format without Go types. The package makes no
// database calls and works with any Publisher and Subscriber.
package envelopemarshal
