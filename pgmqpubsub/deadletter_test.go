package pgmqpubsub_test

import (
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/delay"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/pgmqpubsub"
)

func TestDeadLetterKeepsItsReasonFreesItsKeyAndIsReplayedToItsQueueAlone(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	require.NoError(t, newPublisher(t, pool, pubConfig{Queues: []string{topic, "other"}}).Publish("placed", keyed("bad", "a"), keyed("good", "a")))

	var runs atomic.Int32
	var mended atomic.Bool
	handled := make(chan string, 2)
	consume(t, pool, subConfig{MaxDeliveries: 3, RetryDelay: soon}, func(msg *message.Message) error {
		if msg.UUID == "bad" && !mended.Load() {
			runs.Add(1)
			return errors.New("no stock \x00\xff")
		}
		handled <- msg.UUID
		return nil
	})
	assert.Equal(t, "good", receive(t, handled))
	assert.EqualValues(t, 3, runs.Load())

	dead := deadLetters(t, pool)
	require.Len(t, dead, 1)
	assert.Equal(t, "no stock \uFFFD\uFFFD", dead[0].Reason)
	assert.Equal(t, []any{topic, "placed", 3, pgmqpubsub.DeadLetter}, []any{dead[0].Queue, dead[0].Topic, dead[0].Attempts, dead[0].State})

	mended.Store(true)
	admin := pgmqpubsub.NewAdmin(pool)
	n, err := admin.ReplayDeadLetters(t.Context(), pgmqpubsub.Filter{Reason: "something else"})
	require.NoError(t, err)
	assert.Zero(t, n)
	n, err = admin.ReplayDeadLetters(t.Context(), pgmqpubsub.Filter{Queue: topic, IDs: []int64{dead[0].ID}, Topic: "placed", MessageID: "bad"})
	require.NoError(t, err)
	assert.EqualValues(t, 1, n)
	assert.Equal(t, "bad", receive(t, handled))
	waitUntilEmpty(t, pool)

	copies, err := admin.Find(t.Context(), "bad")
	require.NoError(t, err)
	require.Len(t, copies, 2)
	assert.Equal(t, []pgmqpubsub.State{pgmqpubsub.Archived, pgmqpubsub.Ready}, []pgmqpubsub.State{copies[0].State, copies[1].State})
}

func TestPermanentErrorIsADeadLetterAtOnceAndIsLogged(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	require.NoError(t, newPublisher(t, pool, pubConfig{}).Publish(topic, series(3, 1)...))
	logger := testenv.Logger(t)
	sub, err := pgmqpubsub.NewSubscriber(pool, subConfig{DeleteOnAck: true}, logger)
	require.NoError(t, err)
	defer func() { require.NoError(t, sub.Close()) }()
	_, err = sub.ConsumeOnce(t.Context(), topic, func(msg *message.Message) error {
		if msg.UUID == "0/0" {
			return nil
		}
		return pgmill.Permanent(errors.New("unknown currency"))
	})
	require.NoError(t, err)
	require.Len(t, logger.Errors(), 2)
	assert.Contains(t, logger.Errors()[0], "unknown currency")

	admin := pgmqpubsub.NewAdmin(pool)
	page, err := admin.DeadLetters(t.Context(), pgmqpubsub.Filter{Limit: 1})
	require.NoError(t, err)
	require.Len(t, page, 1)
	_, err = admin.DiscardDeadLetters(t.Context(), pgmqpubsub.Filter{AfterID: page[0].ID})
	require.ErrorIs(t, err, pgmill.ErrConfig)
	n, err := admin.DiscardDeadLetters(t.Context(), pgmqpubsub.Filter{IDs: []int64{}})
	require.NoError(t, err)
	assert.Zero(t, n)
	n, err = admin.DiscardDeadLetters(t.Context(), pgmqpubsub.Filter{Queue: topic, AfterID: page[0].ID})
	require.NoError(t, err)
	assert.EqualValues(t, 1, n)
	assert.Equal(t, "1/0", scalar[string](t, pool, `select string_agg(headers->>'messageId', ',') from pgmq.a_orders`))
}

func TestRequiringAnEnvelopeDeadLettersAPlainMessageUnderAStableID(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	exec(t, pool, `select pgmq.create('orders')`)
	exec(t, pool, `select pgmq.send('orders', '{}'::jsonb), pgmq.send('orders', '{}'::jsonb,
		'{"messageId": "1", "name": "a.b", "occurredAt": "2026-09-13T12:00:00.0000000+00:00"}'::jsonb)`)
	assert.Equal(t, []string{"1"}, ids(drain(t, newSubscriber(t, pool, subConfig{RequireEnvelope: true}), topic)))
	dead := deadLetters(t, pool)
	require.Len(t, dead, 1)
	assert.Contains(t, dead[0].Reason, "messageId")

	_, err := pgmqpubsub.NewAdmin(pool).ReplayDeadLetters(t.Context(), pgmqpubsub.Filter{})
	require.NoError(t, err)
	assert.Equal(t, []string{dead[0].Message.UUID}, ids(drain(t, newSubscriber(t, pool, subConfig{}), topic)))
}

func TestArchiveRetentionKeepsDeadLetters(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	require.NoError(t, newPublisher(t, pool, pubConfig{}).Publish(topic, series(5, 1)...))
	consume(t, pool, subConfig{ArchiveRetention: soon, MaxDeliveries: 1}, func(msg *message.Message) error {
		if msg.UUID == "0/0" {
			return assert.AnError
		}
		return nil
	})
	waitUntilEmpty(t, pool)
	testenv.Eventually(t, "acked messages are pruned", func() bool { return scalar[int](t, pool, `select count(*) from pgmq.a_orders`) == 1 })
	assert.Len(t, deadLetters(t, pool), 1)
}

func TestMetricsTellTheStatesApart(t *testing.T) {
	t.Parallel()
	pool := testenv.Pool(t)
	pub := newPublisher(t, pool, pubConfig{})
	require.NoError(t, pub.Publish(topic, series(3, 1)...))
	_, err := newSubscriber(t, pool, subConfig{RetryDelay: time.Hour}).ConsumeOnce(t.Context(), topic, func(msg *message.Message) error {
		if msg.UUID == "0/0" {
			return pgmill.Permanent(assert.AnError)
		}
		return assert.AnError
	})
	require.NoError(t, err)
	later := series(11, 1)
	for _, msg := range later[:3] {
		delay.Message(msg, delay.For(time.Hour))
	}
	require.NoError(t, pub.Publish(topic, later...))
	exec(t, pool, `select pgmq.read('orders', 3600, 4)`)
	require.NoError(t, pub.Publish(topic, keyed("one more", "")))

	admin := pgmqpubsub.NewAdmin(pool)
	metrics, err := admin.Metrics(t.Context())
	require.NoError(t, err)
	require.Len(t, metrics, 1)
	assert.Positive(t, metrics[0].OldestReady)
	metrics[0].OldestReady = 0
	assert.Equal(t, pgmqpubsub.QueueMetrics{Queue: topic, Dead: 1, Retrying: 2, Delayed: 3, InFlight: 4, Ready: 5}, metrics[0])
	_, err = admin.Metrics(t.Context(), "absent")
	assert.ErrorIs(t, err, pgmqpubsub.ErrQueueMissing)
}
