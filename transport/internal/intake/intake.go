// Package intake stores what a broker delivers in a service's queue, in order.
//
// A broker is acked only after the commit, so it can deliver again what is stored
// already, and a replica that it has given up on can still try to commit. Each
// source therefore has a row in the table intakes. A replica takes its turn by
// writing a new token there, and a store commits only under the current token.
// The row also remembers the messages stored last, so that the next in turn
// skips those that the broker marks as delivered again.
package intake

import (
	"context"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/sidepool"
)

// farewell bounds each step that a shutdown waits for.
const farewell = 3 * time.Second

// Intake is the way into one service's queue.
type Intake struct {
	DB      *sidepool.Pool
	Schema  schema.Schema
	Service string
	Queue   Queue
	// Lease is how long a replica that cannot store keeps a subscription.
	Lease  time.Duration
	Logger watermill.LoggerAdapter
}

// Delivery is a message that waits for its ack.
type Delivery struct {
	Topic   string
	Message *message.Message
	// Again is the broker's word that it has delivered the message before. Without
	// it a message is never skipped, since it may have been sent twice on purpose.
	Again bool
}

// Gather returns first, and what else is ready on more, up to limit.
func Gather[T any](first T, more <-chan T, limit int) []T {
	batch := []T{first}
	for len(batch) < limit {
		select {
		case next, open := <-more:
			if !open {
				return batch
			}
			batch = append(batch, next)
		default:
			return batch
		}
	}
	return batch
}

// Lingering returns a context that outlives ctx by a few seconds.
func Lingering(ctx context.Context) (context.Context, context.CancelFunc) {
	longer, cancel := context.WithCancel(context.WithoutCancel(ctx))
	unwatch := context.AfterFunc(ctx, func() { time.AfterFunc(farewell, cancel) })
	return longer, func() {
		unwatch()
		cancel()
	}
}
