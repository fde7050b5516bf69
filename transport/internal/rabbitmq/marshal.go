package rabbitmq

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"strings"
	"time"

	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/queue"
	"github.com/pgmill/pgmill/internal/wire"
)

// headerPacked holds, as JSON, the metadata that cannot be an AMQP header.
const headerPacked = wire.OwnPrefix + "packed"

const (
	// maxShort is the limit of a header's name and of a property. The client
	// library cuts longer ones off without a word.
	maxShort = 255
	// maxHeaderBytes keeps all headers in one frame.
	// The broker drops a connection that sends a larger one.
	maxHeaderBytes = 100 << 10
	headerOverhead = 6
)

// A quorum queue counts deliveries in these headers. They are no part of the message.
const deliveryCount, acquiredCount = "x-delivery-count", "x-acquired-count"

// awkward reports whether the broker would refuse a header of this name, or act on it.
func awkward(name string) bool {
	switch name {
	case "CC", "BCC", "x-death", deliveryCount, acquiredCount, wamqp.DefaultMessageUUIDHeaderKey:
		return true
	}
	return len(name) > maxShort || strings.HasPrefix(name, wire.OwnPrefix) || !wire.IsText(name)
}

// encode returns the persistent AMQP form of a message.
func encode(id string, md message.Metadata, payload []byte) amqp.Publishing {
	// The default marshaler has no way to fail.
	p, _ := wamqp.DefaultMarshaler{}.Marshal(&message.Message{UUID: id, Metadata: md, Payload: payload})
	var packed message.Metadata
	for name, value := range md {
		if awkward(name) {
			if packed == nil {
				packed = message.Metadata{}
			}
			packed[name] = value
			delete(p.Headers, name)
		}
	}
	if packed != nil {
		p.Headers[wamqp.DefaultMessageUUIDHeaderKey] = id
		p.Headers[headerPacked] = string(wire.AppendHeaders(nil, id, packed))
	}
	if md[wire.MessageID] != id {
		p.Headers[wire.MessageID] = id
	}
	p.MessageId, p.ContentType = short(id), short(md[wire.ContentType])
	return p
}

func short(property string) string {
	if len(property) > maxShort || !wire.IsText(property) {
		return ""
	}
	return property
}

func checkHeaders(id string, p *amqp.Publishing) error {
	size := 0
	for name, value := range p.Headers {
		text, _ := value.(string)
		size += len(name) + len(text) + headerOverhead
	}
	if size > maxHeaderBytes {
		return failure.Permanent(fmt.Errorf("%w: %.64q has %d bytes of headers, and the limit on AMQP is %d", wire.ErrTooLarge, id, size, maxHeaderBytes))
	}
	return nil
}

// decode reads any AMQP message. A header that is not a string becomes its JSON
// text, and a null is absent. Properties become metadata too, unless a header has
// their name.
func decode(d *amqp.Delivery) (topic string, msg *message.Message) {
	md := make(message.Metadata, len(d.Headers))
	for name, value := range d.Headers {
		if value != nil && name != wamqp.DefaultMessageUUIDHeaderKey && name != deliveryCount && name != acquiredCount &&
			!strings.HasPrefix(name, wire.OwnPrefix) {
			md[name] = text(value)
		}
	}
	if packed := text(d.Headers[headerPacked]); packed != "" {
		unpacked, _ := wire.DecodeHeaders(packed)
		maps.Copy(md, unpacked)
	}
	for _, p := range [...]struct{ name, value string }{
		{wire.ContentType, d.ContentType}, {"contentEncoding", d.ContentEncoding}, {delivery.CorrelationID, d.CorrelationId},
		{"replyTo", d.ReplyTo}, {"type", d.Type}, {"appId", d.AppId}, {"userId", d.UserId},
	} {
		if p.value != "" && md[p.name] == "" {
			md[p.name] = p.value
		}
	}
	if !d.Timestamp.IsZero() && md[wire.OccurredAt] == "" {
		md[wire.OccurredAt] = text(d.Timestamp)
	}
	id := cmp.Or(text(d.Headers[wamqp.DefaultMessageUUIDHeaderKey]), md[wire.MessageID], d.MessageId)
	return cmp.Or(text(d.Headers[queue.TopicHeader]), topicOf(d.Exchange), md[wire.Name]), &message.Message{UUID: id, Metadata: md, Payload: d.Body}
}

func text(value any) string {
	switch v := value.(type) {
	case nil:
		return ""
	case string:
		return v
	case []byte:
		return string(v)
	case time.Time:
		return v.UTC().Format(wire.TimeLayout)
	}
	if encoded, err := json.Marshal(value); err == nil {
		return string(encoded)
	}
	return fmt.Sprint(value) // JSON has no NaN.
}
