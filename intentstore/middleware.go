package intentstore

import (
	"context"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/failure"
)

// maxWaitingHeavy is how many heavy commands from a transport may wait for a
// slot. Any more are left in the store, and resumed after the grace.
const maxWaitingHeavy = 256

// Middleware runs the handlers of a cqrs.CommandProcessor: once for each claim, in
// a transaction that pgmill.Tx returns and that also completes the intent. A late
// or repeated hand-over is acked without running the handler. So is a failure,
// once recorded, because it is the runner that retries. A message that is not a
// hand-over goes to the handler untouched.
//
// A processor acks the commands that it does not know, so nil is no sign that a
// command is done. One that the processor has not accepted is rolled back and
// handed over again, for another handler, and is kept after about five minutes.
// A plain handler therefore needs [Runner.Handler].
func (r *Runner) Middleware(next message.HandlerFunc) message.HandlerFunc {
	h := r.newHandler(next)
	return func(msg *message.Message) ([]*message.Message, error) {
		if o, _ := msg.Context().Value(offerKey{r}).(*offer); o != nil && o.ID == msg.UUID {
			if !o.entered.Swap(true) {
				// The sender is told even if the handler ends its goroutine.
				var err error
				defer func() { o.result <- err }()
				if err = errNoHandler; !h.declines(msg) {
					err = r.attempt(o.job, h, msg)
				}
			}
			return nil, nil
		}
		t, ours, err := r.readTicket(msg)
		switch {
		case err != nil:
			err = failure.Permanent(fmt.Errorf("intentstore: unreadable %s header: %w", ticketHeader, err))
		case !ours:
			return next(msg)
		default:
			err = r.receive(t, h, msg)
		}
		delivery.Report(msg.Context(), err)
		return nil, err
	}
}

// CommandMiddleware is another name for [Runner.Middleware].
//
// Deprecated: Use [Runner.Middleware].
func (r *Runner) CommandMiddleware(next message.HandlerFunc) message.HandlerFunc {
	return r.Middleware(next)
}

// receive handles a hand-over that came over a transport. An error means that it
// was not taken over, and asks for its redelivery.
func (r *Runner) receive(t ticket, h *handler, msg *message.Message) error {
	if !r.enter() {
		return failure.Unhandled(failure.ErrClosed)
	}
	defer r.work.Done()
	r.noteReceived(t.topic)
	switch {
	case h.declines(msg):
		r.postpone(outcome{cause: errNoHandler, pass: true}, t.HandOver)
	case !t.heavy:
		j := r.hold(t, time.Now())
		defer r.drop(j)
		if r.policy(t.topic).Concurrency > 0 {
			defer r.resumer.wake()
		}
		return failure.Unhandled(r.attempt(j, h, msg))
	case r.heavy.waiting() < maxWaitingHeavy:
		// The ack frees the transport for light commands. The intent is durable without it.
		j := r.hold(t, time.Now())
		detached := newMessage(context.WithoutCancel(msg.Context()), msg.UUID, msg.Payload, msg.Metadata)
		r.enqueue(j, func() {
			if err := r.attempt(j, h, detached); err != nil && r.ctx.Err() != nil {
				r.postpone(outcome{}, t.HandOver)
			} else if err != nil {
				r.postpone(outcome{cause: err, delay: r.config.RetryDelay}, t.HandOver)
			}
		})
	}
	return nil
}

// noteReceived records that this runner handles a topic, which over a transport
// it can only learn from a hand-over.
func (r *Runner) noteReceived(topic string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.received[topic] && len(r.received) < maxKinds {
		r.received[topic] = true
		r.unregistered.Store(true)
	}
}
