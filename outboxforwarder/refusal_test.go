package outboxforwarder_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/testenv"
)

var (
	errRefused = errors.New("no, thank you")
	errDown    = failure.Outage(errors.New("something went wrong"))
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
				msgs := series(170, 170)
				b.refuse = refusing(errRefused, idsOf(msgs[:150])...)
				o.write(msgs...)
				c := to(p)
				c.BatchSize = batch
				o.run(c)
				o.settles(0, 150)
				require.ElementsMatch(t, idsOf(msgs[150:]), b.ids())
			})
		})
	}
}

// flood writes n rows of a topic, each with a key of its own and the header "kind": "flood".
func (o *outbox) flood(topic string, n int) {
	o.exec(`insert into pgmill.outbox (topic, headers, payload)
		select $1, jsonb_build_object('messageId', 'f' || i, 'aggregateId', 'f' || i, 'kind', 'flood'), '1'
		from generate_series(1, $2::int) as i`, topic, n)
}

func TestAFloodOfRefusedMessagesIsPassedOverAndGoesOnByItself(t *testing.T) {
	eachKind(t, func(t *testing.T, o *outbox, b *broker, p message.Publisher) {
		const flood = 8000
		var mended atomic.Bool
		b.refuse = func(msg *message.Message) error {
			if msg.Metadata["kind"] == "flood" && !mended.Load() {
				return errRefused
			}
			return nil
		}
		o.flood("refused", flood/2)
		o.write(keyed("a", "among them"), keyed("f1", "behind one of its key"))
		o.flood("refused", flood/2)
		o.writeTo("refused", keyed("b", "of the same topic"))
		c, began := to(p), time.Now()
		c.BatchSize = 100
		o.run(c)
		assert.ElementsMatch(t, []string{"among them", "of the same topic"}, idsOf(b.await(t, 2)))
		assert.Positive(t, o.count(`select count(*) from pgmill.outbox where progress is null and topic = 'refused'`),
			"they did not wait for every refused row to be touched")
		// The allowance of new rows and of retries, and what comes back with time.
		assert.Less(t, float64(b.called()), 3000+300*time.Since(began).Seconds())

		mended.Store(true)
		o.settles(0, 0)
		assert.Len(t, b.messages(), flood+3)
	})
}

func TestATopicThatFailsAsAnotherFlowsIsParkedAndGoesOnByItself(t *testing.T) {
	eachKind(t, func(t *testing.T, o *outbox, b *broker, p message.Publisher) {
		var mended atomic.Bool
		b.refuse = func(msg *message.Message) error {
			if strings.HasPrefix(msg.UUID, "m") && !mended.Load() {
				return errRefused
			}
			return nil
		}
		msgs, flowed := series(20, 5), 0
		o.writeTo("failing", msgs...)
		o.run(to(p))
		testenv.Eventually(t, "the first of each key to be parked", func() bool {
			flowed++
			o.write(keyed("flowing", fmt.Sprint("other", flowed)))
			return o.stats().Parked == 5
		})
		parked := o.parked()[0]
		testenv.Eventually(t, "another try", func() bool {
			return o.count(`select (progress->'default'->>'failures')::int from pgmill.outbox where id = 1`) > parked.Attempts
		})
		now := o.parked()[0]
		assert.Equal(t, []any{parked.At, parked.Attempts}, []any{now.At, now.Attempts})

		mended.Store(true)
		o.settles(0, 0)
		got := byKey(b.messages())
		delete(got, "flowing")
		assert.Equal(t, byKey(msgs), got)
	})
}

func TestRowsThatAnEarlierVersionParkedGoOnUnlessTheyFailedForGood(t *testing.T) {
	o := newOutbox(t)
	b := &broker{}
	o.write(keyed("a", "permanent"), keyed("b", "judged"), keyed("b", "behind it"))
	o.exec(`update pgmill.outbox set progress = jsonb_build_object('default', jsonb_build_object('claims', 30, 'error', 'no',
		'due', 'infinity', 'parked', now(), 'confirmed', 3, 'attempts', 9 * id - 8, 'failures', 12 * id - 11)) where id < 3`)
	o.run(to(b))
	o.settles(0, 1)
	assert.Equal(t, []string{"judged", "behind it"}, b.ids())
}

func TestRetryAfterSetsTheWait(t *testing.T) {
	eachKind(t, func(t *testing.T, o *outbox, b *broker, p message.Publisher) {
		b.refuse = func(msg *message.Message) error {
			if wait, err := time.ParseDuration(msg.UUID); err == nil {
				return pgmill.RetryAfter(errRefused, wait)
			}
			return nil
		}
		o.write(keyed("a", "1h"), keyed("b", "good"), keyed("c", "2h"))
		_, err := o.forwarder(to(p)).ForwardOnce(t.Context())
		require.ErrorIs(t, err, errRefused)
		assert.Equal(t, []string{"good"}, b.ids())
		assert.Equal(t, 2, o.count(`select count(*) from pgmill.outbox
			where (progress->'default'->>'due')::timestamptz - (headers->>'messageId')::interval between now() - interval '5 min' and now()`))
	})
}

// brittle panics when a nil pointer of it is used as an error.
type brittle struct{ cause error }

func (e *brittle) Error() string { return e.cause.Error() }
func (e *brittle) Unwrap() error { return e.cause }

func TestAnErrorWhoseMethodsPanicParksOnlyItsMessage(t *testing.T) {
	eachKind(t, func(t *testing.T, o *outbox, b *broker, p message.Publisher) {
		b.refuse = refusing((*brittle)(nil), "m0002")
		o.write(series(5, 5)...)
		o.run(to(p, destination{Name: "screen", Publisher: &broker{refuse: b.refuse}, BestEffort: true}))
		o.settles(0, 1)
		assert.Contains(t, o.parked()[0].Error, "nil pointer")
		assert.Len(t, b.messages(), 4)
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
		assert.Equal(t, 1, o.count(`select count(*) from pgmill.outbox where progress->'default'->>'due' = 'infinity'`))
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
	for _, c := range []struct{ messages, keys, before int }{{1, 1, 0}, {200, 200, 100}, {300, 2, 100}} {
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
				o.outlastsRetries(4)
				mended.Store(true)
				o.settles(0, 0)
				require.Equal(t, byKey(msgs), byKey(b.messages()))
			})
		})
	}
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
			o.outlastsRetries(2 * round)
			allowed.Add(10)
		}
		allowed.Store(200)
		o.settles(0, 0)
	})
}

func TestAnOutageForOneMessageUsesNoAttemptAndBlocksNoOtherKey(t *testing.T) {
	eachKind(t, func(t *testing.T, o *outbox, b *broker, p message.Publisher) {
		b.refuse = refusing(errDown, "m0000")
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
