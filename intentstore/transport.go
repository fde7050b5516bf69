package intentstore

import (
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/pgerr"
)

const (
	// transportBatch is how many commands of each lane one pass hands to a transport.
	transportBatch = 64
	// refusedDelay is the wait before a transport is offered a command that it refused.
	refusedDelay = time.Second
)

// send publishes claims to the transport. It returns an error, which makes the
// resumer pause, only if there is more to send and nothing gets through.
func (r *Runner) send(claimed []Intent) error {
	byTopic := map[string][]Intent{}
	for _, i := range claimed {
		byTopic[i.Topic] = append(byTopic[i.Topic], i)
	}
	var refusal error
	through := false
	for _, intents := range byTopic {
		if err := r.sendTopic(intents); err != nil {
			refusal = err
		} else {
			through = true
		}
	}
	if len(claimed) < transportBatch {
		return nil
	}
	r.resumer.wake()
	if through {
		return nil
	}
	return refusal
}

// sendTopic publishes claims of one topic. It returns nil if any got through.
func (r *Runner) sendTopic(intents []Intent) error {
	messages := make([]*message.Message, len(intents))
	handOvers := make([]HandOver, len(intents))
	for n, i := range intents {
		messages[n], handOvers[n] = newMessage(r.ctx, i.ID, i.Payload, i.Metadata), i.HandOver()
		r.writeTicket(messages[n], ticketOf(i))
	}
	err := failure.Safe(r.config.Transport.Publish(intents[0].Topic, messages...))
	switch {
	case err == nil:
	case r.ctx.Err() != nil:
		r.postpone(outcome{}, handOvers...)
	case len(intents) > 1 && !pgerr.IsOutage(err):
		// One command may be at fault. Sending another twice does no harm.
		half := len(intents) / 2
		if first, second := r.sendTopic(intents[:half]), r.sendTopic(intents[half:]); first == nil || second == nil {
			return nil
		}
	case failure.IsPermanent(err) && !pgerr.IsOutage(err):
		r.settle(ticketOf(intents[0]), outcome{cause: err, keep: true, giveBack: true})
	default:
		if intents[0].LastFailure != failure.Text(err) {
			r.logger.Error("Cannot hand over commands, retrying", err, watermill.LogFields{"topic": intents[0].Topic})
		}
		r.postpone(outcome{cause: err, delay: refusedDelay}, handOvers...)
	}
	return err
}
