package main

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/testenv"
)

func TestTallyCatchesDoublesAndOvertaking(t *testing.T) {
	postgres, err := testenv.StartPostgres(t.Context())
	require.NoError(t, err)
	defer func() { require.NoError(t, postgres.Close()) }()
	b := &bench{ctx: t.Context(), postgres: postgres, scale: 1}
	twoKeys := shape{body: 256, keys: 2}

	for complaint, order := range map[string][]int{"came twice": {0, 1, 1}, "overtook": {1, 2}} {
		_, err := b.play(pgmillOn(4, func(t *trial) {
			c := t.tally(true)
			for _, i := range order {
				c.add(t.message(i).UUID)
			}
		}), twoKeys)
		require.ErrorContains(t, err, complaint)
	}

	rate, err := b.play(pgmillOn(100, drain(2)), twoKeys)
	require.NoError(t, err)
	require.Positive(t, rate)
}

func TestBodiesHaveTheirStatedSize(t *testing.T) {
	for _, size := range []int{16, 256, 4096} {
		body := newWorkload(1, shape{body: size}).message(0).Payload
		require.Len(t, body, size)
		require.True(t, json.Valid(body))
	}
}
