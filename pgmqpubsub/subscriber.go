package pgmqpubsub

import (
	"context"
	"fmt"
	"sync"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/consumer"
	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/pgmq"
	"github.com/pgmill/pgmill/internal/sidepool"
)

// Subscriber is a Watermill subscriber on pgmq. It is safe for concurrent use.
type Subscriber struct {
	pool     *pgxpool.Pool
	side     *sidepool.Pool
	config   SubscriberConfig
	logger   watermill.LoggerAdapter
	patterns []string

	closing context.Context
	stop    context.CancelFunc
	users   sync.WaitGroup // Subscriptions and calls in progress.
	release sync.Once
	// sweeper holds a value while a subscription sweeps, which one does for all.
	sweeper chan struct{}

	mu     sync.Mutex     // Guards topics, and orders stop against users.Add.
	topics map[string]int // Open subscriptions.
}

var (
	_ message.Subscriber           = (*Subscriber)(nil)
	_ message.SubscribeInitializer = (*Subscriber)(nil)
)

// NewSubscriber returns a subscriber on pool's database, after checking that
// pgmq is there. The logger may be nil.
func NewSubscriber(pool *pgxpool.Pool, config SubscriberConfig, logger watermill.LoggerAdapter) (*Subscriber, error) {
	patterns, err := config.prepare()
	if err != nil {
		return nil, err
	}
	side, _, err := open(pool, config.DisableStartupCheck)
	if err != nil {
		return nil, err
	}
	s := &Subscriber{pool: pool, side: side, config: config, logger: orNop(logger), patterns: patterns, topics: map[string]int{}, sweeper: make(chan struct{}, 1)}
	s.closing, s.stop = context.WithCancel(context.Background())
	return s, nil
}

// Topic returns the topic that a delivered message was published to. It tells
// messages apart in a queue that mixes topics, and is empty if another
// producer's message has no name header.
func Topic(msg *message.Message) string { return delivery.OriginOf(msg.Context()).Topic }

// SubscribeInitialize creates the topic's queue and binds it, so that messages
// are kept from now on.
func (s *Subscriber) SubscribeInitialize(topic string) error {
	ctx, leave, err := s.enter(context.Background(), topic, false)
	if err != nil {
		return err
	}
	defer leave()
	_, err = s.newSubscription(ctx, topic, nil)
	return err
}

// Subscribe delivers the topic's messages until ctx ends or the subscriber is
// closed. Then running handlers get CloseTimeout to finish, and the channel is
// closed.
//
// A message's context has the values of ctx. It is cancelled after the ack or
// nack, when the lease is lost, and when CloseTimeout runs out.
func (s *Subscriber) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	out := make(chan *message.Message)
	err := s.start(ctx, topic, nil, func() { close(out) }, func(turn consumer.Turn, one []*consumer.Delivery) {
		one[0].Err = turn.Offer(out, one[0].Message)
	})
	if err != nil {
		return nil, err
	}
	return out, nil
}

// Serve is how package transport reads a service's queue, which is the
// subscriber's Queue. It calls ended when ctx has ended and all is settled.
func (s *Subscriber) Serve(ctx context.Context, service *consumer.Service, deliver consumer.Deliver, ended func()) error {
	return s.start(ctx, s.config.Queue, service, ended, deliver)
}

func (s *Subscriber) start(ctx context.Context, topic string, service *consumer.Service, ended func(), deliver consumer.Deliver) error {
	ctx, leave, err := s.enter(ctx, topic, true)
	if err != nil {
		return err
	}
	sub, err := s.newSubscription(ctx, topic, service)
	if err != nil {
		leave()
		return err
	}
	go func() {
		defer leave()
		defer ended()
		sub.run(ctx, deliver)
	}()
	return nil
}

// ConsumeOnce passes one batch of the topic's ready messages to handle, without
// waiting for any, and returns how many it passed. An error from handle is a
// nack. All results are recorded by the time it returns. It is meant for tests.
func (s *Subscriber) ConsumeOnce(ctx context.Context, topic string, handle message.NoPublishHandlerFunc) (int, error) {
	ctx, leave, err := s.enter(ctx, topic, false)
	if err != nil {
		return 0, err
	}
	defer leave()
	sub, err := s.newSubscription(ctx, topic, nil)
	if err != nil {
		return 0, err
	}
	return sub.once(ctx, handle)
}

// enter registers a user of the subscriber, whose context ends on Close.
func (s *Subscriber) enter(ctx context.Context, topic string, subscribes bool) (_ context.Context, leave func(), err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closing.Err() != nil {
		return nil, nil, failure.ErrClosed
	}
	if subscribes {
		if s.config.Queue != "" && len(s.topics) > 0 && s.topics[topic] == 0 {
			return nil, nil, fmt.Errorf("subscribe to %.80q: %w", topic, failure.Config("Queue",
				"%q is already read for another topic, and the two would take each other's messages; subscribe once and use an inboxmiddleware.Receiver, or use ConsumerGroup", s.config.Queue))
		}
		s.topics[topic]++
	}
	s.users.Add(1)
	ctx, cancel := context.WithCancel(ctx)
	unlink := context.AfterFunc(s.closing, cancel)
	return ctx, func() {
		unlink()
		cancel()
		s.mu.Lock()
		defer s.mu.Unlock()
		if subscribes {
			if s.topics[topic]--; s.topics[topic] == 0 {
				delete(s.topics, topic)
			}
		}
		s.users.Done()
	}, nil
}

// source returns the queue to read for a topic, and the patterns to bind it to.
func (s *Subscriber) source(topic string) (pgmq.Queue, []string, error) {
	switch {
	case s.config.Queue != "":
		q, err := pgmq.ParseQueue("Queue", s.config.Queue)
		return q, s.patterns, err
	case s.config.ConsumerGroup != "":
		pattern, err := pgmq.Pattern("topic", topic)
		return pgmq.GroupQueue(s.config.ConsumerGroup, topic), []string{pattern}, err
	}
	return pgmq.TopicQueue(topic), nil, nil
}

// Close hands prefetched messages back at once, gives running handlers
// CloseTimeout to finish, records their acks, and closes the channels. It
// leaves the pool open, and may be called more than once.
func (s *Subscriber) Close() error {
	s.mu.Lock()
	s.stop()
	s.mu.Unlock()
	s.users.Wait()
	s.release.Do(s.side.Close)
	return nil
}
