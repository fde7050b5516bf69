package main

import (
	"encoding/hex"
	"fmt"
	"math/rand/v2"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

// shape is what the messages and the network are like.
type shape struct {
	body  int
	keys  int
	delay time.Duration
}

// workload is n messages, numbered in their ids.
type workload struct {
	shape
	n      int
	bodies [][]byte
}

func newWorkload(n int, sh shape) workload {
	w := workload{shape: sh, n: n}
	random := rand.NewChaCha8([32]byte{})
	for range max(min(256, (16<<20)/sh.body), 1) {
		w.bodies = append(w.bodies, jsonBody(random, sh.body))
	}
	return w
}

// jsonBody is an object of random strings and numbers, of exactly the given size.
func jsonBody(random *rand.ChaCha8, size int) []byte {
	text := func(n int) string {
		raw := make([]byte, n/2+1)
		_, _ = random.Read(raw) // It cannot fail.
		return hex.EncodeToString(raw)[:n]
	}
	body := []byte("{")
	for field := 0; size-len(body) > 80; field++ {
		body = fmt.Appendf(body, `"name%d":"%s","amount%[1]d":%[3]d,`, field, text(20), random.Uint64()%100_000)
	}
	return fmt.Appendf(body, `"note":"%s"}`, text(max(size-len(body)-len(`"note":""}`), 0)))
}

const idPrefix = "01990000-0000-7000-8000-"

func messageID(i int) string { return fmt.Sprintf("%s%012d", idPrefix, i) }

func (w workload) key(i int) string {
	if w.keys == 0 {
		return ""
	}
	return "order-" + strconv.Itoa(i%w.keys)
}

func (w workload) message(i int) *message.Message {
	msg := message.NewMessage(messageID(i), w.bodies[i%len(w.bodies)])
	msg.Metadata = message.Metadata{
		"messageId": msg.UUID, "name": topic, "version": "1", "contentType": "application/json",
		"occurredAt": "2027-01-02T12:00:00.0000000+00:00", "aggregateType": "Order", "aggregateId": w.key(i),
	}
	return msg
}

func (w workload) messages(from, to int) []*message.Message {
	msgs := make([]*message.Message, 0, to-from)
	for i := from; i < to; i++ {
		msgs = append(msgs, w.message(i))
	}
	return msgs
}

// inBatches passes n messages to store, in order.
func (t *trial) inBatches(n int, store func(msgs []*message.Message) error) {
	size := max(min(1000, (8<<20)/t.body), 1)
	for from := 0; from < n; from += size {
		t.check(store(t.messages(from, min(from+size, n))))
	}
	// As autovacuum would, so that no peer works from stale statistics.
	t.exec(`analyze`)
}

func number(id string) int {
	i, _ := strconv.Atoi(id[len(idPrefix):])
	return i
}

// tally fails a trial in which a message is doubled or out of order, and never
// finishes if one is lost.
type tally struct {
	t    *trial
	seen []atomic.Bool
	left atomic.Int64
	// ordered says that each key's messages were stored in order of their numbers.
	ordered bool
	// begun is closed by the first message, and done by the last.
	begun, done chan struct{}
}

func (t *trial) tally(ordered bool) *tally {
	c := &tally{t: t, seen: make([]atomic.Bool, t.n), ordered: ordered && t.keys > 0, begun: make(chan struct{}), done: make(chan struct{})}
	c.left.Store(int64(t.n))
	return c
}

func (c *tally) add(id string) {
	i := number(id)
	if previous := i - c.t.keys; c.ordered && previous >= 0 && !c.seen[previous].Load() {
		c.t.fail(fmt.Errorf("message %d overtook message %d", i, previous))
	}
	if c.seen[i].Swap(true) {
		c.t.fail(fmt.Errorf("message %d came twice", i))
		return
	}
	left := c.left.Add(-1)
	if left == int64(c.t.n-1) {
		close(c.begun)
	}
	if left == 0 {
		close(c.done)
	}
}

func (c *tally) handle(msg *message.Message) error {
	c.add(msg.UUID)
	return nil
}

func (c *tally) wait() { c.t.await(c.done) }
