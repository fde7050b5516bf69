package amqproad

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/telemetry"
	"github.com/pgmill/pgmill/internal/wire"
	"github.com/pgmill/pgmill/transport/internal/dispatch"
)

const (
	// inspectEvery is how often a session asks whether it should start afresh.
	inspectEvery = 250 * time.Millisecond
	// growth is the factor by which a prefetch window that is stuck widens.
	growth = 8
	// narrowAfter is how long a widened window outlasts the last retry.
	narrowAfter = time.Minute
)

var errCancelled = errors.New("the broker ended the subscription; the queue may have been deleted")

// consumer reads a service's queues. The broker delivers each to a single active
// consumer, so order holds across replicas.
//
// Messages are never rejected and consumers never cancelled, since both let a
// later message overtake. The only way back to the queue is to close the
// channel, which returns everything unacknowledged to its place. That also
// restarts the broker's consumer timeout and lets the prefetch window change.
type consumer struct {
	*Road
	topics     []string
	dispatcher *dispatch.Dispatcher
	window     int
}

func newConsumer(r *Road, topics []string, handle dispatch.Handler) *consumer {
	place := telemetry.At(system, r.topology.service)
	return &consumer{Road: r, topics: topics, window: r.config.Prefetch, dispatcher: dispatch.New(r.consumer, handle, place, r.logger)}
}

// session is a consumer's time on one channel.
type session struct {
	*consumer
	ch         *channel
	deliveries []<-chan amqp.Delivery

	mu      sync.Mutex // Guards fetched.
	fetched map[int64]time.Time
}

func (c *consumer) connect(ctx context.Context) (*session, error) {
	l, err := dial(ctx, c.config, c.topology.service+" consumer")
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, c.config.PublishTimeout)
	defer cancel()
	defer context.AfterFunc(ctx, l.abort)()
	s := &session{consumer: c, fetched: map[int64]time.Time{}}
	if err := s.subscribe(l); err != nil {
		l.close()
		return nil, fmt.Errorf("pgmill: subscribe over AMQP: %w", classify(err))
	}
	return s, nil
}

func (s *session) subscribe(l *link) (err error) {
	if s.ch, err = l.channel(); err != nil {
		return err
	}
	if err := s.ch.Qos(s.window, 0, false); err != nil {
		return err
	}
	queues := map[string]bool{}
	for _, topic := range s.topics {
		if err := s.topology.subscribe(s.ch, topic); err != nil {
			return err
		}
		queues[s.topology.queueOf(topic)] = true
	}
	// A missing right to do this should show now, not at the first dead letter.
	if err := s.topology.declareShelf(s.ch, s.topology.errorQueue()); err != nil {
		return err
	}
	for queue := range queues {
		deliveries, err := s.ch.Consume(queue, "", false, false, false, false, nil)
		if err != nil {
			return err
		}
		s.deliveries = append(s.deliveries, deliveries)
	}
	return nil
}

// run serves one session after another until ctx ends. s is the first, or nil.
func (c *consumer) run(ctx context.Context, s *session) {
	outage := retry.Outage{Logger: c.logger, What: "consume from the broker"}
	for ; s != nil || ctx.Err() == nil; s = nil {
		var err error
		if s == nil {
			s, err = c.connect(ctx)
		}
		if err == nil {
			outage.Over()
			err = s.serve(ctx)
		}
		if err != nil {
			outage.Wait(ctx, err)
		}
	}
}

// serve dispatches until ctx ends, the channel is lost, or a fresh one is due.
func (s *session) serve(ctx context.Context) error {
	active, lose := context.WithCancelCause(context.WithoutCancel(ctx))
	defer lose(nil)
	work := s.dispatcher.Start(ctx, active, s)
	var readers sync.WaitGroup
	for _, deliveries := range s.deliveries {
		readers.Go(func() {
			for d := range deliveries {
				work.Push(s.item(&d))
			}
			lose(s.ch.cause(errCancelled))
		})
	}
	err := s.watch(ctx, active, work)
	work.Stop()
	// Closing the channel first has the broker apply the acknowledgements.
	deadline := time.AfterFunc(goodbye, s.ch.link.abort)
	defer deadline.Stop()
	_ = s.ch.Close()
	s.ch.link.close()
	readers.Wait()
	return err
}

func (s *session) item(d *amqp.Delivery) *dispatch.Item {
	e := decode(d)
	tag := int64(d.DeliveryTag)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.fetched[tag] = time.Now()
	msg := &message.Message{UUID: e.MessageID, Metadata: e.Metadata, Payload: e.Payload}
	return &dispatch.Item{Topic: e.Topic, Message: msg, Tag: tag, Edition: e.Ref}
}

func (s *session) watch(ctx, active context.Context, work *dispatch.Session) error {
	ticker := time.NewTicker(inspectEvery)
	defer ticker.Stop()
	retried := time.Now()
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-active.Done():
			return context.Cause(active)
		case <-ticker.C:
		}
		load := work.Load()
		if load.Retrying > 0 {
			retried = time.Now()
		}
		switch wider := s.widened(load); {
		case wider > s.window:
			s.window = wider
			return nil
		case s.window > s.config.Prefetch && time.Since(retried) > narrowAfter && load.Held > 0:
			s.window = s.config.Prefetch
			return nil
		case s.holdsSince(time.Now().Add(-s.config.ConsumerTimeout / 2)):
			return nil
		}
	}
}

// widened returns a wider window if this one is full of messages that wait
// behind failing keys and memory allows it, and otherwise 0.
func (s *session) widened(load dispatch.Load) int {
	if load.Working > 0 || load.Resting || load.Retrying == 0 || load.Held < s.window {
		return 0
	}
	affordable := dispatch.MaxHeldBytes / max(load.Bytes/load.Held, 1)
	if affordable < 2*s.window {
		return 0
	}
	return min(s.window*growth, affordable, dispatch.MaxHeld)
}

func (s *session) holdsSince(t time.Time) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, at := range s.fetched {
		if at.Before(t) {
			return true
		}
	}
	return false
}

// Done implements dispatch.Settler.
func (s *session) Done(it *dispatch.Item) {
	s.mu.Lock()
	delete(s.fetched, it.Tag)
	s.mu.Unlock()
	// This fails only on a lost channel, whose messages come again.
	_ = s.ch.Ack(uint64(it.Tag), false)
}

// Bury implements dispatch.Settler.
func (s *session) Bury(ctx context.Context, it *dispatch.Item, attempts int, reason error) error {
	letter := shelve(encode(wire.ID(it.Message), it.Message.Metadata, it.Message.Payload), it.Topic)
	letter.Headers[headerReason] = failure.Text(reason)
	letter.Headers[headerAttempts] = strconv.Itoa(attempts)
	return s.publisher.client.do(ctx, func(ch *channel) error { return s.topology.keep(ch, s.topology.errorQueue(), letter) })
}
