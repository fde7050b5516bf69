package main

import (
	"context"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

const (
	sleepers = 64
	nap      = 2 * time.Millisecond
)

func napping(c *tally) message.NoPublishHandlerFunc {
	return func(msg *message.Message) error {
		time.Sleep(nap)
		return c.handle(msg)
	}
}

func slowHandler(t *trial) {
	t.fillPgmq(t.n, nil)
	c := t.tally(true)
	t.consume(c, napping(c), nil, t.pgmqSubscriber(t.pool(1), sleepers))
}

func idealSleepers(t *trial) {
	t.timed(func() {
		t.spread(sleepers, t.n, func(int) error {
			time.Sleep(nap)
			return nil
		})
	})
}

// routedSleepers is the most that any subscriber could reach: the router, fed from memory.
func routedSleepers(t *trial) {
	c, sub := t.tally(false), fromMemory{t, t.messages(0, t.n)}
	t.timed(func() {
		t.route(napping(c), nil, sub)
		c.wait()
	})
}

type fromMemory struct {
	t    *trial
	msgs []*message.Message
}

func (m fromMemory) Subscribe(ctx context.Context, _ string) (<-chan *message.Message, error) {
	out := make(chan *message.Message)
	go func() {
		defer close(out)
		m.t.spread(sleepers, len(m.msgs), func(i int) error {
			out <- m.msgs[i]
			<-m.msgs[i].Acked()
			return nil
		})
		<-ctx.Done()
	}()
	return out, nil
}

func (fromMemory) Close() error { return nil }
