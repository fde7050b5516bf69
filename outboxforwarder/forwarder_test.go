package outboxforwarder_test

import (
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/require"
)

func TestEachKeyArrivesInOrderAndTheRowsAreDeleted(t *testing.T) {
	eachKind(t, func(t *testing.T, o *outbox, b *broker, p message.Publisher) {
		msgs := series(2000, 37)
		o.write(msgs[:1000]...)
		o.run(to(p))
		o.write(msgs[1000:]...)
		o.settles(0, 0)
		require.Equal(t, byKey(msgs), byKey(b.messages()))
		require.Zero(t, o.count(`select (select count(*) from pgmill.outbox) + (select count(*) from pgmill.outbox_sent)`))
	})
}

func TestPgmq(t *testing.T) {
	o := newOutbox(t)
	msgs := series(2000, 37)
	o.run(to(queue(t, o.pool)))
	o.write(msgs[0])
	o.write(msgs[1:]...)
	o.settles(0, 0)
	require.Equal(t, byKey(msgs), byKey(queued(t, o.pool)))
}
