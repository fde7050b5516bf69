package transport_test

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/outboxforwarder"
	"github.com/pgmill/pgmill/transport"
)

func TestOnlyCommittedMessagesArrive(t *testing.T) {
	onRoads(t, allRoads, func(t *testing.T, w *world) {
		w.open(w.service).on(w.topic, apply("book"), w.inbox.Middleware("book")).start()

		w.commit(w.topic, event("first", "k"))
		require.ErrorIs(t, pgmill.InTx(t.Context(), w.pool, func(ctx context.Context, _ pgx.Tx) error {
			require.NoError(t, w.write(ctx, w.topic, event("rolled back", "k")))
			return assert.AnError
		}), assert.AnError)
		w.commit(w.topic, event("last", "k"))

		w.awaitEffects("book", "first", "last")
	})
}

func TestDuplicatesAreAppliedOnce(t *testing.T) {
	onRoads(t, allRoads, func(_ *testing.T, w *world) {
		w.open(w.service).on(w.topic, apply("book"), w.inbox.Middleware("book")).start()

		w.commit(w.topic, event("twice", "k"))
		w.commit(w.topic, event("twice", "k"), event("last", "k"))

		w.awaitEffects("book", "twice", "last")
	})
}

func TestTwoServicesEachGetEveryMessage(t *testing.T) {
	onRoads(t, allRoads, func(_ *testing.T, w *world) {
		billing := w.service + "-billing"
		w.tune = func(c *transport.Config) { c.PGMQ.Publisher.Queues = []string{w.service, billing} }
		second := w.open(billing).on(w.topic, apply("bill"), w.inbox.Middleware("bill")).consume()
		if w.road == transport.Local {
			// With no queue between them, the forwarder has to know both.
			w.tune = func(c *transport.Config) {
				c.Forwarder.Destinations = []outboxforwarder.Destination{{Name: "billing", Publisher: second.Publisher()}}
			}
		}
		w.open(w.service).on(w.topic, apply("book"), w.inbox.Middleware("book")).start()

		w.commit(w.topic, event("1", "k"), event("2", "k"), event("3", "k"))

		w.awaitEffects("book", "1", "2", "3")
		w.awaitEffects("bill", "1", "2", "3")
	})
}

func TestOrderPerKeyHoldsAcrossTopicsRetriesAndReplicas(t *testing.T) {
	onRoads(t, allRoads, func(t *testing.T, w *world) {
		const keys, perKey = 8, 30
		var mu sync.Mutex
		next, busy, failed, handled := map[string]int{}, map[string]bool{}, map[string]bool{}, 0
		handle := func(msg *message.Message) error {
			key, number, _ := strings.Cut(msg.UUID, "/")
			n, _ := strconv.Atoi(number)
			mu.Lock()
			assert.False(t, busy[key], "%s ran beside another message of its key", msg.UUID)
			assert.LessOrEqual(t, n, next[key], "%s overtook another message of its key", msg.UUID)
			busy[key] = true
			mu.Unlock()
			time.Sleep(time.Millisecond) // Gives an overlap the chance to show.
			mu.Lock()
			defer mu.Unlock()
			if busy[key] = false; n%7 == 3 && !failed[msg.UUID] {
				failed[msg.UUID] = true
				return assert.AnError
			}
			if n == next[key] {
				next[key]++
				handled++
			}
			return nil
		}
		publish := func(from, to int) {
			for n := from; n < to; n++ {
				var batch []*message.Message
				for key := range keys {
					batch = append(batch, event(fmt.Sprintf("%d/%d", key, n), strconv.Itoa(key)))
				}
				w.commit([]string{w.topic, w.other}[n%2], batch...)
			}
		}
		await := func(n int) {
			testenv.Eventually(t, "messages to be handled", func() bool {
				mu.Lock()
				defer mu.Unlock()
				return handled >= n
			})
		}
		first := w.open(w.service).on(w.topic, handle).on(w.other, handle).start()
		w.open(w.service).on(w.topic, handle).on(w.other, handle).start()

		publish(0, perKey*2/3)
		await(keys * perKey / 3)
		first.stop()
		publish(perKey*2/3, perKey)

		await(keys * perKey)
	})
}

func TestFailingHandlerIsRetriedAndHoldsBackOnlyItsKey(t *testing.T) {
	onRoads(t, allRoads, func(t *testing.T, w *world) {
		w.tune = func(c *transport.Config) {
			c.Consumer = transport.ConsumerConfig{MaxDeliveries: 1e6, RetryDelay: 20 * time.Millisecond, MaxRetryDelay: 50 * time.Millisecond}
		}
		var mended atomic.Bool
		var failures atomic.Int32
		w.open(w.service).on(w.topic, func(msg *message.Message) error {
			if err := apply("book")(msg); err != nil || msg.UUID != "a1" || mended.Load() {
				return err
			}
			failures.Add(1)
			return assert.AnError
		}, w.inbox.Middleware("book")).start()

		w.commit(w.topic, event("a1", "a"), event("a2", "a"), event("b1", "b"))
		w.awaitEffects("book", "b1")
		testenv.Eventually(t, "a retry", func() bool { return failures.Load() > 1 })
		mended.Store(true)

		w.awaitEffects("book", "b1", "a1", "a2")
	})
}

func TestDeadLettersAreListedReplayedAndDiscarded(t *testing.T) {
	onRoads(t, allRoads, func(t *testing.T, w *world) {
		var mended atomic.Bool
		var tries atomic.Int32
		r := w.open(w.service).on(w.topic, func(msg *message.Message) error {
			switch {
			case mended.Load():
				return apply("book")(msg)
			case msg.UUID == "hopeless":
				return pgmill.Permanent(errors.New("no such country"))
			}
			tries.Add(1)
			return errors.New("carrier is closed")
		}, w.inbox.Middleware("book")).start()
		shelf := r.DeadLetters()

		w.commit(w.topic, event("hopeless", "a"))
		awaitEntries(t, shelf, 1)
		w.commit(w.topic, event("unlucky", "b"))
		letters := awaitEntries(t, shelf, 2)

		hopeless, unlucky := letters[0], letters[1]
		assert.Equal(t, []any{"hopeless", w.topic, 1}, []any{hopeless.MessageID, hopeless.Topic, hopeless.Attempts})
		assert.Contains(t, hopeless.Reason, "no such country")
		assert.Equal(t, []any{"unlucky", "b", `{}`, 3}, []any{unlucky.MessageID, unlucky.Metadata["aggregateId"], string(unlucky.Payload), unlucky.Attempts})
		assert.Contains(t, unlucky.Reason, "carrier is closed")
		assert.WithinDuration(t, time.Now(), unlucky.At, time.Hour)
		assert.EqualValues(t, 3, tries.Load())

		changed := func(n int, err error) int {
			require.NoError(t, err)
			return n
		}
		mended.Store(true)
		assert.Zero(t, changed(shelf.Discard(t.Context(), transport.Selection{})))
		assert.Zero(t, changed(shelf.Resend(t.Context(), transport.Selection{})))
		assert.Equal(t, 1, changed(shelf.Resend(t.Context(), transport.Selection{Refs: []string{unlucky.Ref}})))
		w.awaitEffects("book", "unlucky")
		assert.Equal(t, hopeless.Ref, awaitEntries(t, shelf, 1)[0].Ref)
		assert.Equal(t, 1, changed(shelf.Discard(t.Context(), transport.Selection{All: true})))
		awaitEntries(t, shelf, 0)
		w.commit(w.topic, event("later", "a"))
		w.awaitEffects("book", "unlucky", "later")
	})
}

func TestAnyPayloadIDAndMetadataArriveUnchanged(t *testing.T) {
	onRoads(t, allRoads, func(t *testing.T, w *world) {
		got := make(chan *message.Message, 8)
		w.open(w.service).on(w.topic, collect(got)).start()
		everyByte := make([]byte, 256)
		for i := range everyByte {
			everyByte[i] = byte(i)
		}
		sent := []*message.Message{event("bytes", "k"), event("empty", "k"), event(strings.Repeat("é'\x00", 200), "k"), event("large", "k")}
		sent[0].Payload, sent[1].Payload, sent[3].Payload = everyByte, nil, []byte(strings.Repeat(string(everyByte), 4096))
		for name, value := range map[string]string{
			"raw": string(everyByte), strings.Repeat("long", 100): "v", "CC": "a", "x-death": "b", "pgmill-topic": "c", "": "d", "version": "1.2.3",
		} {
			sent[0].Metadata.Set(name, value)
		}

		w.commit(w.topic, sent...)

		for _, want := range sent {
			msg := receive(t, got)
			assert.Equal(t, want.UUID, msg.UUID)
			assert.True(t, string(want.Payload) == string(msg.Payload), "payload of %q", want.UUID)
			assert.Subset(t, msg.Metadata, want.Metadata)
		}
	})
}

func TestMessagePublishedBeforeAnyConsumerIsKept(t *testing.T) {
	onRoads(t, allRoads, func(t *testing.T, w *world) {
		publisher := w.open(w.service).forward()
		w.commit(w.topic, event("early", "k"))
		outbox, err := outboxforwarder.NewAdmin(w.pool, "")
		require.NoError(t, err)
		testenv.Eventually(t, "the forwarder to try", func() bool {
			stats, err := outbox.Stats(t.Context())
			require.NoError(t, err)
			return stats.Pending == 0 || len(publisher.log.Errors()) > 0
		})
		publisher.stop()

		r := w.open(w.service).on(w.topic, apply("book"), w.inbox.Middleware("book")).start()
		_, err = r.Unrouted().Resend(t.Context(), transport.Selection{All: true})
		require.NoError(t, err)

		w.awaitEffects("book", "early")
		awaitEntries(t, r.Unrouted(), 0)
	})
}

func TestUnroutedMessagesStayUntilTheyHaveARoute(t *testing.T) {
	onRoads(t, []string{transport.PGMQTopics, transport.AMQP, transport.SQL}, func(t *testing.T, w *world) {
		r := w.open(w.service)
		require.NoError(t, r.Publisher().Publish(w.topic, event("1", "k"), event("unwanted", "k"), event("2", "k")))

		n, err := r.Unrouted().Resend(t.Context(), transport.Selection{All: true})
		require.NoError(t, err)
		assert.Zero(t, n)
		entries := awaitEntries(t, r.Unrouted(), 3)
		assert.Equal(t, []string{"unwanted", w.topic}, []string{entries[1].MessageID, entries[1].Topic})
		n, err = r.Unrouted().Discard(t.Context(), transport.Selection{Refs: []string{entries[1].Ref}})
		require.NoError(t, err)
		assert.Equal(t, 1, n)

		r.on(w.topic, apply("book"), w.inbox.Middleware("book")).consume()
		_, err = r.Unrouted().Resend(t.Context(), transport.Selection{All: true})
		require.NoError(t, err)
		w.awaitEffects("book", "1", "2")
	})
}

func TestShutdownLetsARunningHandlerFinish(t *testing.T) {
	onRoads(t, allRoads, func(t *testing.T, w *world) {
		w.tune = func(c *transport.Config) { c.Consumer.CloseTimeout = patience }
		entered, release := make(chan *message.Message, 4), make(chan struct{})
		first := w.open(w.service).on(w.topic, func(msg *message.Message) error {
			entered <- msg
			<-release
			return msg.Context().Err()
		}).start()
		w.commit(w.topic, event("running", "k"), event("waiting", "k"))
		receive(t, entered)

		first.cancel()
		close(release)
		first.stop()

		assert.Empty(t, entered, "a handler was started during the shutdown")
		w.open(w.service).on(w.topic, collect(entered)).start()
		assert.Equal(t, "waiting", receive(t, entered).UUID)
	})
}

func TestShutdownInMidHandlerUsesNoAttempt(t *testing.T) {
	onRoads(t, allRoads, func(t *testing.T, w *world) {
		w.tune = func(c *transport.Config) { c.Consumer.MaxDeliveries, c.Consumer.CloseTimeout = 1, 50*time.Millisecond }
		entered := make(chan error, 1)
		first := w.open(w.service).on(w.topic, func(msg *message.Message) error {
			entered <- apply("book")(msg)
			<-msg.Context().Done()
			return msg.Context().Err()
		}, w.inbox.Middleware("book")).start()
		w.commit(w.topic, event("cut off", "k"), event("next", "k"))
		require.NoError(t, receive(t, entered))

		first.stop()
		second := w.open(w.service).on(w.topic, apply("book"), w.inbox.Middleware("book")).start()

		w.awaitEffects("book", "cut off", "next")
		awaitEntries(t, second.DeadLetters(), 0)
	})
}

func TestOutageInAHandlerUsesNoAttempt(t *testing.T) {
	onRoads(t, allRoads, func(t *testing.T, w *world) {
		w.tune = func(c *transport.Config) { c.Consumer.MaxDeliveries = 1 }
		var tries atomic.Int32
		w.open(w.service).on(w.topic, func(msg *message.Message) error {
			if tries.Add(1) <= 3 {
				return failure.Outage(assert.AnError)
			}
			return apply("book")(msg)
		}, w.inbox.Middleware("book")).start()

		w.commit(w.topic, event("1", "k"), event("2", "k"))

		w.awaitEffects("book", "1", "2")
	})
}
