package pgmq

import (
	"cmp"
	"encoding/base64"
	"fmt"
	"strconv"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/google/uuid"
	"github.com/tidwall/gjson"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/wire"
)

// pgmill's own headers. All hold strings.
const (
	// hEncoding is "base64" when the body is a JSON string of the payload's base64.
	hEncoding = wire.OwnPrefix + "encoding"
	// hBytes is the exact text of a JSON payload that was not declared as JSON.
	hBytes = wire.OwnPrefix + "bytes"
	// hTopic is the topic, where neither the queue nor the name header tells it.
	hTopic = wire.OwnPrefix + "topic"
	// hRoutingKey is what an unrouted message is to be routed by.
	hRoutingKey = wire.OwnPrefix + "routing-key"
	// hAttempts counts failed attempts. read_ct cannot, as every claim raises it.
	hAttempts = wire.OwnPrefix + "attempts"
	// hSettled is read_ct less the recent claims that ended with a lapsed lease.
	hSettled = wire.OwnPrefix + "settled"
	// hReason marks an archived row as a dead letter, and says why.
	hReason = wire.OwnPrefix + "reason"
	// hID keeps the id of a message without a messageId through a replay.
	hID = wire.OwnPrefix + "id"
	// hHeaders keeps the JSON text of headers that were not an object.
	hHeaders = wire.OwnPrefix + "headers"
)

// Row is a message ready to be sent. Empty Headers are stored as null.
type Row struct {
	Body, Headers string
	Delay         wire.Delay
}

// Encoder turns messages into rows.
type Encoder struct {
	// Topic is recorded if it is set and differs from the name header.
	Topic string
	// Bare leaves out the headers.
	Bare bool

	buffer []byte
}

// Encode returns a row that Postgres will accept.
func (e *Encoder) Encode(msg *message.Message) (Row, error) {
	delay, err := wire.ParseDelay(msg.Metadata)
	if err != nil {
		return Row{}, err
	}
	row, own := Row{Body: string(msg.Payload), Delay: delay}, make([]string, 0, 4)
	switch {
	case !fitsJSONB(row.Body):
		row.Body = `"` + base64.StdEncoding.EncodeToString(msg.Payload) + `"`
		row.Headers = `{"` + hEncoding + `":"base64"}`
		own = append(own, hEncoding, "base64")
	case !wire.IsJSON(msg.Metadata[wire.ContentType]):
		own = append(own, hBytes, row.Body)
	}
	if e.Bare {
		return row, nil
	}
	if e.Topic != "" && e.Topic != msg.Metadata[wire.Name] {
		own = append(own, hTopic, failure.Storable(e.Topic))
	}
	id := wire.ID(msg)
	e.buffer = wire.AppendHeaders(e.buffer[:0], id, wire.Outgoing(msg, id), own...)
	row.Headers = string(e.buffer)
	return row, nil
}

// Stored is a row of a queue or an archive, as storedColumns returns it.
type Stored struct {
	EnqueuedAt time.Time
	body       []byte
	headers    string
}

// The body is left behind where the headers have its exact bytes.
const storedColumns = `enqueued_at,
	case when headers->>'` + hBytes + `' is null then message::text end, coalesce(headers::text, '')`

// Fields appends the scan targets of a Stored.
func (s *Stored) Fields(dest []any) []any { return append(dest, &s.EnqueuedAt, &s.body, &s.headers) }

// Size returns the bytes that were read.
func (s *Stored) Size() int { return len(s.body) + len(s.headers) }

// Decoded is a stored message, with what pgmill recorded about it.
type Decoded struct {
	Message *message.Message
	// Topic is empty if the row does not tell.
	Topic  string
	Reason string
	Tally
	// Unreadable is set if the body is not what the headers say. The payload is
	// then the body as stored.
	Unreadable error
}

// Tally is a message's record of failures.
type Tally struct {
	Attempts int
	// Settled is how many of the row's claims are accounted for.
	Settled int
}

// derivedIDs is the namespace of the ids of messages that came without one.
var derivedIDs = uuid.NewSHA1(uuid.NameSpaceURL, []byte("github.com/pgmill/pgmill/pgmqpubsub"))

// Decode reads any row, whoever wrote it.
func (s *Stored) Decode(q Queue, msgID int64) Decoded {
	md, own := wire.DecodeHeaders(s.headers)
	d := Decoded{Topic: cmp.Or(own[hTopic], md[wire.Name]), Reason: own[hReason], Tally: Tally{count(own[hAttempts]), count(own[hSettled])}}
	id := cmp.Or(md[wire.MessageID], own[hID])
	if id == "" {
		// msg_id alone starts over when a queue is made again.
		id = uuid.NewSHA1(derivedIDs, fmt.Appendf(nil, "%s/%d/%d", q, msgID, s.EnqueuedAt.UnixMicro())).String()
	}
	payload := s.body
	if exact, ok := own[hBytes]; ok {
		payload = []byte(exact)
	} else if encoding, ok := own[hEncoding]; ok {
		text := gjson.ParseBytes(s.body)
		if decoded, err := base64.StdEncoding.DecodeString(text.Str); err == nil && text.Type == gjson.String && encoding == "base64" {
			payload = decoded
		} else {
			d.Unreadable = fmt.Errorf("the body is not in the encoding %.32q that its %s header names", encoding, hEncoding)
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
