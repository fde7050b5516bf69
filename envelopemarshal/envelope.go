package envelopemarshal

import (
	"cmp"
	"maps"
	"math"
	"strconv"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/wire"
)

// Envelope is a message with its headers parsed.
type Envelope struct {
	// MessageID is the Watermill UUID, and what an inbox tells repeats by.
	MessageID string
	// Name is the stable name, such as ordering.order-placed.
	Name string
	// Version is the version of Payload. Zero is written as 1.
	Version int
	Payload []byte
	// ContentType says how Payload is encoded. Empty is written as application/json.
	ContentType string
	// OccurredAt is written in UTC, to 100 ns.
	OccurredAt time.Time
	// AggregateType and AggregateID are optional. Messages with one AggregateID
	// are handled in order.
	AggregateType string
	AggregateID   string
	// Metadata holds every other header.
	Metadata message.Metadata
}

const (
	wantID      = "the message's id"
	wantName    = "a stable name such as ordering.order-placed"
	wantVersion = "a whole number from 1"
	wantTime    = "an RFC 3339 time"
	maxVersion  = math.MaxInt32
)

// FromMessage reads msg's envelope, or returns a [HeaderError]. The id is the
// message's UUID or, if that is empty, its messageId header.
func FromMessage(msg *message.Message) (Envelope, error) {
	e, err := parse(msg)
	if err != nil {
		return Envelope{}, err
	}
	e.Metadata = maps.Clone(msg.Metadata)
	dropEnvelopeHeaders(e.Metadata)
	return e, nil
}

// parse is FromMessage without the other headers.
func parse(msg *message.Message) (Envelope, error) {
	md := msg.Metadata
	e := Envelope{
		MessageID:     cmp.Or(msg.UUID, md[wire.MessageID]),
		Name:          md[wire.Name],
		Version:       1,
		Payload:       msg.Payload,
		ContentType:   cmp.Or(md[wire.ContentType], wire.JSON),
		AggregateType: md[wire.AggregateType],
		AggregateID:   md[wire.AggregateID],
	}
	if err := e.checkIdentity(); err != nil {
		return e, err
	}
	var err error
	if e.OccurredAt, err = time.Parse(time.RFC3339, md[wire.OccurredAt]); err != nil {
		return e, badHeader(wire.OccurredAt, md[wire.OccurredAt], wantTime)
	}
	if text := md[wire.Version]; text != "" {
		version, err := strconv.ParseUint(text, 10, 31)
		if err != nil || version == 0 {
			return e, badHeader(wire.Version, text, wantVersion)
		}
		e.Version = int(version)
	}
	return e, nil
}

func (e *Envelope) checkIdentity() error {
	if e.MessageID == "" {
		return badHeader(wire.MessageID, "", wantID)
	}
	if e.Name == "" {
		return badHeader(wire.Name, "", wantName)
	}
	return nil
}

// Message returns e as a Watermill message, or a [HeaderError] if a required
// field is missing or could not be read back.
func (e Envelope) Message() (*message.Message, error) {
	if err := e.checkIdentity(); err != nil {
		return nil, err
	}
	if e.Version < 0 || e.Version > maxVersion {
		return nil, badHeader(wire.Version, strconv.Itoa(e.Version), wantVersion)
	}
	at := e.OccurredAt.UTC()
	if at.IsZero() {
		return nil, badHeader(wire.OccurredAt, "", wantTime)
	}
	if year := at.Year(); year < 1 || year > 9999 {
		return nil, badHeader(wire.OccurredAt, at.String(), wantTime)
	}

	msg := message.NewMessage(e.MessageID, e.Payload)
	md := msg.Metadata
	maps.Copy(md, e.Metadata)
	dropEnvelopeHeaders(md)
	md[wire.MessageID] = e.MessageID
	md[wire.Name] = e.Name
	md[wire.Version] = strconv.Itoa(max(e.Version, 1))
	md[wire.ContentType] = cmp.Or(e.ContentType, wire.JSON)
	md[wire.OccurredAt] = at.Format(wire.TimeLayout)
	if e.AggregateType != "" {
		md[wire.AggregateType] = e.AggregateType
	}
	if e.AggregateID != "" {
		md[wire.AggregateID] = e.AggregateID
	}
	return msg, nil
}

func dropEnvelopeHeaders(md message.Metadata) {
	for _, header := range wire.Envelope {
		delete(md, header)
	}
}
