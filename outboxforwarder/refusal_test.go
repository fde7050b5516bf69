package outboxforwarder_test

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/testenv"
)

var (
	errRefused = errors.New("no, thank you")
	errDown    = errors.New("something went wrong")
)

// refusing fails the messages with these ids.
func refusing(err error, ids ...string) func(*message.Message) error {
	return func(msg *message.Message) error {
		if slices.Contains(ids, msg.UUID) {
			return err
		}
		return nil
	}
}

// whileDown fails every message while the flag is set.
func whileDown(down *atomic.Bool, err error) func(*message.Message) error {
	return func(*message.Message) error {
		if down.Load() {
			return err
		}
		return nil
	}
}

// outlastsRetries waits until a row has failed this often, far beyond MaxAttempts.
func (o *outbox) outlastsRetries(failures int) {
	o.t.Helper()
	testenv.Eventually(o.t, "many retries", func() bool {
		require.Zero(o.t, o.stats().Parked)
		return o.count(`select coalesce(max((progress->'default'->>'failures')::int), 0) from pgmill.outbox`) >= failures
	})
}

func TestARefusedMessageIsParkedWhereverItStands(t *testing.T) {
	t.Parallel()
	for _, position := range []int{0, 50, 99} {
		t.Run(fmt.Sprint(position), func(t *testing.T) {
			eachKind(t, func(t *testing.T, o *outbox, b *broker, p message.Publisher) {
				msgs := series(100, 100)
				b.refuse = refusing(errRefused, msgs[position].UUID)
				o.write(msgs...)
				o.run(to(p))
				o.settles(0, 1)

				parked := o.parked()[0]
				assert.Equal(t, msgs[position].UUID, parked.Message.UUID)
				assert.Equal(t, errRefused.Error(), parked.Error)
				assert.Equal(t, 3, parked.Attempts)
				assert.ElementsMatch(t, slices.Delete(idsOf(msgs), position, position+1), b.ids())
			})
		})
	}
}

func TestARefusedMessageIsParkedWhereverItStandsInOneBatch(t *testing.T) {
	eachKind(t, func(t *testing.T, o *outbox, b *broker, p message.Publisher) {
		const size = 9
		for position := range size {
			msgs := series(size, size)
			b.refuse = refusing(errRefused, msgs[position].UUID)
			o.write(msgs...)
			c := to(p)
			c.Concurrency = 1
			f := o.forwarder(c)
			testenv.Eventually(t, "the message to be parked", func() bool {
				_, _ = f.ForwardOnce(t.Context()) // It reports the refusals.
				return o.stats().Parked == 1
			})
			require.Len(t, b.messages(), (position+1)*(size-1))
			o.exec(`delete from pgmill.outbox`)
		}
	})
}

func TestManyRefusedMessagesDoNotStarveGoodOnes(t *testing.T) {
	t.Parallel()
	for _, batch := range []int{10, 1000} {
		t.Run(fmt.Sprint("batches of ", batch), func(t *testing.T) {
			eachKind(t, func(t *testing.T, o *outbox, b *broker, p message.Publisher) {
				msgs := series(320, 320)
				b.refuse = refusing(errRefused, idsOf(msgs[:300])...)
				o.write(msgs...)
				c := to(p)
				c.BatchSize = batch
				o.run(c)
				require.ElementsMatch(t, idsOf(msgs[300:]), idsOf(b.await(t, 20)))

				more := 0
				testenv.Eventually(t, "the refused messages to be parked as traffic goes on", func() bool {
					more++
					o.write(keyed("good", fmt.Sprint("more", more)))
					return o.stats().Parked == 300
				})
			})
		})
	}
}

func TestALoneFailingMessageIsParkedOnlyOnceAnotherGetsThrough(t *testing.T) {
	eachKind(t, func(t *testing.T, o *outbox, b *broker, p message.Publisher) {
		b.refuse = refusing(errRefused, "bad")
		o.run(to(p))
		o.write(keyed("a", "before"))
		o.settles(0, 0)
		o.write(keyed("b", "bad"))
		o.outlastsRetries(6)
		o.write(keyed("c", "after"))
		o.settles(0, 1)
	})
}

func TestPermanentParksAtOnceAndHoldsBackTheKey(t *testing.T) {
	eachKind(t, func(t *testing.T, o *outbox, b *broker, p message.Publisher) {
		b.refuse = refusing(pgmill.Permanent(errors.New("bad \x00\xff text")), "a2")
		o.write(keyed("a", "a1"), keyed("a", "a2"), keyed("a", "a3"))
		o.run(to(p))
		o.settles(1, 1)
		o.write(keyed("a", "a4"), keyed("b", "b1"))
		o.settles(2, 1)
		assert.Equal(t, []string{"a1", "b1"}, b.ids())
		assert.Equal(t, 1, o.parked()[0].Attempts)
		assert.Equal(t, "bad \uFFFD\uFFFD text", o.parked()[0].Error)
	})
}

func TestAParkedMessageCostsNextToNothing(t *testing.T) {
	t.Parallel()
	var statements counter
	o := outboxIn(t, testenv.Pool(t, statements.watch), "")
	b := &broker{refuse: refusing(errRefused, "m0042")}
	o.write(series(100, 100)...)
	o.run(to(b))
	o.settles(0, 1)

	calls, before, began := b.called(), statements.Load(), time.Now()
	testenv.Eventually(t, "the idle forwarder to look 30 times", func() bool { return statements.Load() >= before+30 })
	assert.LessOrEqual(t, b.called()-calls, 1+int(time.Since(began)/(5*time.Second)), "calls to the destination")
	// Load can only lower the rate.
	assert.Less(t, float64(statements.Load()-before)/time.Since(began).Seconds(), 50.0, "round trips a second")
}

func TestAPanicIsARefusal(t *testing.T) {
	o := newOutbox(t)
	b := &broker{refuse: func(msg *message.Message) error {
		if msg.UUID == "m0001" {
			panic("in the publisher")
		}
		return nil
	}}
	c := to(b)
	c.Destinations[0].Filter = func(_ string, msg *message.Message) bool {
		if msg.UUID == "m0002" {
			panic("in the filter")
		}
		return true
	}
	o.write(series(20, 20)...)
	o.run(c)
	o.settles(0, 2)
	assert.Contains(t, o.parked()[0].Error, "in the publisher")
	assert.Contains(t, o.parked()[1].Error, "in the filter")
}

func TestAnOutageLongerThanAnyRetryLimitParksNothing(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ messages, keys, before int }{{1, 1, 0}, {100, 100, 0}, {200, 200, 100}, {300, 2, 100}, {300, 1, 100}} {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			eachKind(t, func(t *testing.T, o *outbox, b *broker, p message.Publisher) {
				var mended atomic.Bool
				b.refuse = func(*message.Message) error {
					if !mended.Load() && len(b.messages()) >= c.before {
						return errDown
					}
					return nil
				}
				msgs := series(c.messages, c.keys)
				o.write(msgs...)
				config := to(p)
				config.BatchSize = 20
				o.run(config)
				o.outlastsRetries(6)
				mended.Store(true)
				o.settles(0, 0)
				require.Equal(t, byKey(msgs), byKey(b.messages()))
			})
		})
	}
}

func TestAnOutageThatBeginsAtTheLastMessageHoldsItOnlyWhileItLasts(t *testing.T) {
	eachKind(t, func(t *testing.T, o *outbox, b *broker, p message.Publisher) {
		var down atomic.Bool
		down.Store(true)
		b.refuse = func(msg *message.Message) error {
			if msg.UUID == "m0009" && down.Load() {
				return errDown
			}
			return nil
		}
		msgs := series(10, 10)
		o.write(msgs...)
		o.run(to(p))
		o.settles(0, 1)
		parked := o.parked()[0]
		testenv.Eventually(t, "another try", func() bool {
			return o.count(`select (progress->'default'->>'failures')::int from pgmill.outbox`) > parked.Attempts
		})
		now := o.parked()[0]
		assert.Equal(t, []any{parked.At, parked.Attempts}, []any{now.At, now.Attempts})

		down.Store(false)
		testenv.Eventually(t, "the outbox to empty", func() bool { return o.count(`select count(*) from pgmill.outbox`) == 0 })
		assert.ElementsMatch(t, idsOf(msgs), b.ids())
	})
}

func TestAMessageRefusedAmidTrafficIsParkedForGood(t *testing.T) {
	eachKind(t, func(t *testing.T, o *outbox, b *broker, p message.Publisher) {
		b.refuse = refusing(errRefused, "bad")
		o.write(keyed("a", "bad"))
		c := to(p)
		c.MaxAttempts = 10
		o.run(c)
		more := 0
		testenv.Eventually(t, "the tries to end", func() bool {
			more++
			o.write(keyed("b", fmt.Sprint("good", more)))
			return o.count(`select count(*) from pgmill.outbox where progress->'default'->>'due' = 'infinity'`) == 1
		})
		assert.Equal(t, "bad", o.parked()[0].Message.UUID)
	})
}

func TestAnOutageWithBriefRecoveriesParksNothing(t *testing.T) {
	eachKind(t, func(t *testing.T, o *outbox, b *broker, p message.Publisher) {
		var allowed atomic.Int64
		b.refuse = func(*message.Message) error {
			if int64(len(b.messages())) >= allowed.Load() {
				return errDown
			}
			return nil
		}
		o.write(series(200, 200)...)
		c := to(p)
		c.BatchSize = 20
		o.run(c)
		for round := 1; round <= 2; round++ {
			o.outlastsRetries(4 * round)
			allowed.Add(10)
		}
		allowed.Store(200)
		o.settles(0, 0)
	})
}

func TestAnErrorThatSaysOutageIsNeverBlamedAndBlocksNoOtherKey(t *testing.T) {
	eachKind(t, func(t *testing.T, o *outbox, b *broker, p message.Publisher) {
		b.refuse = refusing(&net.OpError{Op: "dial", Err: errDown}, "m0000")
		o.write(series(50, 50)...)
		o.run(to(p))
		b.await(t, 49)
		o.outlastsRetries(5)
	})
}

func TestAnOutageIsLoggedOnceAndBacksOff(t *testing.T) {
	o := newOutbox(t)
	var down atomic.Bool
	down.Store(true)
	b := &broker{refuse: whileDown(&down, errDown)}
	o.write(keyed("a", "a1"))
	o.run(config{Destinations: []destination{{Publisher: b}}, RetryDelay: time.Hour})
	o.outlastsRetries(1)
	wait := o.count(`select extract(epoch from (progress->'default'->>'due')::timestamptz - now())::int from pgmill.outbox`)
	assert.LessOrEqual(t, wait, 6, "the wait is capped")
	assert.Equal(t, 1, strings.Count(strings.Join(o.log.Errors(), "\n"), "Cannot forward messages"))
}
