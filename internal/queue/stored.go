package queue

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/google/uuid"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/wire"
)

// The headers in which pgmill keeps its record of a row. All hold strings.
const (
	// TopicHeader is the topic, where neither the queue nor the name header tells it.
	TopicHeader = wire.OwnPrefix + "topic"
	// AttemptsHeader counts failed attempts. read_ct cannot, as every claim raises it.
	AttemptsHeader = wire.OwnPrefix + "attempts"
	// SettledHeader is read_ct as of the last time that pgmill put the row back.
	SettledHeader = wire.OwnPrefix + "settled"
	// LapseHeader is how pgmill tells its own lapsed claims from other clients'
	// reads. A claim that follows an unsettled one sets it to Watched, or to Lapsed
	// if it is set already.
	LapseHeader = wire.OwnPrefix + "lapse"
	// ErrorHeader is the latest failure, and HandlerHeader names whose it was.
	ErrorHeader   = wire.OwnPrefix + "error"
	HandlerHeader = wire.OwnPrefix + "handler"
	// AwaitsHeader lists, a line each, the handlers that only another replica can
	// run. HadHeader lists those that need not run again.
	AwaitsHeader = wire.OwnPrefix + "awaits"
	HadHeader    = wire.OwnPrefix + "had"
	// OnlyHeader lists the handlers that a replayed message is for, if not for all.
	OnlyHeader = wire.OwnPrefix + "only"
	// ReasonHeader marks an archived row as a dead letter, and says why.
	ReasonHeader = wire.OwnPrefix + "reason"
	// IDHeader is on every dead letter, and keeps the id of a message without a
	// messageId through a replay.
	IDHeader = wire.OwnPrefix + "id"
	// oddHeaders keeps the JSON text of headers that were not an object.
	oddHeaders = wire.OwnPrefix + "headers"
)

// The values of LapseHeader.
const (
	Watched = "watched"
	Lapsed  = "lapsed"
)

// Stored is a row of a queue or an archive, as Queue.Columns returns it.
type Stored struct {
	EnqueuedAt     time.Time
	topic, headers string
	body           []byte
}

// Columns returns the select list of a Stored.
func (q Queue) Columns() string {
	// A time without an end cannot be scanned.
	return `case when isfinite(enqueued_at) then enqueued_at else 'epoch' end, ` + q.Topic + `, coalesce(headers::text, ''), ` + q.Body
}

// TopicOf returns the expression for Decoded.Topic.
func (q Queue) TopicOf() string {
	return `coalesce(nullif(headers->>'` + TopicHeader + `', ''), nullif(` + q.Topic + `, ''), headers->>'` + wire.Name + `')`
}

// Fields appends the scan targets of a Stored.
func (s *Stored) Fields(dest []any) []any {
	return append(dest, &s.EnqueuedAt, &s.topic, &s.headers, &s.body)
}

// Size returns the bytes that were read.
func (s *Stored) Size() int { return len(s.body) + len(s.headers) }

// Decoded is a stored message, with what pgmill recorded about it.
type Decoded struct {
	Message *message.Message
	// Topic is empty if the row does not tell.
	Topic  string
	Reason string
	Only   Names
	// Replayed says that it has been a dead letter.
	Replayed bool
	Record
	// Unreadable is set if the body is not what the headers say. The payload is
	// then the body as stored.
	Unreadable error
}

// Record is what has become of a message so far. Each field has its header.
type Record struct {
	Attempts, Settled int
	Lapse             string
	Error, Handler    string
	Awaits, Had       Names
}

// Names is a list of handlers, a line each.
type Names string

// NamesOf joins names, which have no line breaks.
func NamesOf(names []string) Names { return Names(strings.Join(names, "\n")) }

// List splits the names.
func (n Names) List() []string {
	if n == "" {
		return nil
	}
	return strings.Split(string(n), "\n")
}

// Headers returns the record as a JSON object, with more keys and values in turn.
func (r Record) Headers(more ...string) string {
	pairs := append([]string{
		AttemptsHeader, strconv.Itoa(r.Attempts), SettledHeader, strconv.Itoa(r.Settled),
		LapseHeader, r.Lapse, ErrorHeader, r.Error, HandlerHeader, r.Handler, AwaitsHeader, string(r.Awaits), HadHeader, string(r.Had),
	}, more...)
	object := map[string]string{}
	for pair := range slices.Chunk(pairs, 2) {
		if pair[1] != "" {
			object[pair[0]] = failure.Storable(pair[1])
		}
	}
	text, _ := json.Marshal(object) // A map of strings always marshals.
	return string(text)
}

// derivedIDs is the namespace of the ids of messages that came without one.
var derivedIDs = uuid.NewSHA1(uuid.NameSpaceURL, []byte("github.com/pgmill/pgmill/pgmqpubsub"))

// Decode reads any row, whoever wrote it.
func (q Queue) Decode(s *Stored, msgID int64) Decoded {
	md, own := wire.DecodeHeaders(s.headers)
	d := Decoded{Topic: cmp.Or(own[TopicHeader], s.topic, md[wire.Name])}
	if own != nil {
		d.Reason, d.Only, d.Replayed = own[ReasonHeader], Names(own[OnlyHeader]), own[IDHeader] != ""
		d.Record = Record{
			Attempts: count(own[AttemptsHeader]), Settled: count(own[SettledHeader]), Lapse: own[LapseHeader],
			Error: own[ErrorHeader], Handler: own[HandlerHeader], Awaits: Names(own[AwaitsHeader]), Had: Names(own[HadHeader]),
		}
	}
	id := cmp.Or(md[wire.MessageID], own[IDHeader])
	if id == "" {
		// msg_id alone starts over when a queue is made again.
		id = uuid.NewSHA1(derivedIDs, fmt.Appendf(nil, "%s/%d/%d", q.Name, msgID, s.EnqueuedAt.UnixMicro())).String()
	}
	payload := s.body
	if q.Unpack != nil {
		if payload, d.Unreadable = q.Unpack(s.body, own); d.Unreadable != nil {
			payload = s.body
		}
	}
	d.Message = message.NewMessage(id, payload)
	d.Message.Metadata = md
	return d
}

func count(text string) int {
	if text == "" {
		return 0
	}
	n, _ := strconv.ParseUint(text, 10, 30)
	return int(n)
}

// The parts of statements that read or change a row's record.
const (
	// IsDead holds for the dead letters of an archive.
	IsDead = `headers->>'` + ReasonHeader + `' is not null`
	// IsUnrouted holds for a queue's rows that wait for their topic's first handler.
	IsUnrouted = `vt = 'infinity'`
	// HeadersObject is a row's headers as an object, with nothing lost.
	HeadersObject = `(case when jsonb_typeof(headers) = 'object' then headers
		when coalesce(jsonb_typeof(headers), 'null') = 'null' then '{}'
		else jsonb_build_object('` + oddHeaders + `', headers::text) end)`
	// WithoutRecord is that, less a Record's headers. HadHeader stays, so that a
	// dead letter that is replayed goes only to the handlers that missed it.
	WithoutRecord = `(` + HeadersObject + ` - array['` + AttemptsHeader + `', '` + SettledHeader + `', '` + LapseHeader + `',
		'` + ErrorHeader + `', '` + HandlerHeader + `', '` + AwaitsHeader + `'])`
	// isHeld holds for the rows that wait for a retry or for another replica.
	isHeld = `headers ?| array['` + ErrorHeader + `', '` + AwaitsHeader + `']`
)
