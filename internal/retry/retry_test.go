package retry_test

import (
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/stretchr/testify/assert"

	"github.com/pgmill/pgmill/internal/retry"
)

func TestDefaultsRetryWithinASecondAndSpanFiveMinutes(t *testing.T) {
	for range 1000 {
		var span time.Duration
		for failure := 1; failure < retry.DefaultAttempts; failure++ {
			span += retry.Delay(failure, retry.DefaultInitial, retry.DefaultMax)
		}
		assert.Less(t, retry.Delay(1, retry.DefaultInitial, retry.DefaultMax), time.Second)
		assert.Greater(t, span, 5*time.Minute)
		assert.InDelta(t, time.Minute, retry.Delay(1<<30, time.Second, time.Minute), float64(12*time.Second+1))
	}
}

func TestOutageLogsItsStartAndItsEnd(t *testing.T) {
	logger := watermill.NewCaptureLogger()
	outage := retry.Outage{Logger: logger, What: "work"}
	outage.Over()
	for range 1000 {
		assert.Less(t, outage.Failed(assert.AnError), 3*time.Second)
	}
	outage.Over()
	outage.Over()
	assert.Len(t, logger.Captured()[watermill.ErrorLogLevel], 1)
	assert.Len(t, logger.Captured()[watermill.InfoLogLevel], 1)
}
