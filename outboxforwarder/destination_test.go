package outboxforwarder_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/envelopemarshal"
	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/outboxforwarder"
)

func TestEachDestinationGetsWhatItsFilterWantsOnce(t *testing.T) {
	o := newOutbox(t)
	all, some, msgs := &broker{}, &broker{}, series(1500, 11)
	c := to(all, destination{Name: "queue", Publisher: queue(t, o.pool)}, destination{
		Name: "some", Publisher: some,
		Filter: func(topic string, msg *message.Message) bool {
			return topic == "orders" && msg.Metadata["aggregateId"] == "k3"
		},
	})
	o.run(c)
	o.run(c)
	o.write(msgs...)
	o.settles(0, 0)
	assert.Equal(t, byKey(msgs), byKey(all.messages()))
	assert.Equal(t, byKey(msgs), byKey(queued(t, o.pool)))
	assert.Equal(t, byKey(msgs)["k3"], some.ids())
	assert.Zero(t, o.count(`select count(*) from pgmill.outbox`))
	assert.Empty(t, o.log.Errors())
}

func TestADestinationThatIsDownDelaysNoOtherAndAloneIsRetried(t *testing.T) {
	o := newOutbox(t)
	var down atomic.Bool
	down.Store(true)
	failing, healthy, msgs := &broker{refuse: whileDown(&down, errDown)}, &broker{}, series(300, 5)
	o.run(to(failing, destination{Name: "healthy", Publisher: healthy}))
	o.write(msgs...)
	healthy.await(t, 300)
	o.outlastsRetries(5)
	assert.EqualValues(t, 300, o.stats().Pending)

	down.Store(false)
	o.settles(0, 0)
	assert.Equal(t, byKey(msgs), byKey(failing.messages()))
	assert.Equal(t, byKey(msgs), byKey(healthy.messages()))
}

func TestAQueueThatIsLockedDelaysNoOtherDestination(t *testing.T) {
	o := newOutbox(t)
	o.exec(`select pgmq.create('shop')`)
	lock, err := testenv.Connect(t, o.url()).Begin(t.Context())
	require.NoError(t, err)
	defer lock.Rollback(t.Context())
	_, err = lock.Exec(t.Context(), `lock table pgmq.q_shop in share mode`)
	require.NoError(t, err)

	b, msgs := &broker{}, series(100, 2)
	c := to(b, destination{Name: "queue", Publisher: queue(t, o.pool)})
	c.PublishTimeout = time.Hour
	o.write(msgs...)
	o.run(c)
	b.await(t, 100)
	require.NoError(t, lock.Rollback(t.Context()))
	o.settles(0, 0)
	assert.Equal(t, byKey(msgs), byKey(queued(t, o.pool)))
}

func TestABestEffortDestinationGetsEachMessageOnce(t *testing.T) {
	o := newOutbox(t)
	screen, msgs := &broker{}, series(200, 200)
	retried := &broker{refuse: refusing(errRefused, "m0007")}
	o.write(msgs...)
	f := o.run(to(retried, destination{Name: "other", Publisher: &broker{}}, destination{Name: "screen", Publisher: screen, BestEffort: true}))
	o.settles(0, 1)
	screen.await(t, 200)
	require.NoError(t, f.Close())
	assert.ElementsMatch(t, idsOf(msgs), screen.ids())
}

func TestABestEffortDestinationIsNotDelayedByOthersThatAreDown(t *testing.T) {
	t.Parallel()
	for name, other := range map[string]outboxforwarder.Func{
		"hanging": func(ctx context.Context, _ string, _ *message.Message) error {
			<-ctx.Done()
			return ctx.Err()
		},
		"failing": func(context.Context, string, *message.Message) error { return errDown },
		"parking": func(context.Context, string, *message.Message) error { return pgmill.Permanent(errRefused) },
	} {
		t.Run(name, func(t *testing.T) {
			o := newOutbox(t)
			screen, msgs := &broker{}, series(300, 3)
			c := to(other, destination{Name: "screen", Publisher: screen, BestEffort: true})
			c.PublishTimeout, c.CloseTimeout = time.Hour, time.Millisecond
			o.run(c)
			o.write(msgs...)
			assert.Equal(t, byKey(msgs), byKey(screen.await(t, len(msgs))))
			assert.Equal(t, len(msgs), o.count(`select count(*) from pgmill.outbox`))
		})
	}
}

func TestABestEffortDestinationNeverHoldsARow(t *testing.T) {
	o := newOutbox(t)
	b := &broker{}
	hanging := outboxforwarder.Func(func(ctx context.Context, _ string, _ *message.Message) error {
		<-ctx.Done()
		return ctx.Err()
	})
	o.run(to(b,
		destination{Name: "hanging", Publisher: hanging, BestEffort: true},
		destination{Name: "failing", Publisher: &broker{refuse: refusing(pgmill.Permanent(errRefused), "m0000")}, BestEffort: true}))
	o.write(series(50, 5)...)
	o.settles(0, 0)
	assert.Len(t, b.messages(), 50)
}

type Shipped struct{ Parcel string }

// receiver returns a Receiver that fails for the parcel "bad" and counts how
// often, and a way to make its messages.
func (o *outbox) receiver(failures *atomic.Int32) (*inboxmiddleware.Receiver, func(parcel string) *message.Message) {
	contracts, err := envelopemarshal.New(envelopemarshal.Contract[Shipped]("shipping.shipped", 1))
	require.NoError(o.t, err)
	inbox, err := inboxmiddleware.NewInbox(o.pool, inboxmiddleware.Config{}, nil)
	require.NoError(o.t, err)
	o.t.Cleanup(func() { require.NoError(o.t, inbox.Close()) })
	r, err := inboxmiddleware.NewReceiver(inboxmiddleware.ReceiverConfig{}, nil)
	require.NoError(o.t, err)
	require.NoError(o.t, r.Register(inbox, contracts, inboxmiddleware.On("track", func(_ context.Context, e *Shipped) error {
		if e.Parcel == "bad" {
			failures.Add(1)
			return errRefused
		}
		return nil
	})))
	return r, func(parcel string) *message.Message {
		msg, err := contracts.Marshal(Shipped{parcel})
		require.NoError(o.t, err)
		return msg
	}
}

func TestAReceiversFailingHandlerParksOnlyItsMessage(t *testing.T) {
	o := newOutbox(t)
	var failures atomic.Int32
	r, shipped := o.receiver(&failures)
	o.run(to(r))
	o.write(shipped("bad"))
	o.settles(0, 1)
	assert.Equal(t, 3, o.parked()[0].Attempts)
	assert.Contains(t, o.parked()[0].Error, errRefused.Error())

	msgs := make([]*message.Message, 100)
	for i := range msgs {
		msgs[i] = shipped("good")
	}
	msgs[60] = shipped("bad")
	msgs[60].Metadata.Set("aggregateId", "held")
	msgs[61].Metadata.Set("aggregateId", "held")
	o.write(msgs...)
	o.settles(1, 2)
	assert.Equal(t, 3, o.parked()[1].Attempts)
	assert.GreaterOrEqual(t, failures.Load(), int32(6))
	assert.Equal(t, 98, o.count(`select count(*) from pgmill.inbox`))
}

// audited goes on to a second publisher only if the Receiver succeeds. It has all
// the Receiver's methods.
type audited struct {
	*inboxmiddleware.Receiver
	audit message.Publisher
}

func (p audited) Publish(topic string, msgs ...*message.Message) error {
	if err := p.Receiver.Publish(topic, msgs...); err != nil {
		return err
	}
	return p.audit.Publish(topic, msgs...)
}

func TestAWrapperThatPassesOnTheReceiversErrorLosesNothing(t *testing.T) {
	o := newOutbox(t)
	r, shipped := o.receiver(new(atomic.Int32))
	audit := &broker{}
	o.write(shipped("good"), shipped("bad"), shipped("good"))
	c := to(audited{r, audit})
	c.Concurrency = 1
	f := o.forwarder(c)
	testenv.Eventually(t, "the bad one to be parked", func() bool {
		_, _ = f.ForwardOnce(t.Context()) // It reports the refusals.
		return o.stats().Parked == 1
	})
	assert.Len(t, audit.messages(), 2)
}
