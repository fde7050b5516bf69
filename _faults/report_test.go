package faults

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestSteadyGrowthFailsARunAndNoiseDoesNot(t *testing.T) {
	t.Parallel()
	var leaking, noisy Report
	for round := range 10 {
		leaking.record("goroutines", 30, float64(40+25*round))
		noisy.record("goroutines", 30, float64(40+25*(round%3)))
	}
	assert.ErrorContains(t, leaking.Err(), "not flat: goroutines")
	assert.NoError(t, noisy.Err())
}

func TestAFloodOfLinesOrDialsFailsARun(t *testing.T) {
	t.Parallel()
	during := func(n noise) error {
		return (&Report{outages: []outage{{kind: crash, length: 10 * time.Second, noise: n}}}).Err()
	}
	assert.NoError(t, during(noise{lines: 100, dials: 100}))
	assert.ErrorContains(t, during(noise{lines: 5000}), "no backoff")
	assert.ErrorContains(t, during(noise{dials: 5000}), "no backoff")
}

func TestTheSeedFixesTheSchedule(t *testing.T) {
	t.Parallel()
	config := Config{Seed: 7, Faults: 320, Rounds: 8, Lease: time.Second, LongFault: time.Minute, services: allServices, deck: fullDeck}
	first := schedule(config)
	assert.Equal(t, first, schedule(config))
	config.Seed++
	assert.NotEqual(t, first, schedule(config))

	all := slices.Concat(first...)
	assert.Len(t, all, 320)
	assert.Len(t, slices.DeleteFunc(all, func(f fault) bool { return f.length != time.Minute }), 4)
}
