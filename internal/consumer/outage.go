package consumer

import (
	"context"
	"sync"
	"time"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/feed"
	"github.com/pgmill/pgmill/internal/retry"
)

const (
	pingTimeout = 3 * time.Second
	// maxBrokerWait bounds the wait of a message that failed while the broker was down.
	maxBrokerWait = 30 * time.Second
)

// fail sets the outcome of a message whose handler failed. trouble is that of
// pgmill's own database.
func (c *Consumer) fail(w *feed.Work[claim], j *job, err, trouble error) {
	cl := &j.Value
	j.Outcome, cl.failure = feed.Failed, err
	if trouble != nil {
		// Otherwise the worker would race through the backlog, failing every message.
		cl.outage, w.Pause = true, c.outage.Failed(trouble)
	} else if down := c.broker.down(w.Context, c.Service); down != nil {
		// The queue is in Postgres, so other messages can go on. Only this one backs off.
		cl.outage = true
		c.outage.Failed(down)
		if _, set := failure.Wait(err); !set {
			cl.failure = failure.RetryAfter(err, retry.Delay(int(j.Claims), c.Retry.Delay, min(c.Retry.MaxDelay, maxBrokerWait)))
		}
	} else if failure.IsUnhandled(err) {
		c.outage.Failed(err)
	}
}

// broker is what is known of the transport's own server.
type broker struct {
	mu    sync.Mutex // Guards the fields below, and is held during a ping.
	err   error
	until time.Time
}

// down returns why the server does not answer, or nil. Asking a silent one holds
// up a worker, so that answer stands for a few times as long as it took.
func (b *broker) down(ctx context.Context, s *Service) error {
	if s == nil || s.Ping == nil {
		return nil
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if asked := time.Now(); b.err == nil || asked.After(b.until) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), pingTimeout)
		defer cancel()
		b.err = s.Ping(ctx)
		b.until = asked.Add(4 * time.Since(asked))
	}
	return b.err
}
