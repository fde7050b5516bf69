// Package wire is the form in which a message is stored and sent: the names of
// the envelope headers, and metadata as a flat JSON object of strings.
package wire

import (
	"errors"
	"fmt"
	"maps"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/google/uuid"

	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/telemetry"
)

// The envelope headers.
const (
	MessageID     = "messageId"
	Name          = "name"
	OccurredAt    = "occurredAt"
	Version       = "version"
	ContentType   = "contentType"
	AggregateType = "aggregateType"
	AggregateID   = "aggregateId"
)

// Watermill's delay metadata.
const (
	DelayedUntil = "_watermill_delayed_until"
	DelayedFor   = "_watermill_delayed_for"
)

const (
	// JSON is the content type of a message that declares none.
	JSON = "application/json"
	// TimeLayout is the form in which OccurredAt is written, in UTC.
	TimeLayout = "2006-01-02T15:04:05.0000000-07:00"
	// DefaultMaxBytes is the default limit on payload and metadata together.
	DefaultMaxBytes = 16 << 20
)

// MaxStatementBytes bounds the message bytes in one SQL statement. Postgres
// refuses 1 GB.
const MaxStatementBytes = 32 << 20

// ErrTooLarge means that a message is past a size limit.
var ErrTooLarge = errors.New("pgmill: message is too large")

// NewID returns a lower-case UUIDv7.
func NewID() string { return uuid.Must(uuid.NewV7()).String() }

// ID returns the id under which msg is sent: its UUID, failing that its
// messageId header, failing that a new one.
func ID(msg *message.Message) string {
	if msg.UUID != "" {
		return msg.UUID
	}
	if id := msg.Metadata[MessageID]; id != "" {
		return id
	}
	return NewID()
}

// Outgoing returns the metadata to send for msg under id: its own, plus the
// lineage and trace of its context where it has none. The message is not
// changed, and neither may the result be, which can be the message's own map.
func Outgoing(msg *message.Message, id string) message.Metadata {
	ctx := msg.Context()
	correlation, causation := delivery.Lineage(ctx, id)
	if causation == "" && !telemetry.Traced(ctx) {
		return msg.Metadata
	}
	md := make(message.Metadata, len(msg.Metadata)+4)
	maps.Copy(md, msg.Metadata)
	if causation != "" {
		if md[delivery.CorrelationID] == "" {
			md[delivery.CorrelationID] = correlation
		}
		if md[delivery.CausationID] == "" {
			md[delivery.CausationID] = causation
		}
	}
	telemetry.Inject(ctx, md)
	return md
}

// CheckSize returns a permanent ErrTooLarge if msg has more than limit bytes.
func CheckSize(msg *message.Message, limit int) error {
	size := len(msg.UUID) + len(msg.Payload)
	for k, v := range msg.Metadata {
		size += len(k) + len(v)
	}
	if size > limit {
		return failure.Permanent(fmt.Errorf("%w: %.64q has %d bytes of payload and metadata, and the limit is %d", ErrTooLarge, msg.UUID, size, limit))
	}
	return nil
}

// Limit gives a MaxMessageBytes setting its default, and checks it.
func Limit(setting *int) error {
	const most = 64 << 20
	if *setting > most {
		return failure.Config("MaxMessageBytes", "%d is above the most, %d", *setting, most)
	}
	return failure.Default("MaxMessageBytes", setting, DefaultMaxBytes)
}

// IsJSON reports whether a content type declares JSON.
func IsJSON(contentType string) bool {
	media, _, _ := strings.Cut(contentType, ";")
	media = strings.ToLower(strings.TrimSpace(media))
	return media == JSON || media == "text/json" || strings.HasSuffix(media, "+json")
}

// IsText reports whether Postgres can hold s as text.
func IsText(s string) bool { return utf8.ValidString(s) && strings.IndexByte(s, 0) < 0 }

// Delay is when a message is due: at Until if that is set, otherwise For after
// it is stored.
type Delay struct {
	Until time.Time
	For   time.Duration
}

// Args returns the delay as the two bigint arguments of DueSQL.
func (d Delay) Args() (until, wait int64) {
	if !d.Until.IsZero() {
		return d.Until.UnixMicro(), 0
	}
	return 0, d.For.Microseconds()
}

// DueSQL returns the SQL for when a message is due, from the expressions that
// hold its Delay.Args. It is null for a message without a delay.
func DueSQL(until, wait string) string {
	return `case when ` + until + ` > 0 then timestamptz 'epoch' + ` + until + ` * interval '1 microsecond'
		when ` + wait + ` > 0 then clock_timestamp() + ` + wait + ` * interval '1 microsecond' end`
}

// ParseDelay reads Watermill's delay metadata. The message is never due before
// the time that was asked for, and at most a second after it.
func ParseDelay(md message.Metadata) (Delay, error) {
	until, wait := md[DelayedUntil], md[DelayedFor]
	if until == "" && wait == "" {
		return Delay{}, nil
	}
	duration, err := time.ParseDuration(wait)
	if until == "" {
		if err != nil {
			return Delay{}, failure.Permanent(failure.Config(DelayedFor, "%.64q is not a duration", wait))
		}
		return Delay{For: duration}, nil
	}
	due, err := time.Parse(time.RFC3339, until)
	if err != nil {
		return Delay{}, failure.Permanent(failure.Config(DelayedUntil, "%.64q is not an RFC 3339 time", until))
	}
	// Watermill sets both, and cuts the time down to whole seconds. What was asked
	// for is within that second, and no later than the duration counted from now.
	if due.Nanosecond() == 0 && duration > 0 {
		due = due.Add(min(max(time.Now().Add(duration).Sub(due), 0), time.Second))
	}
	return Delay{Until: due}, nil
}
