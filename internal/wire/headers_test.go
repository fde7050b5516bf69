package wire_test

import (
	"encoding/json"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/wire"
)

func FuzzHeadersAreStringsThatJSONBHoldsAndComeBackExactly(f *testing.F) {
	texts := []string{"", "plain", "\x00", "\xff\xfe", `"\u0000\`, "\n\u2028<😀\uFFFD", "pgmill-escaped", "pgmill-topic", wire.MessageID}
	for _, a := range texts {
		for _, b := range texts {
			f.Add(a, a, b, b, a)
		}
	}
	f.Fuzz(func(t *testing.T, id, key1, value1, key2, value2 string) {
		md := message.Metadata{key1: value1, key2: value2}
		encoded := wire.AppendHeaders(nil, id, md, "pgmill-topic", "orders")
		require.True(t, wire.IsText(string(encoded)))
		var flat map[string]string
		require.NoError(t, json.Unmarshal(encoded, &flat))
		for k, v := range flat {
			require.True(t, wire.IsText(k) && wire.IsText(v), "%q: %q", k, v)
		}

		decoded, own := wire.DecodeHeaders(string(encoded))
		md[wire.MessageID] = id
		require.Equal(t, md, decoded)
		require.Equal(t, "orders", own["pgmill-topic"])
	})
}
