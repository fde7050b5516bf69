package consumer

import (
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/failure"
)

// Delivery is a message on its way to handlers.
type Delivery struct {
	Message *message.Message
	Topic   string
	// Handlers lists those of a Service that are to get it.
	Handlers []string

	// Err is the result. It starts as nil. failure.ErrSkipped hands the message back.
	Err error
	// Failed names the handler that failed, if it has a name.
	Failed string
}

// Deliver passes messages, in order, to their handlers and sets their results. It
// gets more than one only where Service.Batched says so. It must return once
// Abandoned is closed.
type Deliver func(turn Turn, deliveries []*Delivery)

// Turn tells a Deliver when to stop waiting.
type Turn struct {
	// Stopping is closed when no more handlers should start, and Abandoned when
	// those that run are no longer waited for.
	Stopping, Abandoned <-chan struct{}
}

// Offer passes msg to the reader of out, and returns the reason if it is nacked.
func (t Turn) Offer(out chan<- *message.Message, msg *message.Message) error {
	// The reader may replace the message's context.
	ctx := msg.Context()
	select {
	case out <- msg:
	default:
		select {
		case out <- msg:
		case <-t.Stopping:
			return failure.ErrSkipped
		case <-ctx.Done():
			return failure.ErrSkipped
		}
	}
	select {
	case <-msg.Acked():
		return nil
	case <-msg.Nacked():
		return delivery.Reason(ctx)
	case <-t.Abandoned:
		return failure.ErrSkipped
	}
}
