package outboxforwarder_test

import (
	"context"
	"fmt"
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
	"github.com/pgmill/pgmill/outboxforwarder"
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

func TestAKeyStaysInOrderAcrossTopics(t *testing.T) {
	o := newOutbox(t)
	msgs, b := series(600, 7), &broker{}
	require.NoError(t, pgmill.InTx(t.Context(), o.pool, func(ctx context.Context, _ pgx.Tx) error {
		for i, msg := range msgs {
			msg.Metadata.Set("topic", fmt.Sprint("t", i%5))
			require.NoError(t, publishUnder(ctx, o.publisher, msg.Metadata.Get("topic"), msg))
		}
		return nil
	}))
	o.run(to(b))
	got := b.await(t, len(msgs))
	require.Equal(t, byKey(msgs), byKey(got))
	for i, msg := range got {
		require.Equal(t, msg.Metadata.Get("topic"), b.topics[i])
	}
}

func TestBatchesGrowUpToBatchSize(t *testing.T) {
	o := newOutbox(t)
	b := &broker{}
	o.write(series(1000, 1000)...)
	c := to(b)
	c.BatchSize = 8
	o.run(c)
	o.settles(0, 0)
	assert.Equal(t, 8, b.largest)
}

func TestKeysGoSideBySideWithNoTransactionOpen(t *testing.T) {
	o := newOutbox(t)
	var inside sync.WaitGroup
	inside.Add(2)
	release := make(chan struct{})
	o.write(keyed("a", "a1"), keyed("b", "b1"))
	o.run(to(outboxforwarder.Func(func(ctx context.Context, _ string, _ *message.Message) error {
		assert.Nil(t, pgmill.Tx(ctx))
		inside.Done()
		<-release
		return nil
	})))
	inside.Wait()
	assert.Zero(t, o.count(`select count(*) from pg_stat_activity where datname = current_database() and state = 'idle in transaction'`))
	close(release)
	o.settles(0, 0)
}

func TestAnotherHeaderCanBeTheKey(t *testing.T) {
	o := newOutbox(t)
	b := &broker{refuse: refusing(pgmill.Permanent(errRefused), "first")}
	first, second := keyed("a", "first"), keyed("b", "second")
	first.Metadata.Set("it's", "x")
	second.Metadata.Set("it's", "x")
	o.write(first, second, keyed("a", "third"))
	c := to(b)
	c.KeyHeader = "it's"
	o.run(c)
	o.settles(1, 1)
	assert.Equal(t, []string{"third"}, b.ids())
}

func TestARowThatCommitsLateStillArrives(t *testing.T) {
	o := newOutbox(t)
	b := &broker{}
	o.run(to(b))
	late := o.begin(keyed("a", "A"))
	o.write(keyed("b", "B"))
	o.settles(0, 0)
	require.Equal(t, []string{"B"}, b.ids(), "an open transaction on the outbox stalls nothing")
	o.write(series(500, 5)...)
	o.settles(0, 0)

	require.NoError(t, late.Commit(t.Context()))
	o.write(keyed("a", "after A"))
	assert.Equal(t, []string{"A", "after A"}, byKey(b.await(t, 503))["a"])
}

func TestARowThatCommitsLateArrivesWithNoOtherTraffic(t *testing.T) {
	o := newOutbox(t)
	b := &broker{}
	late, undone := o.begin(keyed("a", "A")), o.begin(keyed("a", "never"))
	o.write(keyed("b", "B"))
	o.run(to(b))
	o.settles(0, 0)
	require.NoError(t, undone.Rollback(t.Context()))
	require.NoError(t, late.Commit(t.Context()))
	assert.Equal(t, []string{"B", "A"}, idsOf(b.await(t, 2)))
}

func TestAnUnrelatedLongTransactionStallsNothing(t *testing.T) {
	o := newOutbox(t)
	long, err := o.pool.BeginTx(t.Context(), pgx.TxOptions{IsoLevel: pgx.RepeatableRead})
	require.NoError(t, err)
	defer long.Rollback(t.Context())
	_, err = long.Exec(t.Context(), `create table report as select 1`)
	require.NoError(t, err)

	msgs, b := series(200, 3), &broker{}
	o.run(to(b))
	o.write(msgs...)
	require.Equal(t, byKey(msgs), byKey(b.await(t, 200)))
}

func TestADelayedMessageWaitsAndHoldsNothingBack(t *testing.T) {
	o := newOutbox(t)
	b := &broker{}
	distant, soon := keyed("a", "distant"), keyed("a", "soon")
	delay.Message(distant, delay.For(time.Hour))
	soon.Metadata.Set(delay.DelayedForKey, "300ms")
	o.run(to(b))
	began := time.Now()
	o.write(distant, soon)
	got := b.await(t, 1)[0]
	assert.GreaterOrEqual(t, time.Since(began), 300*time.Millisecond)
	assert.Equal(t, "soon", got.UUID)
	assert.NotContains(t, got.Metadata, delay.DelayedForKey, "the destination must not delay it again")

	o.write(keyed("a", "now"))
	o.settles(1, 0)
	assert.Equal(t, []string{"soon", "now"}, b.ids())
	assert.Zero(t, o.stats().OldestDue)
}

func TestAHangingDestinationIsTimedOutAndTriedAgain(t *testing.T) {
	o := newOutbox(t)
	var calls atomic.Int32
	b := &broker{refuse: func(*message.Message) error {
		if calls.Add(1) <= 70 {
			<-t.Context().Done()
			return errDown
		}
		return nil
	}}
	msgs := series(80, 80)
	o.write(msgs...)
	c := to(b)
	c.PublishTimeout, c.MaxAttempts, c.Concurrency = 100*time.Millisecond, 1000, 80
	o.run(c)
	o.settles(0, 0)
	assert.Subset(t, b.ids(), idsOf(msgs), "calls that never returned do not shut the destination")
}

func TestAMessageThatAlwaysHangsIsParked(t *testing.T) {
	o := newOutbox(t)
	o.write(series(5, 5)...)
	c := to(outboxforwarder.Func(func(ctx context.Context, _ string, msg *message.Message) error {
		if msg.UUID == "m0000" {
			<-ctx.Done()
			return ctx.Err()
		}
		return nil
	}))
	c.PublishTimeout = time.Second
	o.run(c)
	o.settles(0, 1)
	assert.Contains(t, o.parked()[0].Error, "did not answer in time")
}

func TestCloseLeavesAHangingDestinationAndKeepsTheRows(t *testing.T) {
	o := newOutbox(t)
	hanging := &broker{refuse: func(*message.Message) error {
		<-t.Context().Done()
		return errDown
	}}
	msgs := series(20, 2)
	o.write(msgs...)
	c := to(hanging)
	c.PublishTimeout, c.Lease, c.CloseTimeout = time.Hour, time.Hour, 50*time.Millisecond
	f := o.run(c)
	testenv.Eventually(t, "a call", func() bool { return hanging.called() > 0 })
	closed := make(chan error)
	go func() { closed <- f.Close() }()
	require.NoError(t, receive(t, closed))
	assert.Zero(t, o.count(`select count(*) from pgmill.outbox where progress->'default' ? 'failures'`))

	b := &broker{}
	o.run(to(b))
	assert.Equal(t, byKey(msgs), byKey(b.await(t, 20)), "they were handed back, not left leased")
}

func TestCloseLetsACallFinish(t *testing.T) {
	o := newOutbox(t)
	ctx, cancel := context.WithCancel(t.Context())
	o.write(keyed("a", "a1"))
	f := o.forwarder(to(outboxforwarder.Func(func(call context.Context, _ string, _ *message.Message) error {
		cancel()
		return call.Err()
	})))
	require.NoError(t, f.Run(ctx))
	assert.Zero(t, o.stats().Pending)

	assert.ErrorIs(t, f.Run(t.Context()), pgmill.ErrConfig)
	require.NoError(t, f.Close())
	_, err := f.ForwardOnce(t.Context())
	assert.ErrorIs(t, err, pgmill.ErrClosed)
}

func TestForwardOnceReportsDeliveriesAndFailures(t *testing.T) {
	o := newOutbox(t)
	f := o.forwarder(to(&broker{refuse: refusing(errRefused, "m0003")}))
	delivered, err := f.ForwardOnce(t.Context())
	require.NoError(t, err)
	assert.Zero(t, delivered)

	o.write(series(10, 10)...)
	delivered, err = f.ForwardOnce(t.Context())
	assert.ErrorIs(t, err, errRefused)
	assert.Equal(t, 9, delivered)
	stats, err := f.Stats(t.Context())
	require.NoError(t, err)
	assert.EqualValues(t, 1, stats.Pending)
	assert.Positive(t, stats.OldestDue)
}

func TestBadConfigurationNamesItsField(t *testing.T) {
	o := newOutbox(t)
	b := &broker{}
	one := []destination{{Publisher: b}}
	for field, c := range map[string]config{
		"Destinations: needs":       {Destinations: []destination{{Publisher: b, BestEffort: true}}},
		"Destinations[0].Publisher": {Destinations: []destination{{}}},
		"Destinations[0].Name":      {Destinations: []destination{{Name: "it's", Publisher: b}}},
		"Destinations[1].Name":      {Destinations: []destination{{Publisher: b}, {Publisher: b}}},
		"Service":                   {Destinations: one, Service: "it's"},
		"Retired":                   {Destinations: one, Retired: []string{"default"}},
		"BatchSize":                 {Destinations: one, BatchSize: -1},
		"Lease":                     {Destinations: one, Lease: time.Millisecond},
		"Schema":                    {Destinations: one, Schema: "a b"},
	} {
		_, err := outboxforwarder.NewForwarder(o.pool, c, nil)
		assert.ErrorIs(t, err, pgmill.ErrConfig)
		assert.ErrorContains(t, err, field)
	}
	_, err := outboxforwarder.NewForwarder(nil, to(b), nil)
	assert.ErrorIs(t, err, pgmill.ErrConfig)
}
