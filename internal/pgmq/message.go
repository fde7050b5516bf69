package pgmq

import (
	"encoding/base64"
	"fmt"
	"strconv"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/tidwall/gjson"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/feed"
	"github.com/pgmill/pgmill/internal/queue"
	"github.com/pgmill/pgmill/internal/wire"
)

// pgmill's own headers. All hold strings.
const (
	// hEncoding is "base64" when the body is a JSON string of the payload's base64.
	hEncoding = wire.OwnPrefix + "encoding"
	// hBytes is the exact text of a JSON payload that was not declared as JSON.
	hBytes = wire.OwnPrefix + "bytes"
	// hSize is the length of a body that Postgres may compress. Only by unpacking
	// it could a reader find that out.
	hSize = wire.OwnPrefix + "size"
	// hRoutingKey is what an unrouted message is to be routed by.
	hRoutingKey = wire.OwnPrefix + "routing-key"
	hTopic      = queue.TopicHeader
)

// sizedFrom is below the size at which Postgres starts to compress a row.
const sizedFrom = 1024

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
	// Own has more of pgmill's own headers, as keys and values in turn.
	Own []string

	buffer []byte
}

// Encode returns a row that Postgres will accept.
func (e *Encoder) Encode(msg *message.Message) (Row, error) {
	delay, err := wire.ParseDelay(msg.Metadata)
	if err != nil {
		return Row{}, err
	}
	row, own := Row{Body: string(msg.Payload), Delay: delay}, append(make([]string, 0, 4), e.Own...)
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
	if len(row.Body) > sizedFrom {
		own = append(own, hSize, strconv.Itoa(len(row.Body)))
	}
	if e.Topic != "" && e.Topic != msg.Metadata[wire.Name] {
		own = append(own, hTopic, failure.Storable(e.Topic))
	}
	id := wire.ID(msg)
	e.buffer = wire.AppendHeaders(e.buffer[:0], id, wire.Outgoing(msg, id), own...)
	row.Headers = string(e.buffer)
	return row, nil
}

// Stored describes the queue for those who read it.
func (q Queue) Stored(shape Shape) queue.Queue {
	stored := queue.Queue{
		Name: q.name, Table: q.Table(), Archive: q.archive(), Mine: "true", Topic: `''`, SharesIDs: true,
		Body: `message::text`,
		BodySize: `case when pg_column_compression(message) is not null and headers->>'` + hSize + `' ~ '^[0-9]{1,10}$'
			then (headers->>'` + hSize + `')::bigint else ` + feed.SizeOf("message") + ` end`,
		Unpack: unpack,
	}
	if shape.LastRead {
		stored.OnClaim, stored.Copied = ", last_read_at = now()", ", last_read_at"
	}
	return stored
}

// unpack undoes Encode. Where someone has corrected the message column since, it
// wins over the headers.
func unpack(body []byte, own map[string]string) ([]byte, error) {
	if exact, ok := own[hBytes]; ok && sameJSON(exact, body) {
		return []byte(exact), nil
	}
	encoding, ok := own[hEncoding]
	if !ok {
		return body, nil
	}
	text := gjson.ParseBytes(body)
	if text.Type == gjson.JSON && encoding == "base64" {
		return body, nil
	}
	decoded, err := base64.StdEncoding.DecodeString(text.Str)
	if err != nil || text.Type != gjson.String || encoding != "base64" {
		return nil, fmt.Errorf("the body is not in the encoding %.32q that its %s header names", encoding, hEncoding)
	}
	return decoded, nil
}
