package main

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/pgmill/pgmill/_examples/internal/exampletest"
	"github.com/pgmill/pgmill/internal/testenv"
)

func TestMain(m *testing.M) { exampletest.Main(m, main) }

func TestJobOfARolledBackSignUpNeverRuns(t *testing.T) {
	t.Parallel()
	example := exampletest.Start(t, testenv.Pool(t))
	assert.Contains(t, example.WaitLine("rolled back:"), "accounts_pkey")
	assert.Equal(t, "welcome, first@example.com", example.WaitLine("welcome,"))
	assert.Equal(t, "welcome, second@example.com", example.WaitLine("welcome,"))
	exampletest.Stop(t, example)
}
