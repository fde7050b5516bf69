package retry

import (
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/pgmill/pgmill/internal/failure"
)

func TestDecide(t *testing.T) {
	policy := Policy{Attempts: 5, Delay: time.Second, MaxDelay: time.Hour}
	for name, c := range map[string]struct {
		err    error
		used   int
		outage bool
		want   Verdict
	}{
		"a failure counts":                {io.EOF, 1, false, Verdict{2, 2 * time.Second, false}},
		"the last one gives up":           {io.EOF, 4, false, Verdict{5, 16 * time.Second, true}},
		"an outage does not count":        {io.EOF, 4, true, Verdict{4, maxExcusedWait, false}},
		"nor does an unhandled message":   {failure.Unhandled(io.EOF), 0, false, Verdict{0, time.Second, false}},
		"someone else's outage counts":    {failure.Outage(io.EOF), 0, false, Verdict{1, time.Second, false}},
		"permanent holds in an outage":    {failure.Permanent(io.EOF), 0, true, Verdict{1, time.Second, true}},
		"the error's own wait is obeyed":  {failure.RetryAfter(io.EOF, 2*time.Hour), 0, false, Verdict{1, 2 * time.Hour, false}},
		"and does not spare its attempts": {failure.RetryAfter(io.EOF, time.Minute), 4, false, Verdict{5, time.Minute, true}},
	} {
		got := policy.Decide(c.err, c.used, c.outage)
		assert.InEpsilon(t, c.want.Wait, got.Wait, 0.21, name)
		got.Wait = c.want.Wait
		assert.Equal(t, c.want, got, name)
	}
}
