package outboxforwarder_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/delay"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/testenv"
)

// handedBack is the progress of a row that an earlier forwarder gave up on Close.
const handedBack = `jsonb_build_object('default', jsonb_build_object('claims', 2, 'due', now()))`

// hold runs a statement that takes a lock, in a transaction that is left open.
func (o *outbox) hold(query string) pgx.Tx {
	tx, err := o.pool.Begin(o.t.Context())
	require.NoError(o.t, err)
	o.t.Cleanup(func() { tx.Rollback(context.Background()) })
	_, err = tx.Exec(o.t.Context(), query)
	require.NoError(o.t, err)
	return tx
}

// gate stops each insert into the queue "shop" that meets a condition, until it is
// opened. It takes no lock, for which a hand-over would not wait.
func (o *outbox) gate(condition string) (open func()) {
	o.exec(`create table gate as select;
		create function wait_at_gate() returns trigger language plpgsql as
			'begin while exists (select from gate) loop perform pg_sleep(0.02); end loop; return new; end';
		create trigger gate before insert on pgmq.q_shop for each row when (` + condition + `) execute function wait_at_gate()`)
	return func() { o.exec(`delete from gate`) }
}

func (o *outbox) awaitAtGate(n int) {
	testenv.Eventually(o.t, "a wait at the gate", func() bool {
		return o.count(`select count(*) from pg_stat_activity where datname = current_database() and wait_event = 'PgSleep'`) >= n
	})
}

func TestForwardersThatStartTogetherHandABacklogOverOnceAndInOrder(t *testing.T) {
	o := newOutbox(t)
	o.exec(`select pgmq.create('shop'); analyze pgmill.outbox`)
	open := o.gate("true")
	msgs := series(3000, 50)
	o.write(msgs...)
	o.exec(`update pgmill.outbox set progress = ` + handedBack + ` where id % 7 = 0`)

	// No hand-over ends before each forwarder has begun one, with the same rows.
	var forwarders []*outbox
	for i := range 3 {
		pool := testenv.Connect(t, o.url())
		c := to(queue(t, pool))
		c.Concurrency = 2
		forwarders = append(forwarders, outboxIn(t, pool, ""))
		forwarders[i].run(c)
		o.awaitAtGate(2*i + 1)
	}
	open()

	for left := int64(len(msgs)); left > 0; {
		testenv.Eventually(t, "progress", func() bool { return o.stats().Pending < left })
		left = o.stats().Pending
	}
	require.Equal(t, byKey(msgs), byKey(queued(t, o.pool)))
	for _, f := range forwarders {
		assert.Empty(t, f.log.Errors())
	}
}

// A failover or a crash can lose the latest rows, and then give their ids to new ones.
func TestRowsReadWithoutALeaseDoNotStandForNewOnesWithTheSameIds(t *testing.T) {
	t.Parallel()
	for name, filter := range map[string]func(string, *message.Message) bool{
		"handed over": nil,
		"filtered out": func(_ string, msg *message.Message) bool {
			return msg.UUID <= "m0500" || strings.HasPrefix(msg.UUID, "new")
		},
	} {
		t.Run(name, func(t *testing.T) {
			o := newOutbox(t)
			o.exec(`select pgmq.create('shop')`)
			open := o.gate(`new.headers->>'messageId' = 'm0500'`)
			o.write(series(1000, 1000)...)
			c := to(queue(t, o.pool))
			c.Concurrency, c.BatchSize, c.Destinations[0].Filter = 1, 47, filter
			o.run(c)
			o.awaitAtGate(1)

			replaced := o.count(`with new as (update pgmill.outbox set progress = null, created_at = now(),
				headers = headers || jsonb_build_object('messageId', 'new' || id) where id > 501 returning 1) select count(*) from new`)
			open()
			o.settles(0, 0)
			assert.Equal(t, replaced, o.count(`select count(*) from pgmq.q_shop where headers->>'messageId' like 'new%'`))
		})
	}
}

func TestADistantMessageIsForwardedOnceItsDelayIsShortenedByHand(t *testing.T) {
	o := newOutbox(t)
	b, distant := &broker{}, keyed("a", "distant")
	delay.Message(distant, delay.For(time.Hour))
	o.write(distant, keyed("a", "now"))
	o.run(to(b))
	b.await(t, 1)
	o.exec(`update pgmill.outbox set due_at = now() where id = 1`)
	assert.Equal(t, []string{"now", "distant"}, idsOf(b.await(t, 2)))
	assert.NotContains(t, b.messages()[1].Metadata, delay.DelayedUntilKey, "the destination must not wait for the old time")
}
