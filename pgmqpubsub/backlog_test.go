package pgmqpubsub_test

import (
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/delay"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/pgmqpubsub"
)

func TestOthersFinishALargeBacklogInOrderWhenTheBusiestSubscriberCloses(t *testing.T) {
	t.Parallel()
	const keys, total = 50, 20_000
	url := testenv.URL(t)
	pool := testenv.Connect(t, url)
	exec(t, pool, `select pgmq.create('orders'); analyze pgmq.q_orders`)
	exec(t, pool, `insert into pgmq.q_orders (vt, message, headers)
		select now(), '{}', jsonb_build_object('aggregateId', (n % $1::int)::text, 'messageId', n % $1::int || '/' || n / $1::int)
		from generate_series(0, $2::int - 1) as n`, keys, total)

	r := newReferee(t)
	var handled [3]atomic.Int32
	var all atomic.Int32
	var subs []*pgmqpubsub.Subscriber
	midway := make(chan []int32, 1)
	for i := range handled {
		subs = append(subs, consume(t, testenv.Connect(t, url), subConfig{Concurrency: 4}, r.watch(func(*message.Message) error {
			if handled[i].Add(1); all.Add(1) == total/2 {
				midway <- []int32{handled[0].Load(), handled[1].Load(), handled[2].Load()}
			}
			return nil
		})))
	}
	r.waitFor(total / 2)
	shares := receive(t, midway)
	require.NoError(t, subs[slices.Index(shares, slices.Max(shares))].Close())
	r.waitFor(total)
	waitUntilEmpty(t, pool)
	assert.EqualValues(t, total, all.Load())
	assert.Empty(t, deadLetters(t, pool))
}

func TestDistantMessageIsDeliveredOnceItsDelayIsShortenedByHand(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	distant := keyed("distant", "a")
	delay.Message(distant, delay.For(time.Hour))
	require.NoError(t, newPublisher(t, pool, pubConfig{}).Publish(topic, distant, keyed("now", "a")))

	msgs := subscribe(t, newSubscriber(t, pool, subConfig{}), topic)
	for _, want := range []string{"now", "distant"} {
		msg := receive(t, msgs)
		assert.Equal(t, want, msg.UUID)
		msg.Ack()
		exec(t, pool, `update pgmq.q_orders set vt = now() where msg_id = 1 and read_ct = 0`)
	}
}
