// Package intents is what the intent store shares with the inbox, the admin API
// and the test kit: the command in a handler's context, and SQL about its tables.
package intents

import (
	"context"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

// HandOverHeader makes a message on a transport the hand-over of a command.
const HandOverHeader = "intentHandOver"

// ServiceHeader reserves a command for the runners of one service.
const ServiceHeader = "intentService"

// Run is one attempt at a command.
type Run struct {
	ID string
	// Occurrence is the time that it stands for, if a schedule made it.
	Occurrence time.Time
	// Result is what the handler has set for those who await the command.
	Result []byte
}

type key struct{}

// With returns a context in which run is being delivered or handled.
func With(ctx context.Context, run *Run) context.Context { return context.WithValue(ctx, key{}, run) }

// From returns the run in ctx, or nil.
func From(ctx context.Context) *Run {
	run, _ := ctx.Value(key{}).(*Run)
	return run
}

// IsCommand reports whether msg is a command, whose transaction is a runner's to manage.
func IsCommand(msg *message.Message) bool {
	run := From(msg.Context())
	return run != nil && run.ID == msg.UUID || msg.Metadata[HandOverHeader] != ""
}
