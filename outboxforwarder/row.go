package outboxforwarder

import (
	"encoding/base64"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/destinations"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/wire"
)

// exactTopic holds the base64 of a topic that a text column cannot.
const exactTopic = wire.OwnPrefix + "topic-base64"

// stored is a message as the outbox holds it.
type stored struct {
	topic, headers string
	payload        []byte
}

const storedColumns = `topic, headers::text, payload`

func (s *stored) fields(dest []any) []any { return append(dest, &s.topic, &s.headers, &s.payload) }

func (s *stored) size() int { return len(s.headers) + len(s.payload) }

func store(topic string, msg *message.Message) stored {
	var own []string
	if !wire.IsText(topic) {
		own = []string{exactTopic, base64.StdEncoding.EncodeToString([]byte(topic))}
		topic = failure.Storable(topic)
	}
	id := wire.ID(msg)
	s := stored{topic, string(wire.AppendHeaders(make([]byte, 0, 512), id, wire.Outgoing(msg, id), own...)), msg.Payload}
	if s.payload == nil {
		s.payload = []byte{}
	}
	return s
}

// message returns a new message each time, since a publisher may keep it or
// change its metadata. The payload is shared, as it is by Watermill's Copy.
func (s *stored) message(id int64, created time.Time) (topic string, msg *message.Message) {
	md, own := wire.DecodeHeaders(s.headers)
	topic = s.topic
	if exact, err := base64.StdEncoding.DecodeString(own[exactTopic]); err == nil && len(exact) > 0 {
		topic = string(exact)
	}
	msg = message.NewMessage(md[wire.MessageID], s.payload)
	if msg.Metadata = md; msg.UUID == "" {
		msg.UUID = destinations.DerivedID(id, created)
	}
	return topic, msg
}
