package envelopemarshal

import (
	"maps"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/wire"
)

// WithLineage makes any publisher do what pgmill's own do: a message published
// under a handled message's context gets that message's correlation_id, its id
// as causation_id, and the trace. Ids that are already set stay.
//
// pgmill's subscribers and the inbox prepare that context. With neither, add
// the pgmill.ReportErrors middleware.
func WithLineage(pub message.Publisher) message.Publisher { return lineagePublisher{pub} }

type lineagePublisher struct{ message.Publisher }

func (p lineagePublisher) Publish(topic string, messages ...*message.Message) error {
	stamped := make([]*message.Message, len(messages))
	for i, msg := range messages {
		id := wire.ID(msg)
		stamped[i] = message.NewMessageWithContext(msg.Context(), id, msg.Payload)
		maps.Copy(stamped[i].Metadata, wire.Outgoing(msg, id))
	}
	return p.Publisher.Publish(topic, stamped...)
}
