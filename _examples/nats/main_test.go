package main

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestMessagesReachJetStreamInOrderAndByteForByte(t *testing.T) {
	payloads := [][]byte{
		[]byte(`{"lines": [],  "a":1, "a":2, "huge": 123456789012345678901234567890123456789}`),
		{0, 0xff},
	}
	for i := range 200 {
		payloads = append(payloads, fmt.Append(nil, i))
	}
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()

	got, err := roundTrip(ctx, testenv.Pool(t), payloads...)
	require.NoError(t, err)
	for i, payload := range payloads {
		require.Equal(t, payload, []byte(got[i].Payload))
		require.NotEmpty(t, got[i].UUID)
		require.Equal(t, got[i].UUID, got[i].Metadata.Get("messageId"))
		require.Equal(t, "customer-1", got[i].Metadata.Get("aggregateId"))
	}
}
