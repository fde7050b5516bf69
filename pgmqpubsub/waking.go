package pgmqpubsub

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/feed"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/wake"
)

type waker interface {
	feed.Waker
	Close()
}

func (s *subscription) newWaker() waker {
	switch {
	case s.config.PollInterval > 0:
		return startPoller(func(ctx context.Context, _ wake.Position) { retry.Sleep(ctx, s.config.PollInterval) }, func() {})
	case s.config.LongPollTimeout > 0:
		l := &longPoll{subscription: s, outage: retry.Outage{Logger: s.logger, What: "long-poll"}}
		return startPoller(l.wait, l.disconnect)
	}
	return s.consumer.Watch(s.pool)
}

// poller is a waker that waits in a way of its own each time it is armed.
type poller struct {
	armed   chan wake.Position
	signals chan struct{}
	stop    context.CancelFunc
	done    chan struct{}
}

func startPoller(wait func(context.Context, wake.Position), cleanUp func()) *poller {
	ctx, stop := context.WithCancel(context.Background())
	p := &poller{armed: make(chan wake.Position, 1), signals: make(chan struct{}), stop: stop, done: make(chan struct{})}
	go func() {
		defer close(p.done)
		defer cleanUp()
		for ctx.Err() == nil {
			select {
			case at := <-p.armed:
				wait(ctx, at)
				select {
				case p.signals <- struct{}{}:
				case <-ctx.Done():
				}
			case <-ctx.Done():
			}
		}
	}()
	return p
}

// Arm replaces a position that has not been waited on yet. It has one caller.
func (p *poller) Arm(at wake.Position) {
	select {
	case <-p.armed:
	default:
	}
	p.armed <- at
}

func (p *poller) Signals() <-chan struct{} { return p.signals }

// Hints reports false: a poller's signal says nothing of what may follow.
func (p *poller) Hints() bool { return false }

func (p *poller) Close() {
	p.stop()
	<-p.done
}

// longPoll waits with pgmq.read_with_poll on a connection of its own.
type longPoll struct {
	*subscription
	outage retry.Outage
	conn   *pgx.Conn
	hangUp func()
}

func (l *longPoll) wait(ctx context.Context, at wake.Position) {
	began := time.Now()
	// Rows that wait behind their key are readable, and would end the poll at once.
	if at.Empty {
		if err := l.poll(ctx); err != nil {
			l.disconnect()
			l.outage.Wait(ctx, err)
			return
		}
		l.outage.Over()
	}
	retry.Sleep(ctx, l.config.LongPollInterval-time.Since(began))
}

func (l *longPoll) poll(ctx context.Context) (err error) {
	if l.conn == nil {
		connecting, cancel := context.WithTimeout(ctx, sidepool.Timeout)
		defer cancel()
		if l.conn, l.hangUp, err = l.side.Dedicated(connecting); err != nil {
			return err
		}
	}
	return l.queue.LongPoll(ctx, l.conn, l.config.LongPollTimeout, l.config.LongPollInterval)
}

func (l *longPoll) disconnect() {
	if l.conn != nil {
		l.hangUp()
		l.conn = nil
	}
}
