package pgmqpubsub_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/delay"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/testenv"
)

// referee fails the test if a key's messages overlap, repeat or come out of order.
type referee struct {
	t       *testing.T
	mu      sync.Mutex
	next    map[string]int
	running map[string]bool
	done    int
}

func newReferee(t *testing.T) *referee {
	return &referee{t: t, next: map[string]int{}, running: map[string]bool{}}
}

func (r *referee) watch(handle message.NoPublishHandlerFunc) message.NoPublishHandlerFunc {
	return func(msg *message.Message) error {
		key, number, _ := strings.Cut(msg.UUID, "/")
		r.mu.Lock()
		assert.False(r.t, r.running[key], "%s overlaps another of its key", msg.UUID)
		assert.Equal(r.t, strconv.Itoa(r.next[key]), number, "key %s is out of order", key)
		r.running[key] = true
		r.mu.Unlock()
		err := handle(msg)
		r.mu.Lock()
		defer r.mu.Unlock()
		if r.running[key] = false; err == nil {
			r.next[key]++
			r.done++
		}
		return err
	}
}

// waitFor fails on a stall, and not on a slow machine.
func (r *referee) waitFor(total int) {
	r.t.Helper()
	for seen := 0; seen < total; {
		goal := min(seen+500, total)
		testenv.Eventually(r.t, "more messages are handled", func() bool {
			r.mu.Lock()
			defer r.mu.Unlock()
			seen = r.done
			return seen >= goal
		})
	}
}

func TestNackHoldsBackLaterMessagesOfItsKeyOnly(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	require.NoError(t, newPublisher(t, pool, pubConfig{}).Publish(topic, keyed("a/0", "a"), keyed("a/1", "a"), keyed("a/2", "a"), keyed("b/0", "b")))

	var otherKeyRan atomic.Bool
	var failures atomic.Int32
	r := newReferee(t)
	for range 2 {
		consume(t, pool, subConfig{Concurrency: 4, RetryDelay: 10 * soon, MaxRetryDelay: 10 * soon, MaxDeliveries: 10_000}, r.watch(func(msg *message.Message) error {
			if msg.UUID == "a/0" && (failures.Add(1) < 4 || !otherKeyRan.Load()) {
				return errors.New("not yet")
			}
			otherKeyRan.Store(true)
			return nil
		}))
	}
	r.waitFor(4)
}

func TestThirtyKeysKeepFourConsumersBusy(t *testing.T) {
	t.Parallel()
	url := testenv.URL(t)
	pool := testenv.Connect(t, url)
	require.NoError(t, newPublisher(t, pool, pubConfig{}).Publish(topic, series(30, 200)...))

	r := newReferee(t)
	var handled [4]atomic.Int32
	for i := range handled {
		consume(t, testenv.Connect(t, url), subConfig{}, r.watch(func(*message.Message) error {
			handled[i].Add(1)
			time.Sleep(2 * time.Millisecond)
			return nil
		}))
	}
	r.waitFor(6000)
	for i := range handled {
		assert.Greater(t, handled[i].Load(), int32(6000/4/4), "consumer %d had less than a quarter of its share", i)
	}
}

func TestOrderHoldsWithConcurrentWritersFailuresAndRestarts(t *testing.T) {
	t.Parallel()
	const keys, perKey = 12, 120
	url := testenv.URL(t)
	pool := testenv.Connect(t, url)
	pub := newPublisher(t, pool, pubConfig{})

	var writers sync.WaitGroup
	defer writers.Wait()
	for key := range keys {
		writers.Go(func() {
			random := rand.New(rand.NewPCG(1, uint64(key)))
			for n := 0; n < perKey; {
				// Transactions that linger or roll back leave gaps among the ids.
				err := pgmill.InTx(t.Context(), pool, func(ctx context.Context, _ pgx.Tx) error {
					assert.NoError(t, pub.Publish(topic, under(ctx, keyed(fmt.Sprintf("%d/%d", key, n), strconv.Itoa(key)))))
					time.Sleep(time.Duration(random.IntN(3000)) * time.Microsecond)
					if random.IntN(10) == 0 {
						return errors.New("rolled back")
					}
					return nil
				})
				if err == nil {
					n++
				}
			}
		})
	}

	r := newReferee(t)
	var calls atomic.Int32
	handle := r.watch(func(*message.Message) error {
		if calls.Add(1)%17 == 0 {
			return errors.New("now and then")
		}
		return nil
	})
	config := subConfig{Concurrency: 3, RetryDelay: time.Millisecond}
	consume(t, testenv.Connect(t, url), config, handle)
	consume(t, testenv.Connect(t, url), config, handle)
	for range 10 {
		sub := consume(t, pool, config, handle)
		time.Sleep(50 * time.Millisecond)
		require.NoError(t, sub.Close())
	}
	r.waitFor(keys * perKey)
	waitUntilEmpty(t, pool)
}

func TestMessageThatCommitsLateIsDeliveredBeforeItsSuccessor(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	pub := newPublisher(t, pool, pubConfig{})
	msgs := subscribe(t, newSubscriber(t, pool, subConfig{}), topic)

	tx, err := pool.Begin(t.Context())
	require.NoError(t, err)
	require.NoError(t, pub.Publish(topic, under(pgmill.WithTx(t.Context(), tx), keyed("late", "a"))))
	for i := range 20 {
		require.NoError(t, pub.Publish(topic, keyed(strconv.Itoa(i), "b")))
		require.True(t, receive(t, msgs).Ack())
	}
	require.NoError(t, tx.Commit(t.Context()))
	require.NoError(t, pub.Publish(topic, keyed("successor", "a")))

	for _, want := range []string{"late", "successor"} {
		msg := receive(t, msgs)
		assert.Equal(t, want, msg.UUID)
		msg.Ack()
	}
}

func TestDelayedMessageWaitsAndHoldsNothingBack(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	distant, near := keyed("distant", "a"), keyed("near", "b")
	delay.Message(distant, delay.For(time.Hour))
	near.Metadata.Set(delay.DelayedForKey, "400ms")
	began := time.Now()
	require.NoError(t, newPublisher(t, pool, pubConfig{}).Publish(topic, distant, keyed("now", "a"), near))

	msgs := subscribe(t, newSubscriber(t, pool, subConfig{}), topic)
	for _, want := range []string{"now", "near"} {
		msg := receive(t, msgs)
		assert.Equal(t, want, msg.UUID)
		msg.Ack()
	}
	assert.GreaterOrEqual(t, time.Since(began), 400*time.Millisecond)
	assert.True(t, scalar[bool](t, pool, `select vt > now() + interval '50 minutes' from pgmq.q_orders where msg_id = 1`))
}

func TestDeepBacklogBehindOneKeyDoesNotHideOthers(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	pub := newPublisher(t, pool, pubConfig{})
	require.NoError(t, pub.Publish(topic, keyed("0/0", "0")))
	// More than the subscriber remembers of one key.
	const depth = 40_000
	exec(t, pool, `insert into pgmq.q_orders (vt, message, headers)
		select now(), '{}', jsonb_build_object('aggregateId', '0', 'messageId', '0/' || n) from generate_series(1, $1::int) as n`, depth)
	require.NoError(t, pub.Publish(topic, keyed("other/0", "other")))

	var otherKeyRan atomic.Bool
	r := newReferee(t)
	consume(t, pool, subConfig{Concurrency: 2, RetryDelay: soon, MaxRetryDelay: 20 * soon, MaxDeliveries: 10_000}, r.watch(func(msg *message.Message) error {
		if msg.UUID == "0/0" && !otherKeyRan.Load() {
			return errors.New("stuck")
		}
		otherKeyRan.Store(true)
		return nil
	}))
	r.waitFor(depth + 2)
}

func TestOneMessageIsUnackedAtATimeUnlessConcurrencyIsSet(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	pub := newPublisher(t, pool, pubConfig{})
	require.NoError(t, pub.Publish("single", series(3, 1)...))
	require.NoError(t, pub.Publish("unordered", series(1, 3)...))

	msgs := subscribe(t, newSubscriber(t, pool, subConfig{Concurrency: 3, Unordered: true}), "unordered")
	for _, msg := range []*message.Message{receive(t, msgs), receive(t, msgs), receive(t, msgs)} {
		msg.Ack()
	}

	msgs = subscribe(t, newSubscriber(t, pool, subConfig{}), "single")
	for range 3 {
		msg := receive(t, msgs)
		select {
		case early := <-msgs:
			t.Fatalf("%s came while %s was unacked", early.UUID, msg.UUID)
		case <-time.After(50 * time.Millisecond):
		}
		msg.Ack()
	}
}

func TestKeyHeaderIsText(t *testing.T) {
	t.Parallel()
	const header = `it's a \ "key" {{id}} $1`
	pool := testenv.Pool(t)
	msgs := series(1, 3)
	for i, msg := range msgs {
		msg.Metadata = message.Metadata{header: "same", "aggregateId": strconv.Itoa(i)}
	}
	require.NoError(t, newPublisher(t, pool, pubConfig{}).Publish(topic, msgs...))
	n, err := newSubscriber(t, pool, subConfig{KeyHeader: header}).ConsumeOnce(t.Context(), topic, func(*message.Message) error { return errors.New("no") })
	require.NoError(t, err)
	assert.Equal(t, 1, n)
}
