package dispatch

import (
	"context"
	"errors"
	"strconv"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/telemetry"
)

type doneCounter struct{ atomic.Int64 }

func (c *doneCounter) Done(*Item) { c.Add(1) }

func (c *doneCounter) Bury(context.Context, *Item, int, error) error {
	return errors.New("nothing should be buried")
}

// startWithKeys starts a session that holds one message for each of n keys.
func startWithKeys(t *testing.T, n int, handle Handler) (*Session, *doneCounter) {
	t.Helper()
	config, err := Config{Concurrency: 16, MaxDeliveries: 1}.WithDefaults()
	require.NoError(t, err)
	done := &doneCounter{}
	s := New(config, handle, telemetry.At("test", "test"), watermill.NopLogger{}).Start(t.Context(), t.Context(), done)
	t.Cleanup(s.Stop)
	for i := range n {
		msg := message.NewMessage(strconv.Itoa(i), nil)
		msg.Metadata.Set(config.KeyHeader, msg.UUID)
		s.Push(&Item{Message: msg, Tag: int64(i + 1)})
	}
	return s, done
}

func TestAnOutageIsProbedByOneMessageAtATime(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		var tries atomic.Int64
		over := time.Now().Add(time.Minute)
		s, done := startWithKeys(t, 1000, func(string, *message.Message) error {
			if time.Now().After(over) {
				return nil
			}
			tries.Add(1)
			return failure.Outage(assert.AnError)
		})

		time.Sleep(time.Minute)
		assert.Less(t, tries.Load(), int64(100))
		assert.False(t, s.Starved(), "fetching more would not help")
		time.Sleep(10 * time.Second)
		assert.EqualValues(t, 1000, done.Load())
	})
}

func TestAnOutageOfSomeKeysLetsTheOthersThrough(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		_, done := startWithKeys(t, 1000, func(_ string, msg *message.Message) error {
			if n, _ := strconv.Atoi(msg.UUID); n < 20 || n%10 == 0 {
				return failure.Outage(assert.AnError)
			}
			return nil
		})

		time.Sleep(time.Minute)
		assert.EqualValues(t, 882, done.Load())
	})
}
