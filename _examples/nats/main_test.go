package main

import (
	"context"
	"log"
	"os"
	"strings"
	"testing"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/internal/transporttest"
	"github.com/pgmill/pgmill/transport"
)

// urlVariable also reaches the replicas that the suite runs as processes.
const urlVariable = "TEST_NATS_URL"

func TestMain(m *testing.M) {
	err := transport.Register("jetstream", func(_ context.Context, pool *pgxpool.Pool, config transport.Config, logger watermill.LoggerAdapter) (transport.Custom, error) {
		// Each test has a database, and so a stream, of its own.
		return openJetStream(os.Getenv(urlVariable), pool.Config().ConnConfig.Database, config.Service, logger)
	})
	if err != nil {
		log.Fatal(err)
	}
	testenv.Main(m)
}

func serve(t *testing.T) {
	url, stop, err := startServer()
	require.NoError(t, err)
	t.Cleanup(stop)
	t.Setenv(urlVariable, url)
}

func TestOrdersAreShippedInOrder(t *testing.T) {
	serve(t)
	ctx, cancel := context.WithTimeout(t.Context(), transporttest.Patience)
	defer cancel()
	var out strings.Builder

	require.NoError(t, ship(ctx, testenv.Pool(t), &out, "o-1", "o-2"))

	require.Equal(t, "shipping o-1\nshipping o-2\n", out.String())
}

func TestSuite(t *testing.T) {
	serve(t)
	transporttest.Run(t, transporttest.Subject{Transport: "jetstream", DropsUnrouted: true})
}
