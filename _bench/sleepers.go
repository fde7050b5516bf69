package main

import (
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
