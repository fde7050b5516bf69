package pgmqpubsub

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgerrcode"

	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/feed"
	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/pgmq"
	"github.com/pgmill/pgmill/internal/prune"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/telemetry"
)

// horizon is how much work is claimed ahead for each handler.
const horizon = 25 * time.Millisecond

// subscription reads one queue.
type subscription struct {
	*Subscriber
	logger   watermill.LoggerAdapter
	queue    pgmq.Queue
	patterns []string
	// topic is set when every message in the queue has it.
	topic  string
	sql    pgmq.Consumer
	place  *telemetry.Place
	feed   *feed.Feed[claim]
	outage retry.Outage // Of something that handlers need.
}

// newSubscription sets up the topic's queue and bindings.
func (s *Subscriber) newSubscription(ctx context.Context, topic string) (*subscription, error) {
	q, patterns, err := s.source(topic)
	if err != nil {
		return nil, err
	}
	sub := &subscription{
		Subscriber: s, queue: q, patterns: patterns, place: telemetry.At(system, q.String()),
		logger: s.logger.With(watermill.LogFields{"queue": q.String()}),
	}
	if s.config.Queue == "" && s.config.ConsumerGroup == "" {
		sub.topic = topic
	}
	shape, err := sub.setUp(ctx)
	if err != nil {
		return nil, err
	}
	key := s.config.KeyHeader
	if s.config.Unordered {
		key = ""
	}
	sub.sql = q.Consumer(shape, key, !s.config.DeleteOnAck)
	sub.outage = retry.Outage{Logger: sub.logger, What: "handle messages"}
	sub.feed = feed.New(feed.Config[claim]{
		DB: s.side, Table: sub.sql.Table, Load: sub.load, Settle: sub.settle, Repair: sub.repair,
		Fields:  func(c *claim, dest []any) []any { return c.stored.Fields(dest) },
		Workers: s.config.Concurrency, MaxRows: s.config.Prefetch, MaxBytes: s.config.PrefetchBytes,
		Horizon: horizon, Lease: s.config.Lease, CloseTimeout: s.config.CloseTimeout, Logger: sub.logger,
	})
	return sub, nil
}

func (s *subscription) setUp(ctx context.Context) (pgmq.Shape, error) {
	shape, err := ensure(ctx, s.side, s.queue, !s.config.DisableQueueCreation)
	if err == nil && len(s.patterns) > 0 {
		if _, err = s.queue.Bind(ctx, s.side, s.patterns, 0); err != nil {
			err = fmt.Errorf("pgmqpubsub: bind queue %q: %w", s.queue, err)
		}
	}
	return shape, err
}

// repair makes a dropped queue again.
func (s *subscription) repair(ctx context.Context, cause error) {
	if pgerr.Code(cause) == pgerrcode.UndefinedTable {
		// If this fails the feed fails again, and logs that.
		_, _ = s.setUp(ctx)
	}
}

// run delivers into out until ctx ends and everything is settled.
func (s *subscription) run(ctx context.Context, out chan<- *message.Message) {
	var chores sync.WaitGroup
	defer chores.Wait()
	if s.config.Queue != "" && len(s.patterns) > 0 {
		chores.Go(func() { s.keepBindings(ctx) })
	}
	if age := s.config.ArchiveRetention; age > 0 {
		chores.Go(func() {
			prune.Loop(ctx, age, s.logger, func(ctx context.Context) (int64, error) { return s.queue.Prune(ctx, s.side, age) })
		})
	}
	waker := s.newWaker()
	defer waker.Close()
	s.feed.Run(ctx, waker, 1, func(w *feed.Work[claim]) {
		s.handle(w, func(msg *message.Message) error { return offer(w, out, msg) })
	})
}

// errNotHandled means that a message goes back with no attempt used.
var errNotHandled = errors.New("not handled")

// offer passes msg to the reader of out, and returns the reason if it is nacked.
func offer(w *feed.Work[claim], out chan<- *message.Message, msg *message.Message) error {
	// The reader may replace the message's context.
	ctx := msg.Context()
	select {
	case out <- msg:
	default:
		select {
		case out <- msg:
		case <-w.Stopping:
			return errNotHandled
		case <-ctx.Done():
			return errNotHandled
		}
	}
	select {
	case <-msg.Acked():
		return nil
	case <-msg.Nacked():
		return delivery.Reason(ctx)
	case <-w.Abandoned:
		return errNotHandled
	}
}

func (s *subscription) once(ctx context.Context, handle message.NoPublishHandlerFunc) (int, error) {
	var handled atomic.Int64
	err := s.feed.Once(ctx, 1, func(w *feed.Work[claim]) {
		s.handle(w, func(msg *message.Message) error {
			handled.Add(1)
			return handle(msg)
		})
	})
	if err != nil {
		err = fmt.Errorf("pgmqpubsub: consume queue %q: %w", s.queue, err)
	}
	return int(handled.Load()), err
}

// keepBindings renews this instance's bindings, and removes the exact names that
// no instance has renewed for UnbindAfter.
func (s *subscription) keepBindings(ctx context.Context) {
	outage := retry.Outage{Logger: s.logger, What: "renew bindings"}
	interval := s.config.UnbindAfter / 4
	// After an outage every binding looks abandoned. The other instances get two
	// rounds to renew theirs before this one removes any.
	for rounds, last := 1, time.Now(); retry.Sleep(ctx, interval); last = time.Now() {
		var unbindAfter time.Duration
		if time.Since(last) > 2*interval {
			rounds = 0
		} else if rounds >= 2 {
			unbindAfter = s.config.UnbindAfter
		}
		unbound, err := s.queue.Bind(ctx, s.side, s.patterns, unbindAfter)
		if rounds++; err == nil {
			outage.Over()
			if len(unbound) > 0 {
				s.logger.Info("Unbound names that no instance handles", watermill.LogFields{"names": unbound})
			}
		} else if rounds = 0; ctx.Err() == nil {
			outage.Failed(err)
		}
	}
}
