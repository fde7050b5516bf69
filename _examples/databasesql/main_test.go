package main

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/pgmill/pgmill/_examples/internal/exampletest"
	"github.com/pgmill/pgmill/internal/testenv"
)

func TestMain(m *testing.M) { exampletest.Main(m, main) }

func TestOrderIsShippedOnce(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	example := exampletest.Start(t, pool)
	example.WaitLine("booking a shipment")
	exampletest.Await(t, pool, 1, `table shipments`)
	exampletest.Stop(t, example)
	assert.Equal(t, exampletest.Await(t, pool, 1, `table orders`), exampletest.Await(t, pool, 1, `table shipments`))
}
