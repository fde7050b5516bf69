// Package standin is how pgmilltest reaches inside a service, without either
// package exporting anything for the purpose.
package standin

import (
	"context"

	"github.com/ThreeDotsLabs/watermill/message"
)

// Commands is what a service asks of its intent runner in order to send.
type Commands interface {
	message.Publisher
	Cancel(ctx context.Context, id string) (found bool, err error)
	Await(ctx context.Context, id string) ([]byte, error)
}

// Test makes a service one that is under test. It reads no environment variables.
type Test struct {
	// If these are set the service has no database, and sends through them.
	Events   message.Publisher
	Commands Commands

	// Start, if set, is called before a result is awaited, which needs a running service.
	Start func()
	// Told is called when the OnEveryReplica handlers have had a message.
	Told func(topic, id string, err error)

	// Registered is set by the service.
	Registered func() Registered
}

// MarkTopic is a broadcast without handlers. Once Told has had one, it has had all before.
const MarkTopic = "pgmill.mark"

// Registered is what has been registered with a service.
type Registered struct {
	Handlers []Handler
	// EveryReplica says whether any of them is an OnEveryReplica handler.
	EveryReplica bool
	Mistakes     error
}

// Handler is a typed handler. Handle restores the session, and begins no transaction.
type Handler struct {
	Name, Topic string
	Handle      message.NoPublishHandlerFunc
}

type key struct{}

// With returns the context in which to call service.New.
func With(ctx context.Context, test *Test) context.Context {
	return context.WithValue(ctx, key{}, test)
}

// From returns what With was given, or nil.
func From(ctx context.Context) *Test {
	test, _ := ctx.Value(key{}).(*Test)
	return test
}
