package outboxforwarder_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/internal/wire"
	"github.com/pgmill/pgmill/outboxforwarder"
	"github.com/pgmill/pgmill/pgmqpubsub"
)

// eachWay runs a test on each way in which rows are claimed and acked. got returns what has arrived.
func eachWay(t *testing.T, test func(t *testing.T, o *outbox, c config, got func() []*message.Message)) {
	t.Parallel()
	t.Run("remote", func(t *testing.T) {
		b := &broker{}
		test(t, newOutbox(t), to(b), b.messages)
	})
	t.Run("two destinations", func(t *testing.T) {
		b := &broker{}
		test(t, newOutbox(t), to(b, destination{Name: "other", Publisher: &broker{}}), b.messages)
	})
	t.Run("hand-over", func(t *testing.T) {
		o := newOutbox(t)
		o.exec(`select pgmq.create('shop')`)
		observer := testenv.Connect(t, o.url())
		test(t, o, to(queue(t, o.pool)), func() []*message.Message { return queued(t, observer) })
	})
}

func TestALockedRowStallsOnlyItsKey(t *testing.T) {
	eachWay(t, func(t *testing.T, o *outbox, c config, got func() []*message.Message) {
		msgs := series(200, 10)
		o.write(msgs...)
		lock := o.hold(`select from pgmill.outbox where id = 14 for update`)
		o.run(c)
		testenv.Eventually(t, "the other keys to be done", func() bool {
			return o.count(`select count(*) from pgmill.outbox where headers->>'aggregateId' <> 'k3'`) == 0
		})
		assert.Subset(t, []string{"m0003"}, byKey(got())["k3"])
		require.NoError(t, lock.Rollback(t.Context()))
		o.empties()
		assert.Equal(t, byKey(msgs), byKey(got()))
	})
}

func TestDamagedRowsAreStillDelivered(t *testing.T) {
	eachWay(t, func(t *testing.T, o *outbox, c config, got func() []*message.Message) {
		damages := []string{`created_at = 'infinity'`, `created_at = '-infinity'`, `due_at = '-infinity'`, `progress = '[]'`, `progress = '"text"'`, `progress = 'null'`}
		for _, entry := range []string{
			`7`, `null`, `[1]`, `{"due": "soon"}`, `{"due": "2027-02-31"}`, `{"due": {}}`, `{"due": "infinity"}`, `{"claims": "x"}`, `{"claims": 1e30}`,
			`{"claims": 1.5}`, `{"done": "no"}`, `{"failures": "many", "attempts": [], "error": 1}`, `{"failures": 2, "parked": "long ago"}`,
		} {
			damages = append(damages, `progress = '{"default": `+entry+`}'`)
		}
		msgs := series(2*len(damages), 5)
		o.write(msgs...)
		for i, damage := range damages {
			o.exec(`update pgmill.outbox set `+damage+` where id = $1`, 2*i+1)
		}
		o.run(c)
		o.empties()
		assert.Equal(t, byKey(msgs), byKey(got()))
	})
}

func TestIdsThatComeAgainAreForwardedAndKept(t *testing.T) {
	eachWay(t, func(t *testing.T, o *outbox, c config, got func() []*message.Message) {
		msgs := series(40, 4)
		c.Retention = time.Hour
		o.run(c)
		o.write(msgs[:20]...)
		o.empties()
		o.exec(`truncate pgmill.outbox restart identity`)
		o.write(msgs[20:]...)
		o.empties()
		assert.Equal(t, byKey(msgs), byKey(got()))
		assert.Equal(t, 40, o.count(`select count(*) from pgmill.outbox_sent where id <= 20`))
	})
}

func TestTheForwarderGoesOnAfterAReadOnlySpell(t *testing.T) {
	eachWay(t, func(t *testing.T, o *outbox, c config, got func() []*message.Message) {
		// The outbox's own pool is the forwarder's. This one stays able to write.
		operator, msgs := outboxIn(t, testenv.Connect(t, o.url()), ""), series(40, 4)
		conn, err := operator.pool.Acquire(t.Context())
		require.NoError(t, err)
		defer conn.Release()
		setReadOnly := func(on bool) {
			_, err := conn.Exec(t.Context(), fmt.Sprintf(`alter database %q set default_transaction_read_only = %t`, conn.Conn().Config().Database, on))
			require.NoError(t, err)
		}
		operator.write(msgs...)
		setReadOnly(true)
		o.pool.Reset()
		f := o.forwarder(c)
		go func() { assert.NoError(t, f.Run(context.Background())) }()
		testenv.Eventually(t, "the spell to be logged", func() bool { return strings.Contains(strings.Join(o.log.Errors(), ""), "read-only") })
		setReadOnly(false)
		operator.empties()
		assert.Equal(t, byKey(msgs), byKey(got()))
	})
}

func TestAHandOverReplacesConnectionsThatStayedReadOnly(t *testing.T) {
	o := newOutbox(t)
	c, msgs := to(queue(t, o.pool)), series(20, 4)
	c.MaxAttempts = 1
	observer := outboxIn(t, testenv.Connect(t, o.url()), "")
	o.run(c)
	o.write(msgs[0])
	observer.empties()
	for _, conn := range o.pool.AcquireAllIdle(t.Context()) {
		_, err := conn.Exec(t.Context(), `set default_transaction_read_only = on`)
		require.NoError(t, err)
		conn.Release()
	}
	observer.write(msgs[1:]...)
	observer.empties()
	assert.Equal(t, byKey(msgs), byKey(queued(t, observer.pool)))
	assert.NotContains(t, strings.Join(o.log.Errors(), ""), "parked")
}

func TestALockedQueueHoldsUpOnlyItsTopic(t *testing.T) {
	o := newOutbox(t)
	o.exec(`select pgmq.create('shop'), pgmq.create('locked')`)
	byTopic, err := pgmqpubsub.NewPublisher(o.pool, pgmqpubsub.PublisherConfig{}, nil)
	require.NoError(t, err)
	defer byTopic.Close()
	lock := outboxIn(t, testenv.Connect(t, o.url()), "").hold(`lock table pgmq.q_locked`)
	c := to(byTopic)
	c.PublishTimeout, c.MaxAttempts = time.Hour, 1
	o.writeTo("locked", series(8, 8)...)
	o.writeTo("shop", keyed("a", "a1"))
	o.run(c)
	testenv.Eventually(t, "the other topic", func() bool { return len(queued(t, o.pool)) == 1 })
	assert.Zero(t, o.stats().Parked)
	require.NoError(t, lock.Rollback(t.Context()))
	o.empties()
}

// slowAt finishes every message but one, for which it waits until its time is up.
type slowAt struct {
	*broker
	id string
}

func (p slowAt) Publish(topic string, msgs ...*message.Message) error {
	results := make(failure.Each, len(msgs))
	for i, msg := range msgs {
		if msg.UUID == p.id {
			<-msg.Context().Done()
			results[i] = msg.Context().Err()
		} else {
			results[i] = p.broker.Publish(topic, msg)
		}
	}
	return results.Err()
}

func (slowAt) ReportsEach(message.Publisher) bool { return true }

func TestWhatAPublisherFinishedIsKeptWhenItsCallTimesOut(t *testing.T) {
	o := newOutbox(t)
	b := &broker{}
	c := to(slowAt{b, "m0004"})
	c.Concurrency, c.PublishTimeout = 1, time.Second
	o.write(series(10, 10)...)
	delivered, err := o.forwarder(c).ForwardOnce(t.Context())
	require.ErrorIs(t, err, context.DeadlineExceeded)
	assert.Equal(t, []int{9, 9, 1}, []int{delivered, b.called(), o.rows()})
}

func TestWhateverSQLAcceptsIsDeliverable(t *testing.T) {
	o := newOutbox(t)
	accepted := []string{
		`{"_watermill_delayed_until": "2001-01-02 15:13:58+00"}`, `{"_watermill_delayed_until": "yesterday"}`,
		`{"_watermill_delayed_until": "20010102", "_watermill_delayed_for": "1 day"}`,
		`{"_watermill_delayed_for": "0.1 seconds"}`, `{"_watermill_delayed_for": "00:00:00"}`, `{"_watermill_delayed_for": "1 day ago"}`,
		`{"occurredAt": "2001-01-02 15:13:58+00"}`, `{"occurredAt": "2001-01-02T24:00:00Z"}`, `{"occurredAt": "2001-01-02T15:13:58.5+02:00"}`,
	}
	for _, headers := range accepted {
		o.exec(`select pgmill.publish('a', '1', $1::text::jsonb)`, headers)
	}
	for _, headers := range []string{
		`{"_watermill_delayed_until": "infinity"}`, `{"_watermill_delayed_until": "-infinity"}`, `{"_watermill_delayed_until": "12345-01-01"}`,
		`{"_watermill_delayed_for": "100000 years"}`, `{"occurredAt": "infinity"}`,
	} {
		_, err := o.pool.Exec(t.Context(), `select pgmill.publish('a', '1', $1::text::jsonb)`, headers)
		assert.ErrorContains(t, err, "years 1 to 9999", headers)
	}
	b := &broker{}
	o.run(to(b, destination{Name: "queue", Publisher: queue(t, o.pool)}))
	o.empties()
	require.Len(t, b.messages(), len(accepted))
	for _, msg := range b.messages() {
		_, err := time.Parse(time.RFC3339, msg.Metadata[wire.OccurredAt])
		assert.NoError(t, err)
	}
	assert.Equal(t, len(accepted), o.count(`select count(*) from pgmq.q_shop where vt <= now()`), "none is delayed again")
}

func TestSQLNeverEndsAWatermillDelayEarly(t *testing.T) {
	o := newOutbox(t)
	for wait := 100; wait <= 1000; wait += 100 {
		o.exec(`select pgmill.publish('a', '1', jsonb_build_object('_watermill_delayed_for', $1::text,
			'_watermill_delayed_until', date_trunc('second', now() + $1::text::interval)))`, fmt.Sprint(wait, "ms"))
	}
	assert.Equal(t, 10, o.count(`select count(*) from pgmill.outbox where due_at >= created_at + (headers->>'_watermill_delayed_for')::interval`))
}

func TestAnOutboxFromBeforeDestinationsWereRecordedOpensWhole(t *testing.T) {
	t.Parallel()
	o := &outbox{t: t, pool: testenv.Pool(t), log: testenv.Logger(t)}
	s, err := schema.Parse("")
	require.NoError(t, err)
	for _, step := range s.Migrations()[:7] {
		o.exec(step.SQL)
	}
	o.exec(`select pgmill.publish('a', '1', jsonb_build_object('messageId', until, '_watermill_delayed_until', until))
		from unnest(array['infinity', '-infinity', '2001-01-02 15:13:58+00']) as until`)
	o.exec(`update pgmill.outbox set progress = '{"default": {"done": true, "claims": 2}, "queue": {}}' where id = 3`)
	pool := o.poolAs("select, insert, update, delete on pgmill.outbox, pgmill.outbox_sent")
	require.NoError(t, pgmill.Migrate(t.Context(), o.pool, ""))

	b, forwarder := &broker{}, outboxIn(t, pool, "")
	forwarder.run(to(b, destination{Name: "queue", Publisher: queue(t, testenv.Connect(t, testenv.URL(t)))}))
	forwarder.comesToStand("/default served=true waiting=1", "/queue served=true waiting=1")
	assert.Equal(t, outboxforwarder.Stats{Pending: 1}, forwarder.stats())
	assert.Equal(t, []string{"-infinity"}, b.ids())
}
