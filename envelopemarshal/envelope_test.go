package envelopemarshal_test

import (
	"encoding/json"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/envelopemarshal"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const dotNetHeaders = `{
  "messageId": "0199c2a4-7b1e-7c3d-8e5f-1a2b3c4d5e6f", "name": "ordering.order-placed", "version": "2",
  "contentType": "application/json", "occurredAt": "2026-09-13T12:00:00.0000000+00:00",
  "aggregateType": "Order", "aggregateId": "ORD_0199c2a4-7b1e-7c3d-8e5f-6f5e4d3c2b1a"
}`

// dotNetMessage has no UUID, like any message of a producer that is not Watermill.
func dotNetMessage(t *testing.T) *message.Message {
	msg := message.NewMessage("", []byte(`{"ID":"o-1"}`))
	require.NoError(t, json.Unmarshal([]byte(dotNetHeaders), &msg.Metadata))
	return msg
}

func requireBadHeader(t *testing.T, err error, header string) {
	t.Helper()
	var bad *envelopemarshal.HeaderError
	require.ErrorAs(t, err, &bad)
	assert.Equal(t, header, bad.Header)
	assert.ErrorContains(t, err, header)
	assert.True(t, pgmill.IsPermanent(err))
}

func TestDotNetHeadersAreReadAndWrittenBackEqual(t *testing.T) {
	t.Parallel()
	e, err := envelopemarshal.FromMessage(dotNetMessage(t))
	require.NoError(t, err)
	assert.Equal(t, "0199c2a4-7b1e-7c3d-8e5f-1a2b3c4d5e6f", e.MessageID)
	assert.Equal(t, "ordering.order-placed", e.Name)
	assert.Equal(t, 2, e.Version)
	assert.Equal(t, "Order", e.AggregateType)
	assert.True(t, e.OccurredAt.Equal(time.Date(2026, 9, 13, 12, 0, 0, 0, time.UTC)))
	assert.Empty(t, e.Metadata)

	msg, err := e.Message()
	require.NoError(t, err)
	written, err := json.Marshal(msg.Metadata)
	require.NoError(t, err)
	assert.JSONEq(t, dotNetHeaders, string(written))
	assert.Equal(t, e.MessageID, msg.UUID)
	assert.Equal(t, `{"ID":"o-1"}`, string(msg.Payload))
}

func TestOptionalHeadersHaveDefaultsAndOthersPassThrough(t *testing.T) {
	t.Parallel()
	msg := message.NewMessage("m-1", nil)
	msg.Metadata = message.Metadata{"name": "a.b", "occurredAt": "2026-09-13T14:00:00.123456789+02:00", "tenant": "acme"}
	e, err := envelopemarshal.FromMessage(msg)
	require.NoError(t, err)
	assert.Len(t, msg.Metadata, 3, "reading leaves the message alone")

	e.Metadata["aggregateId"] = "only the field counts"
	back, err := e.Message()
	require.NoError(t, err)
	assert.Equal(t, message.Metadata{
		"messageId": "m-1", "name": "a.b", "version": "1", "contentType": "application/json",
		"occurredAt": "2026-09-13T12:00:00.1234567+00:00", "tenant": "acme",
	}, back.Metadata)
}

func TestABadHeaderIsNamed(t *testing.T) {
	t.Parallel()
	for header, values := range map[string][]string{
		"messageId":  {""},
		"name":       {""},
		"occurredAt": {"", "yesterday", "2026-09-13T12:00:00"},
		"version":    {"0", "-1", "+1", "1.0", "two", "2147483648"},
	} {
		for _, value := range values {
			msg := dotNetMessage(t)
			msg.Metadata.Set(header, value)
			_, err := envelopemarshal.FromMessage(msg)
			requireBadHeader(t, err, header)
		}
	}
}

func TestAnEnvelopeThatCouldNotBeReadBackIsNotWritten(t *testing.T) {
	t.Parallel()
	now := time.Now()
	for _, c := range []struct {
		header   string
		envelope envelopemarshal.Envelope
	}{
		{"messageId", envelopemarshal.Envelope{Name: "a.b", OccurredAt: now}},
		{"name", envelopemarshal.Envelope{MessageID: "m", OccurredAt: now}},
		{"version", envelopemarshal.Envelope{MessageID: "m", Name: "a.b", OccurredAt: now, Version: -1}},
		{"occurredAt", envelopemarshal.Envelope{MessageID: "m", Name: "a.b"}},
		{"occurredAt", envelopemarshal.Envelope{MessageID: "m", Name: "a.b", OccurredAt: now.AddDate(9000, 0, 0)}},
	} {
		_, err := c.envelope.Message()
		requireBadHeader(t, err, c.header)
	}
}
