package intentstore

import (
	"context"
	"encoding/json"
	"maps"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/intents"
)

// ticketHeader makes a message a hand-over. Handlers do not see it.
const ticketHeader = intents.HandOverHeader

// A ticket is what a hand-over carries beside the command's message.
type ticket struct {
	HandOver
	topic string
	// aggregate is the aggregate whose turn the command holds, if any.
	aggregate string
	heavy     bool
}

// ticketJSON is the value of ticketHeader.
type ticketJSON struct {
	Schema    string `json:"schema"`
	Stamp     int64  `json:"stamp"`
	Topic     string `json:"topic"`
	Aggregate string `json:"aggregate,omitempty"`
	Heavy     bool   `json:"heavy,omitempty"`
}

func ticketOf(i Intent) ticket {
	t := ticket{HandOver: i.HandOver(), topic: i.Topic, heavy: i.Heavy}
	if !i.Heavy {
		t.aggregate = i.AggregateID
	}
	return t
}

// newMessage returns a message with metadata of its own.
func newMessage(ctx context.Context, id string, payload []byte, md message.Metadata) *message.Message {
	msg := message.NewMessageWithContext(ctx, id, payload)
	maps.Copy(msg.Metadata, md)
	delete(msg.Metadata, ticketHeader)
	return msg
}

func (r *Runner) writeTicket(msg *message.Message, t ticket) {
	// Strings, a number and a boolean always marshal.
	text, _ := json.Marshal(ticketJSON{r.store.schema.String(), t.Stamp.UnixMicro(), t.topic, t.aggregate, t.heavy})
	msg.Metadata[ticketHeader] = string(text)
}

// readTicket reports whether msg is a hand-over from this runner's schema.
func (r *Runner) readTicket(msg *message.Message) (t ticket, ours bool, err error) {
	text := msg.Metadata[ticketHeader]
	if text == "" {
		return t, false, nil
	}
	var j ticketJSON
	if err := json.Unmarshal([]byte(text), &j); err != nil {
		return t, false, err
	}
	t = ticket{HandOver{msg.UUID, time.UnixMicro(j.Stamp)}, j.Topic, j.Aggregate, j.Heavy}
	return t, j.Schema == r.store.schema.String(), Command{ID: t.ID, Topic: t.topic, AggregateID: t.aggregate, RecordedAt: t.Stamp}.check()
}
