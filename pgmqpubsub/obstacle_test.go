package pgmqpubsub_test

import (
	"context"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/testenv"
)

// holding runs a statement in a transaction that stays open until release.
func holding(t *testing.T, pool *pgxpool.Pool, sql string) (release func()) {
	t.Helper()
	tx, err := pool.Begin(t.Context())
	require.NoError(t, err)
	release = func() { _ = tx.Rollback(context.Background()) }
	t.Cleanup(release)
	_, err = tx.Exec(t.Context(), sql)
	require.NoError(t, err)
	return release
}

func TestSuspectThatSurvivedIsNotChargedForTheNextOnesCrash(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	require.NoError(t, newPublisher(t, pool, pubConfig{}).Publish(topic, series(2, 1)...))
	exec(t, pool, `update pgmq.q_orders set read_ct = 2, headers = headers || '{"pgmill-lapse": "watched"}'`)
	msgs := subscribe(t, newSubscriber(t, pool, subConfig{Concurrency: 2}), topic)
	survivor := receive(t, msgs)
	// Its ack is still on its way when the next suspect runs.
	release := holding(t, pool, `lock table pgmq.a_orders`)
	survivor.Ack()

	next := receive(t, msgs)
	assert.Equal(t, next.UUID, scalar[string](t, pool,
		`select string_agg(headers->>'messageId', ',') from pgmq.q_orders where headers->>'pgmill-attempts' = '1'`))
	release()
	next.Ack()
}

func TestNackRightAfterTheContextEndsUsesNoAttempt(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	require.NoError(t, newPublisher(t, pool, pubConfig{}).Publish(topic, keyed("1", "a")))
	sub := newSubscriber(t, pool, subConfig{MaxDeliveries: 1})
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	n, err := sub.ConsumeOnce(ctx, topic, func(*message.Message) error {
		cancel()
		return ctx.Err()
	})
	require.NoError(t, err)
	assert.Equal(t, 1, n)
	assert.Equal(t, []string{"1"}, ids(drain(t, sub, topic)))
}

// A crash empties an unlogged queue and starts its ids over, but keeps its archive.
func TestIDsThatTheArchiveAlreadyHasStopNothing(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	exec(t, pool, `select pgmq.create_unlogged('orders')`)
	pub, sub := newPublisher(t, pool, pubConfig{}), newSubscriber(t, pool, subConfig{})
	for range 3 {
		exec(t, pool, `truncate pgmq.q_orders restart identity`)
		require.NoError(t, pub.Publish(topic, series(3, 1)...))
		_, err := sub.ConsumeOnce(t.Context(), topic, func(msg *message.Message) error {
			if msg.UUID == "0/0" {
				return pgmill.Permanent(assert.AnError)
			}
			return nil
		})
		require.NoError(t, err)
	}
	assert.Equal(t, 9, scalar[int](t, pool, `select count(*) from pgmq.a_orders`))
	assert.Len(t, deadLetters(t, pool), 3)
}

func TestQueueIsMadeAgainBesideItsOldArchive(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	pub := newPublisher(t, pool, pubConfig{})
	require.NoError(t, pub.Publish(topic, keyed("old", "a")))
	exec(t, pool, `drop table pgmq.q_orders`)
	require.NoError(t, pub.Publish(topic, keyed("new", "a")))
}

func TestAckThatWaitsForALockCostsNoOtherMessageItsLease(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	require.NoError(t, newPublisher(t, pool, pubConfig{}).Publish(topic, series(2, 1)...))
	msgs := subscribe(t, newSubscriber(t, pool, subConfig{Concurrency: 2, Lease: 3 * time.Second}), topic)
	acked, running := receive(t, msgs), receive(t, msgs)
	release := holding(t, pool, `lock table pgmq.a_orders`)
	acked.Ack()

	since := scalar[time.Time](t, pool, `select now()`)
	testenv.Eventually(t, "the running message outlives a lease", func() bool {
		return running.Context().Err() != nil || scalar[bool](t, pool,
			`select vt > $1::timestamptz + interval '7 s' from pgmq.q_orders where headers->>'messageId' = $2`, since, running.UUID)
	})
	assert.NoError(t, context.Cause(running.Context()))
	release()
	running.Ack()
}
