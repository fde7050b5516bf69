package transporttest

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/transport"
)

func orderPerKeyHoldsAcrossTopicsRetriesAndReplicas(t *testing.T, w *World) {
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
				batch = append(batch, Event(fmt.Sprintf("%d/%d", key, n), strconv.Itoa(key)))
			}
			w.Commit([]string{w.Topic, w.Other}[n%2], batch...)
		}
	}
	await := func(n int) {
		testenv.Eventually(t, "messages to be handled", func() bool {
			mu.Lock()
			defer mu.Unlock()
			return handled >= n
		})
	}
	first := w.Open(w.Service).On(w.Topic, handle).On(w.Other, handle).Start()
	w.Open(w.Service).On(w.Topic, handle).On(w.Other, handle).Start()

	publish(0, perKey*2/3)
	await(keys * perKey / 3)
	first.Stop()
	publish(perKey*2/3, perKey)

	await(keys * perKey)
}

func failingHandlerIsRetriedAndHoldsBackOnlyItsKey(t *testing.T, w *World) {
	w.Tune = func(c *transport.Config) {
		c.Consumer = transport.ConsumerConfig{MaxDeliveries: 1e6, RetryDelay: 20 * time.Millisecond, MaxRetryDelay: 50 * time.Millisecond}
	}
	var mended atomic.Bool
	var failures atomic.Int32
	w.Open(w.Service).On(w.Topic, func(msg *message.Message) error {
		if err := Apply("book")(msg); err != nil || msg.UUID != "a1" || mended.Load() {
			return err
		}
		failures.Add(1)
		return assert.AnError
	}, w.Inbox.Middleware("book")).Start()

	w.Commit(w.Topic, Event("a1", "a"), Event("a2", "a"), Event("b1", "b"))
	w.AwaitEffects("book", "b1")
	testenv.Eventually(t, "a retry", func() bool { return failures.Load() > 1 })
	mended.Store(true)

	w.AwaitEffects("book", "b1", "a1", "a2")
}

func everyReplicaWorksAtOnce(t *testing.T, w *World) {
	const replicas = 3
	w.Tune = func(c *transport.Config) { c.Consumer.Concurrency = 1 }
	entered, release := make(chan int, replicas), make(chan struct{})
	defer close(release)
	for n := range replicas {
		w.Open(w.Service).On(w.Topic, func(*message.Message) error {
			entered <- n
			<-release
			return nil
		}).Start()
	}
	w.Commit(w.Topic, Series(replicas, 0, replicas)...)
	assert.ElementsMatch(t, []int{0, 1, 2}, []int{Receive(t, entered), Receive(t, entered), Receive(t, entered)})
}

func orderPerKeyHoldsThroughKills(_ *testing.T, w *World) {
	const rounds, each = 3, 200
	survivor := w.startProcess(100)
	for round := range rounds {
		victim := survivor
		survivor = w.startProcess(100)
		w.Commit(w.Topic, Series(4, round*each, (round+1)*each)...)
		w.Await(`select count(*) > $1 from effects`, round*each)
		victim.Kill()
	}
	w.AwaitSeries("book", Series(4, 0, rounds*each))
}

func otherKeysPassADeepBacklog(t *testing.T, w *World) {
	w.Tune = func(c *transport.Config) { c.Consumer.RetryDelay = time.Hour }
	got := make(chan *message.Message, 8)
	r := w.Open(w.Service).On(w.Topic, func(msg *message.Message) error {
		if got <- msg; msg.UUID == "0/0" {
			return assert.AnError
		}
		return nil
	}).Consume()

	for part := range slices.Chunk(Series(1, 0, deepBacklog), 1000) {
		require.NoError(t, r.Publisher().Publish(w.Topic, part...))
	}
	require.NoError(t, r.Publisher().Publish(w.Topic, Event("free", "other")))
	assert.Equal(t, "0/0", Receive(t, got).UUID)
	assert.Equal(t, "free", Receive(t, got).UUID)
}
