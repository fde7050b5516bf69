package wire

import (
	"encoding/base64"
	"encoding/binary"
	"slices"
	"strings"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/tidwall/gjson"

	"github.com/pgmill/pgmill/internal/failure"
)

// OwnPrefix starts the headers in which pgmill keeps its own bookkeeping.
// Handlers never see them.
const OwnPrefix = "pgmill-"

// escaped holds the metadata that cannot stand in jsonb as it is: text with NUL
// or invalid UTF-8, and keys that start with OwnPrefix. It is the base64 of
// keys and values in turn, each after its length as a varint.
const escaped = OwnPrefix + "escaped"

// Envelope lists the envelope headers. They are in the order in which jsonb keeps
// keys, which saves Postgres a sort.
var Envelope = []string{Name, Version, MessageID, OccurredAt, AggregateID, ContentType, AggregateType}

// AppendHeaders appends a JSON object that jsonb accepts and from which
// DecodeHeaders recovers md exactly, with id as its messageId. own lists keys
// and values of pgmill's bookkeeping in turn, all valid text.
func AppendHeaders(dst []byte, id string, md message.Metadata, own ...string) []byte {
	var awkward []byte
	dst = append(dst, '{')
	add := func(k, v string) {
		if isPlain(v) && isPlain(k) && !strings.HasPrefix(k, OwnPrefix) {
			dst = append(append(append(append(append(dst, '"'), k...), `":"`...), v...), `",`...)
			return
		}
		cleanKey := IsText(k) && !strings.HasPrefix(k, OwnPrefix)
		if !cleanKey || !IsText(v) {
			awkward = appendCounted(appendCounted(awkward, k), v)
			// A readable copy stays, so that such a value still serves as a key.
			v = failure.Storable(v)
		}
		if cleanKey {
			dst = appendPair(dst, k, v)
		}
	}
	written := 0
	for _, k := range Envelope {
		v, ok := md[k]
		if ok {
			written++
		}
		if k == MessageID {
			add(k, id)
		} else if ok {
			add(k, v)
		}
	}
	if written < len(md) {
		for k, v := range md {
			if !slices.Contains(Envelope, k) {
				add(k, v)
			}
		}
	}
	for i := 0; i < len(own); i += 2 {
		dst = appendPair(dst, own[i], own[i+1])
	}
	if awkward != nil {
		dst = appendPair(dst, escaped, base64.StdEncoding.EncodeToString(awkward))
	}
	dst[len(dst)-1] = '}'
	return dst
}

func appendCounted(dst []byte, s string) []byte {
	return append(binary.AppendUvarint(dst, uint64(len(s))), s...)
}

func appendPair(dst []byte, k, v string) []byte {
	return append(gjson.AppendJSONString(append(gjson.AppendJSONString(dst, k), ':'), v), ',')
}

// isPlain reports whether s is printable ASCII that JSON takes as it is.
func isPlain(s string) bool {
	for i := range len(s) {
		if c := s[i]; c < ' ' || c > '~' || c == '"' || c == '\\' {
			return false
		}
	}
	return true
}

// DecodeHeaders reads any JSON as headers. Null is absent, a value that is not
// a string becomes its JSON text, and anything but an object has no headers.
// own holds pgmill's bookkeeping, and is nil if there is none.
func DecodeHeaders(raw string) (md message.Metadata, own map[string]string) {
	md = make(message.Metadata)
	object := gjson.Parse(raw)
	if !object.IsObject() {
		return md, nil
	}
	object.ForEach(func(k, v gjson.Result) bool {
		text := v.Raw
		if v.Type == gjson.String {
			text = v.Str
		}
		switch {
		case v.Type == gjson.Null:
		case !strings.HasPrefix(k.Str, OwnPrefix):
			md[k.Str] = text
		case own == nil:
			own = map[string]string{k.Str: text}
		default:
			own[k.Str] = text
		}
		return true
	})
	if packed, ok := own[escaped]; ok {
		unescape(packed, md)
	}
	return md, own
}

// unescape stops at the first damage, which leaves the readable copies.
func unescape(packed string, md message.Metadata) {
	rest, _ := base64.StdEncoding.DecodeString(packed)
	for len(rest) > 0 {
		var pair [2]string
		for i := range pair {
			length, n := binary.Uvarint(rest)
			if n <= 0 || length > uint64(len(rest)-n) {
				return
			}
			pair[i], rest = string(rest[n:n+int(length)]), rest[n+int(length):]
		}
		md[pair[0]] = pair[1]
	}
}
