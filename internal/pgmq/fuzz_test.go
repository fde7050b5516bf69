package pgmq

import (
	"context"
	"encoding/json"
	"strings"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/queue"
	"github.com/pgmill/pgmill/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// Postgres is the judge: it must accept every row, and the message must survive it.
func FuzzMessageThroughJSONB(f *testing.F) {
	for _, payload := range []string{``, `{"a":[1,2.5e3,"\ud83d\ude00"]}`, `"\u0000"`, `"\ud800x"`, `1e99999`, `-`, `01`, "\"\t\"", `"\u12`, `[1,]`, `tru`} {
		f.Add("id", []byte(payload), "key", "value")
		f.Add(payload+"\x00", []byte(payload), "pgmill-bytes", payload)
	}
	pool := testenv.Pool(f)
	f.Fuzz(func(t *testing.T, id string, payload []byte, key, value string) {
		if key == "messageId" || key == "contentType" {
			key = "other"
		}
		sent := message.NewMessage("#"+id, payload)
		sent.Metadata = message.Metadata{key: value, "messageId": sent.UUID}
		row, err := new(Encoder).Encode(sent)
		if err != nil {
			require.Contains(t, key, "_watermill_delayed")
			return
		}
		var stored queue.Stored
		q := Unrouted.Stored(Shape{})
		require.NoError(t, pool.QueryRow(context.Background(),
			`select `+q.Columns()+` from (select now() as enqueued_at, $1::jsonb as message, $2::jsonb as headers) as q`,
			row.Body, row.Headers).Scan(stored.Fields(nil)...))
		require.True(t, sent.Equals(q.Decode(&stored, 1).Message))
		if fitsJSONB(string(payload)) {
			require.True(t, json.Valid(payload))
		}
	})
}

func TestJSONWithMoreValuesThanJSONBHoldsIsNotSentAsJSON(t *testing.T) {
	assert.True(t, fitsJSONB("["+strings.Repeat("1,", 1<<20)+"1]"))
	assert.False(t, fitsJSONB("["+strings.Repeat("1,", 1<<24)+"1]"))
}

func FuzzDecodeAnyRow(f *testing.F) {
	f.Add([]byte(`"AAE="`), `{"pgmill-encoding": "base64", "pgmill-escaped": "/////w==", "a": [1], "pgmill-attempts": "-3"}`)
	f.Add([]byte(`{}`), `{"pgmill-encoding": "rot13"}`)
	f.Add([]byte(nil), `[null]`)
	f.Fuzz(func(t *testing.T, body []byte, headers string) {
		var stored queue.Stored
		fields := stored.Fields(nil)
		*fields[2].(*string), *fields[3].(*[]byte) = headers, body
		d := Unrouted.Stored(Shape{}).Decode(&stored, 1)
		require.NotEmpty(t, d.Message.UUID)
		require.GreaterOrEqual(t, d.Attempts, 0)
		if d.Unreadable != nil {
			require.Equal(t, string(body), string(d.Message.Payload))
		}
	})
}

func FuzzNames(f *testing.F) {
	f.Add("orders", "Orders")
	f.Add("a.b", "a_b")
	f.Add("x_pkey", "'; drop table x; --")
	f.Add("", "a--b")
	f.Fuzz(func(t *testing.T, a, b string) {
		for _, q := range []Queue{TopicQueue(a), GroupQueue(a, b)} {
			_, err := ParseQueue("Queue", q.String())
			require.NoError(t, err)
			require.NotEqual(t, Unrouted, q)
		}
		assert.Regexp(t, validKey, RoutingKey(a))
		assert.LessOrEqual(t, len(RoutingKey(a)), 255)
		if a != b {
			assert.NotEqual(t, TopicQueue(a), TopicQueue(b))
			assert.NotEqual(t, GroupQueue(a, b), GroupQueue(b, a))
			assert.NotEqual(t, RoutingKey(a), RoutingKey(b))
		}
	})
}

// Queues outlive releases, so these names must never change.
func TestNamesAreStable(t *testing.T) {
	assert.Equal(t, "orders", TopicQueue("orders").String())
	assert.Equal(t, "ordering_order_placed__egcmnv66acb7", TopicQueue("ordering.order-placed").String())
	assert.Equal(t, "shipping_ordering_order_placed__xcsfpv2v53rz", GroupQueue("shipping", "ordering.order-placed").String())
	assert.Equal(t, "odd_topic__rwl4jktcm6vo", RoutingKey("odd topic!"))
}
