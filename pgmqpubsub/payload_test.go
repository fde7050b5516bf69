package pgmqpubsub_test

import (
	"maps"
	"strings"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/pgmill/pgmill/internal/testenv"
)

func declared(payload string) *message.Message {
	msg := message.NewMessage("1", []byte(payload))
	msg.Metadata.Set("contentType", "application/json; charset=utf-8")
	return msg
}

func TestPayloadsThatJSONBCannotHoldReturnUnchanged(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	pub, sub := newPublisher(t, pool, pubConfig{}), newSubscriber(t, pool, subConfig{})
	var allBytes []byte
	for b := range 256 {
		allBytes = append(allBytes, byte(b))
	}
	for _, payload := range []string{
		string(allBytes), "", " ", "plain text", `"\u0000"`, `"\ud800"`, `"\udc00\ud800"`, "\"\xff\"", `1e1000000`, `[1e-20000]`, `{"a":1}x`,
		"[" + strings.Repeat("1e9999,", 100) + "1]", strings.Repeat("[", 100_000) + strings.Repeat("]", 100_000), "\ufeff{}",
	} {
		require.NoError(t, pub.Publish(topic, declared(payload)))
		msgs := drain(t, sub, topic)
		require.Len(t, msgs, 1)
		assert.True(t, payload == string(msgs[0].Payload), "%.40q came back as %.40q", payload, msgs[0].Payload)
	}
}

func TestJSONIsStoredAsJSONBForEveryClient(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	const payload = `{"b": [ ], "a":12345678901234567890123, "c":"\ud83d\ude00 \\u0000"}`
	require.NoError(t, newPublisher(t, pool, pubConfig{}).Publish(topic, declared(payload), message.NewMessage("2", []byte(payload))))

	assert.Equal(t, 2, scalar[int](t, pool, `select count(*) from pgmq.read('orders', 0, 10) where message = $1::jsonb`, payload))
	msgs := drain(t, newSubscriber(t, pool, subConfig{}), topic)
	require.Len(t, msgs, 2)
	assert.JSONEq(t, payload, string(msgs[0].Payload))
	assert.Equal(t, payload, string(msgs[1].Payload), "undeclared JSON keeps its bytes")
	assert.True(t, scalar[bool](t, pool, `select bool_and(jsonb_typeof(value) = 'string') from pgmq.a_orders, jsonb_each(headers)`))
}

func TestHeadersCanBeTurnedOff(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	pub := newPublisher(t, pool, pubConfig{DisableHeaders: true})
	require.NoError(t, pub.Publish(topic, keyed("1", "a")))
	require.NoError(t, pub.Publish(topic, keyed("2", "a"), message.NewMessage("3", []byte{0, 1})))
	assert.Equal(t, 2, scalar[int](t, pool, `select count(*) from pgmq.q_orders where headers is null`))
	msgs := drain(t, newSubscriber(t, pool, subConfig{}), topic)
	require.Len(t, msgs, 3)
	assert.Equal(t, message.Payload{0, 1}, msgs[2].Payload)
}

func TestAnyRowFromAnotherProducerIsDelivered(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	exec(t, pool, `select pgmq.create('orders')`)
	exec(t, pool, `select pgmq.send('orders', body::jsonb, headers::jsonb) from (values
		('{"n": 1}', '{"version": 2, "tags": ["a", 1], "aggregateId": null, "ok": true, "pgmill-attempts": "lots"}'),
		(null, '[1, 2]'), ('null', 'null'), ('"text"', null), ('7', '"a string"')) as sent (body, headers)`)

	// A nack rewrites the headers, whatever they were.
	sub := newSubscriber(t, pool, subConfig{RetryDelay: 1})
	var first []*message.Message
	_, err := sub.ConsumeOnce(t.Context(), topic, func(msg *message.Message) error {
		first = append(first, msg)
		return assert.AnError
	})
	require.NoError(t, err)
	msgs := drain(t, sub, topic)

	require.Len(t, msgs, 5)
	assert.Equal(t, ids(first), ids(msgs), "ids are stable")
	assert.NotEqual(t, msgs[0].UUID, msgs[1].UUID)
	assert.Equal(t, message.Metadata{"version": "2", "tags": `["a", 1]`, "ok": "true"}, msgs[0].Metadata)
	for i, want := range []string{`{"n": 1}`, "", "null", `"text"`, "7"} {
		assert.Equal(t, want, string(msgs[i].Payload))
	}
}

func TestArbitraryMessagesRoundTrip(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	pub, sub := newPublisher(t, pool, pubConfig{}), newSubscriber(t, pool, subConfig{})
	pieces := rapid.SampledFrom([]string{
		`{`, `}`, `[`, `]`, `"`, `:`, `,`, `\`, `\u0000`, `\ud83d`, `\ude00`, `\u00e9`, `1`, `0`, `-`, `.`, `e`, `E+`, `99999`,
		`null`, `"a"`, ` `, "\n", "\x00", "\xff", "é", "\u2028", `pgmill-`, `pgmill-escaped`,
	})
	text := rapid.OneOf(
		rapid.Map(rapid.SliceOfN(pieces, 0, 6), func(p []string) string { return strings.Join(p, "") }),
		rapid.Map(rapid.SliceOf(rapid.Byte()), func(b []byte) string { return string(b) }),
		rapid.String(),
	)
	anyMessage := rapid.Custom(func(t *rapid.T) *message.Message {
		msg := message.NewMessage("id"+text.Draw(t, "id"), []byte(text.Draw(t, "payload")))
		maps.Copy(msg.Metadata, rapid.MapOfN(text, text, 0, 4).Draw(t, "metadata"))
		return msg
	})

	var sent []*message.Message
	for seed := range 3000 {
		sent = append(sent, anyMessage.Example(seed))
	}
	require.NoError(t, pub.Publish(topic, sent...))
	received := drain(t, sub, topic)
	require.Len(t, received, len(sent))
	for i, want := range sent {
		want.Metadata.Set("messageId", want.UUID)
		require.True(t, want.Equals(received[i]), "seed %d: sent %q %q %q, got %q %q %q",
			i, want.UUID, want.Payload, want.Metadata, received[i].UUID, received[i].Payload, received[i].Metadata)
	}
}
