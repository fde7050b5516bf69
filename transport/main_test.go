package transport_test

import (
	"flag"
	"testing"

	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/transport"
)

func TestMain(m *testing.M) {
	// These tests mostly wait for servers, so more of them can run than there are cores.
	testing.Init()
	check(flag.Set("test.parallel", "6"))
	testenv.Main(m)
}

var builtIn = []string{transport.Local, transport.PGMQQueue, transport.PGMQTopics, transport.AMQP, transport.SQL}

// onTransports runs test on each of the transports, in a world of its own.
func onTransports(t *testing.T, names []string, test func(t *testing.T, w scene)) {
	t.Parallel()
	for _, name := range names {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, newScene(t, name))
		})
	}
}
