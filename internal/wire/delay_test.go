package wire_test

import (
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/delay"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/wire"
)

func TestAWatermillDelayEndsNoEarlierThanAskedAndWithinASecond(t *testing.T) {
	for wait := 10 * time.Millisecond; wait < 3*time.Second; wait += 37 * time.Millisecond {
		asked := time.Now().Add(wait)
		for _, d := range []delay.Delay{delay.For(wait), delay.Until(asked)} {
			msg := message.NewMessage("", nil)
			delay.Message(msg, d)
			parsed, err := wire.ParseDelay(msg.Metadata)
			require.NoError(t, err)
			cut, err := time.Parse(time.RFC3339, msg.Metadata[wire.DelayedUntil])
			require.NoError(t, err)
			assert.False(t, parsed.Until.Before(asked), "%v ends at %v, before %v", wait, parsed.Until, asked)
			assert.LessOrEqual(t, parsed.Until.Sub(cut), time.Second)
		}
	}
}

func TestATimeThatWatermillDidNotCutIsKept(t *testing.T) {
	for _, md := range []message.Metadata{
		{wire.DelayedUntil: "2001-01-01T00:00:00Z"},
		{wire.DelayedUntil: "2001-01-01T00:00:00.25Z", wire.DelayedFor: "1h"},
	} {
		parsed, err := wire.ParseDelay(md)
		require.NoError(t, err)
		assert.Equal(t, md[wire.DelayedUntil], parsed.Until.Format(time.RFC3339Nano))
	}
}
