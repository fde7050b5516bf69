package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pgmill/pgmill/internal/failure"
)

// maxCalls bounds the calls in flight, each of which takes a channel.
const maxCalls = 64

var errNoAnswer = errors.New("no answer from the broker, which may be down or blocked by a memory or disk alarm")

// client runs calls on the channels of one connection, which it makes when
// needed. Calls run on goroutines of their own, so that a caller can give up
// without cutting the connection that it shares.
type client struct {
	config Config
	name   string
	slots  chan struct{}
	calls  sync.WaitGroup
	life   context.Context
	end    context.CancelFunc

	mu   sync.Mutex // Guards the fields below, and is held while dialling.
	link *link
	idle []*channel

	gate   sync.RWMutex // Orders new calls against close.
	closed bool
}

func newClient(config Config, name string) *client {
	c := &client{config: config, name: name, slots: make(chan struct{}, maxCalls)}
	c.life, c.end = context.WithCancel(context.Background())
	return c
}

// do runs call within ctx and the publish timeout. After errNoAnswer the call
// may still be running.
func (c *client) do(ctx context.Context, call func(*channel) error) error {
	ctx, cancel := context.WithTimeout(ctx, c.config.PublishTimeout)
	defer cancel()
	if ctx.Err() != nil {
		return unanswered(ctx)
	}
	select {
	case c.slots <- struct{}{}:
	case <-ctx.Done():
		return unanswered(ctx)
	}
	result := make(chan error, 1)
	c.gate.RLock()
	if c.closed {
		<-c.slots
		result <- failure.Outage(failure.ErrClosed)
	} else {
		c.calls.Go(func() {
			defer func() { <-c.slots }()
			err := c.try(ctx, call)
			if replyCode(err) == amqp.NotFound {
				err = c.try(ctx, call) // This declares again what was deleted.
			}
			result <- classify(err)
		})
	}
	c.gate.RUnlock()
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		return unanswered(ctx)
	}
}

func unanswered(ctx context.Context) error {
	return failure.Outage(fmt.Errorf("%w: %w", errNoAnswer, ctx.Err()))
}

func (c *client) try(ctx context.Context, call func(*channel) error) error {
	l, ch, err := c.take(ctx)
	if err != nil {
		return err
	}
	watchdog := time.AfterFunc(c.config.PublishTimeout, l.abort)
	defer watchdog.Stop()
	defer context.AfterFunc(c.life, l.abort)()
	if ch == nil {
		if ch, err = l.channel(); err != nil {
			return err
		}
	}
	if err := call(ch); err != nil {
		l.declared.Clear()
		_ = ch.Close() // It may hold confirms and returns of this call.
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.link == l {
		c.idle = append(c.idle, ch)
	}
	return nil
}

// take returns a live connection, and an idle channel of it if there is one.
func (c *client) take(ctx context.Context) (*link, *channel, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := ctx.Err(); err != nil {
		return nil, nil, err
	}
	if c.link != nil && c.link.conn.IsClosed() {
		c.link.abort()
		c.calls.Go(c.link.collectors.Wait)
		c.link, c.idle = nil, nil
	}
	if c.link == nil {
		l, err := dial(c.life, c.config, c.name)
		if err != nil {
			return nil, nil, err
		}
		c.link = l
	}
	for len(c.idle) > 0 {
		ch := c.idle[len(c.idle)-1]
		if c.idle = c.idle[:len(c.idle)-1]; !ch.IsClosed() {
			return c.link, ch, nil
		}
	}
	return c.link, nil, nil
}

// close gives the calls in flight a moment to finish, and disconnects.
func (c *client) close() {
	c.gate.Lock()
	c.closed = true
	c.gate.Unlock()
	defer c.end()
	deadline := time.AfterFunc(goodbye, c.end)
	defer deadline.Stop()
	c.calls.Wait()

	c.mu.Lock()
	defer c.mu.Unlock()
	if c.link != nil {
		c.link.close()
		c.link, c.idle = nil, nil
	}
}
