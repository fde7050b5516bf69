package main

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/pgmill/pgmill/_examples/internal/exampletest"
	"github.com/pgmill/pgmill/internal/testenv"
)

func TestMain(m *testing.M) { exampletest.Main(m, main) }

func TestEachRunShipsItsOrderOnce(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	for run := 1; run <= 2; run++ {
		example := exampletest.Start(t, pool)
		example.WaitLine("booking a shipment")
		exampletest.Await(t, pool, run, `table shipments`)
		exampletest.Stop(t, example)
	}
	assert.ElementsMatch(t, exampletest.Await(t, pool, 2, `table orders`), exampletest.Await(t, pool, 2, `table shipments`))
}
