package outboxforwarder_test

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/outboxforwarder"
)

func TestRetryAndDiscardFreeTheKey(t *testing.T) {
	o := newOutbox(t)
	var broken atomic.Bool
	broken.Store(true)
	b, other := &broker{refuse: whileDown(&broken, pgmill.Permanent(errRefused))}, &broker{}
	o.write(keyed("a", "a1"), keyed("a", "a2"), keyed("b", "b1"), keyed("b", "b2"))
	o.run(to(b, destination{Name: "other", Publisher: other}))
	o.settles(2, 2)
	broken.Store(false)

	retried, err := o.admin.Retry(t.Context(), filter{MessageID: "a1"})
	require.NoError(t, err)
	assert.EqualValues(t, 1, retried)
	o.settles(1, 1)
	discarded, err := o.admin.Discard(t.Context(), filter{IDs: []int64{o.parked()[0].ID}})
	require.NoError(t, err)
	assert.EqualValues(t, 1, discarded)
	o.settles(0, 0)
	assert.Equal(t, []string{"a1", "a2", "b2"}, b.ids())
	assert.Len(t, other.messages(), 4)
	assert.Zero(t, o.count(`select count(*) from pgmill.outbox`))
}

func TestParkedRowsAreFilteredAndPaged(t *testing.T) {
	o := newOutbox(t)
	o.writeTo("one", keyed("a", "a1"))
	o.writeTo("two", keyed("b", "b1"))
	o.run(to(&broker{refuse: refusing(pgmill.Permanent(errRefused), "a1", "b1")},
		destination{Name: "other", Publisher: &broker{refuse: refusing(pgmill.Permanent(errDown), "a1")}}))
	o.settles(0, 2)

	tomorrow := time.Now().Add(24 * time.Hour)
	for _, c := range []struct {
		filter
		want []string
	}{
		{filter{Before: tomorrow}, []string{"a1 default", "a1 other", "b1 default"}},
		{filter{Limit: 1}, []string{"a1 default", "a1 other"}},
		{filter{AfterID: 1}, []string{"b1 default"}},
		{filter{Topic: "two"}, []string{"b1 default"}},
		{filter{Destination: "other"}, []string{"a1 other"}},
		{filter{Error: "wrong"}, []string{"a1 other"}},
		{filter{Error: "%\x00"}, nil},
		{filter{Since: tomorrow}, nil},
		{filter{IDs: []int64{}}, nil},
	} {
		entries, err := o.admin.Parked(t.Context(), c.filter)
		require.NoError(t, err)
		var got []string
		for _, e := range entries {
			assert.Equal(t, outboxforwarder.Parked, e.State)
			got = append(got, e.Message.UUID+" "+e.Destination)
		}
		assert.ElementsMatch(t, c.want, got, "%+v", c.filter)
	}

	found, err := o.admin.Find(t.Context(), "b1")
	require.NoError(t, err)
	states := map[string]outboxforwarder.State{}
	for _, e := range found {
		states[e.Destination] = e.State
	}
	assert.Equal(t, map[string]outboxforwarder.State{"default": outboxforwarder.Parked, "other": outboxforwarder.Sent}, states)
}

func TestKeptRowsCanBeSentAgainUntilPruned(t *testing.T) {
	o := newOutbox(t)
	b, msgs := &broker{}, series(4, 1)
	c := to(b, destination{Name: "queue", Publisher: queue(t, o.pool)})
	c.Retention = time.Hour
	o.run(c)
	o.write(msgs...)
	o.settles(0, 0)
	sent, err := o.admin.Sent(t.Context(), filter{})
	require.NoError(t, err)
	require.Len(t, sent, 4)

	resent, err := o.admin.Resend(t.Context(), filter{AfterID: sent[1].ID})
	require.NoError(t, err)
	assert.EqualValues(t, 2, resent)
	o.settles(0, 0)
	assert.Equal(t, idsOf(append(msgs, msgs[2:]...)), b.ids())
	assert.Equal(t, b.ids(), idsOf(queued(t, o.pool)))

	for age, want := range []int64{0, 6} {
		pruned, err := o.admin.PruneSent(t.Context(), time.Duration(1-age)*time.Hour)
		require.NoError(t, err)
		assert.Equal(t, want, pruned)
	}
}

func TestKeptRowsGoAfterTheRetention(t *testing.T) {
	o := newOutbox(t)
	c := to(&broker{})
	c.Retention = 100 * time.Millisecond
	o.write(series(4, 1)...)
	_, err := o.forwarder(c).ForwardOnce(t.Context())
	require.NoError(t, err)
	require.Equal(t, 4, o.count(`select count(*) from pgmill.outbox_sent`))
	o.run(c)
	testenv.Eventually(t, "them to be pruned", func() bool { return o.count(`select count(*) from pgmill.outbox_sent`) == 0 })
}
