package envelopemarshal

import (
	"fmt"
	"reflect"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/wire"
)

// Marshaler is a registry of contracts and a cqrs.CommandEventMarshaler. It
// never changes after [New], and is safe for concurrent use.
type Marshaler struct {
	byType map[reflect.Type]*contract
	byName map[string]map[int]*contract
	codecs map[string]Codec // By media type.
}

var _ cqrs.CommandEventMarshaler = (*Marshaler)(nil)

// Identified is an event or command that supplies its own message id. Without
// one it gets a new UUIDv7.
type Identified interface{ EnvelopeID() string }

// Timed is an event or command that says when it occurred. Without a time it
// gets that of the call to Marshal.
type Timed interface{ EnvelopeTime() time.Time }

// Aggregated is an event or command that belongs to an aggregate. Messages
// with one aggregate id are handled in order.
type Aggregated interface {
	EnvelopeAggregate() (aggregateType, aggregateID string)
}

// Marshal returns v, a registered type or a pointer to one, as a message with
// the envelope headers.
func (m *Marshaler) Marshal(v any) (*message.Message, error) {
	c, err := m.contractOf(v)
	if err != nil {
		return nil, err
	}
	if v, err = pointerTo(v); err != nil {
		return nil, err
	}
	codec := m.codecs[c.media]
	e := Envelope{Name: c.name, Version: c.version, ContentType: codec.ContentType}
	if e.Payload, err = codec.Marshal(v); err != nil {
		return nil, fmt.Errorf("envelopemarshal: encode %v: %w", c, err)
	}
	if own, ok := v.(Identified); ok {
		e.MessageID = own.EnvelopeID()
	}
	if e.MessageID == "" {
		e.MessageID = wire.NewID()
	}
	if own, ok := v.(Timed); ok {
		e.OccurredAt = own.EnvelopeTime()
	}
	if e.OccurredAt.IsZero() {
		e.OccurredAt = time.Now()
	}
	if own, ok := v.(Aggregated); ok {
		e.AggregateType, e.AggregateID = own.EnvelopeAggregate()
	}
	return e.Message()
}

// Unmarshal reads msg into v, a pointer to a registered type, upcasting it from
// an older version if need be. Bad headers and payloads are permanent errors.
func (m *Marshaler) Unmarshal(msg *message.Message, v any) error {
	want, err := m.contractOf(v)
	if err != nil {
		return err
	}
	target := reflect.ValueOf(v)
	if target.Kind() != reflect.Pointer || target.IsNil() {
		return failure.Config("Unmarshal", "it needs a pointer to a %v that is not nil", want.goType)
	}
	e, err := parse(msg)
	if err != nil {
		return err
	}
	if e.Name != want.name {
		return badHeader(wire.Name, e.Name, want.name)
	}
	have := m.byName[e.Name][e.Version]
	if !have.leadsTo(want) {
		return fmt.Errorf("%w: the message is v%d, which cannot be read as %v", ErrUnknownVersion, e.Version, want)
	}
	if have == want {
		return m.decode(&e, v)
	}

	value := reflect.New(have.goType).Interface()
	if err := m.decode(&e, value); err != nil {
		return err
	}
	for ; have != want; have = have.next {
		if value, err = have.upcast(value); err == nil {
			value, err = pointerTo(value)
		}
		if err != nil {
			return fmt.Errorf("envelopemarshal: upcast %v: %w", have, err)
		}
	}
	target.Elem().Set(reflect.ValueOf(value).Elem())
	return nil
}

func (c *contract) leadsTo(want *contract) bool {
	for c != nil && c != want {
		c = c.next
	}
	return c != nil
}

func (m *Marshaler) decode(e *Envelope, v any) error {
	codec, err := m.codecFor(e.ContentType)
	if err != nil {
		return err
	}
	if err := codec.Unmarshal(e.Payload, v); err != nil {
		return failure.Permanent(fmt.Errorf("envelopemarshal: decode %s v%d: %w", e.Name, e.Version, err))
	}
	return nil
}

// pointerTo makes methods with pointer receivers count for a value too.
func pointerTo(v any) (any, error) {
	value := reflect.ValueOf(v)
	if value.Kind() != reflect.Pointer {
		pointer := reflect.New(value.Type())
		pointer.Elem().Set(value)
		return pointer.Interface(), nil
	}
	if value.IsNil() {
		return nil, fmt.Errorf("envelopemarshal: the %T is nil", v)
	}
	return v, nil
}

// Name returns v's stable name. It leaves the version out, so that a cqrs
// processor passes every version to Unmarshal instead of acking those it does
// not expect. For an unregistered type it returns text that is no valid name.
func (m *Marshaler) Name(v any) string {
	c, err := m.contractOf(v)
	if err != nil {
		return fmt.Sprintf("unregistered %T", v)
	}
	return c.name
}

// NameFromMessage returns msg's name header. A message that lacks one is named
// after the topic it was read from, so that Unmarshal gets to refuse it where a
// cqrs processor would have acked it as somebody else's.
func (m *Marshaler) NameFromMessage(msg *message.Message) string {
	name := msg.Metadata[wire.Name]
	if name == "" {
		name, _, _ = strings.Cut(message.SubscribeTopicFromCtx(msg.Context()), topicSeparator)
	}
	return name
}
