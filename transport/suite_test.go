package transport_test

import (
	"testing"

	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/internal/transporttest"
	"github.com/pgmill/pgmill/transport"
)

// subject returns a built-in transport, with its server if it needs one.
func subject(name string, variables ...string) transporttest.Subject {
	s := transporttest.Subject{Transport: name}
	if name == transport.AMQP {
		s.Variables = func(w *transporttest.World) []string {
			return append([]string{"PGMILL_AMQP_URL=" + testenv.AMQPURL(w.T)}, variables...)
		}
	}
	return s
}

func TestSuite(t *testing.T) {
	t.Parallel()
	subjects := map[string]transporttest.Subject{"amqp-quorum": subject(transport.AMQP, "PGMILL_AMQP_QUORUM=true")}
	for _, name := range builtIn {
		subjects[name] = subject(name)
	}
	for name, s := range subjects {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			transporttest.Run(t, s)
		})
	}
}
