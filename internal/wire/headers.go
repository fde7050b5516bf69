package wire

import (
	"encoding/base64"
	"encoding/binary"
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

// AppendHeaders appends a JSON object that jsonb accepts and from which
// DecodeHeaders recovers md exactly, with id as its messageId. own lists keys
// and values of pgmill's bookkeeping in turn, all valid text.
func AppendHeaders(dst []byte, id string, md message.Metadata, own ...string) []byte {
	var awkward []byte
	dst = append(dst, '{')
	add := func(k, v string) {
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
	add(MessageID, id)
	for k, v := range md {
		if k != MessageID {
			add(k, v)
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
	return append(appendString(append(appendString(dst, k), ':'), v), ',')
}

// appendString quotes valid text.
func appendString(dst []byte, s string) []byte {
	for i := range len(s) {
		if c := s[i]; c < ' ' || c == '"' || c == '\\' {
			return gjson.AppendJSONString(dst, s)
		}
	}
	return append(append(append(dst, '"'), s...), '"')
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
