package transport

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/consumer"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/pgmq"
	"github.com/pgmill/pgmill/pgmqpubsub"
	"github.com/pgmill/pgmill/transport/internal/aside"
)

// pgmqCarrier is pgmq-queue and pgmq-topics. Either way a service reads one queue.
type pgmqCarrier struct {
	inPostgres
	pool       *pgxpool.Pool
	topics     bool
	publisher  *pgmqpubsub.Publisher
	subscriber pgmqpubsub.SubscriberConfig
	logger     watermill.LoggerAdapter
}

func openPGMQ(_ context.Context, s site) (carrier, error) {
	pool, config, logger := s.pool, s.config, s.logger
	publisherConfig, subscriberConfig := config.pgmq()
	if !publisherConfig.Topics && publisherConfig.Queue == "" && len(publisherConfig.Queues) == 0 && publisherConfig.QueuesFor == nil {
		return nil, failure.Config("pgmq.publisher.queue", "is required on %s, unless service names the queue", PGMQQueue)
	}
	publisher, err := pgmqpubsub.NewPublisher(pool, publisherConfig, logger)
	if err != nil {
		return nil, err
	}
	return &pgmqCarrier{pool: pool, topics: publisherConfig.Topics, publisher: publisher, subscriber: subscriberConfig, logger: logger}, nil
}

// pgmq returns the settings that result from the transport's name, the service's
// and the consumer section. Those meant for the other pgmq transport are dropped.
func (c Config) pgmq() (pgmqpubsub.PublisherConfig, pgmqpubsub.SubscriberConfig) {
	p, s := c.PGMQ.Publisher, c.PGMQ.Subscriber
	if p.Topics = c.name() == PGMQTopics; p.Topics {
		p.Queue, p.Queues, p.QueuesFor = "", nil, nil
	} else {
		s.Bindings = nil
	}
	s.Queue = cmp.Or(s.Queue, p.Queue, c.Service)
	if !p.Topics && len(p.Queues) == 0 && p.QueuesFor == nil {
		p.Queue = cmp.Or(p.Queue, s.Queue)
	}
	s.Concurrency = cmp.Or(s.Concurrency, c.Consumer.Concurrency)
	s.KeyHeader = cmp.Or(s.KeyHeader, c.Consumer.KeyHeader)
	s.Unordered = s.Unordered || c.Consumer.Unordered
	s.MaxDeliveries = cmp.Or(s.MaxDeliveries, c.Consumer.MaxDeliveries)
	s.RetryDelay = cmp.Or(s.RetryDelay, c.Consumer.RetryDelay)
	s.MaxRetryDelay = cmp.Or(s.MaxRetryDelay, c.Consumer.MaxRetryDelay)
	s.Lease = cmp.Or(s.Lease, c.Consumer.Lease)
	s.UnbindAfter = cmp.Or(s.UnbindAfter, c.Consumer.RetireAfter)
	s.CloseTimeout = cmp.Or(s.CloseTimeout, c.Consumer.CloseTimeout)
	return p, s
}

func (r *pgmqCarrier) Publisher() message.Publisher { return r.publisher }
func (r *pgmqCarrier) Close() error                 { return r.publisher.Close() }

// serve binds the service's pgmq queue to its topics, and delivers from it.
func (r *pgmqCarrier) serve(ctx context.Context, service *consumer.Service, deliver consumer.Deliver) (wait func(), err error) {
	config := r.subscriber
	if r.topics {
		config.Bindings = slices.AppendSeq(slices.Clone(config.Bindings), maps.Keys(service.Handlers))
	}
	subscriber, err := pgmqpubsub.NewSubscriber(r.pool, config, r.logger)
	if err != nil {
		return nil, err
	}
	ended := make(chan struct{})
	if err := subscriber.Serve(ctx, service, deliver, func() { close(ended) }); err != nil {
		return nil, errors.Join(err, subscriber.Close())
	}
	return func() {
		defer subscriber.Close()
		<-ended
	}, nil
}

func (r *pgmqCarrier) DeadLetters() Shelf {
	a := pgmqpubsub.NewAdmin(r.pool)
	return pgmqShelf{
		admin: a, queue: r.subscriber.Queue, filter: pgmqpubsub.Filter{Queue: r.subscriber.Queue},
		count: func(m pgmqpubsub.QueueMetrics) int64 { return m.Dead },
		list:  a.DeadLetters, resend: a.ReplayDeadLetters, discard: a.DiscardDeadLetters,
	}
}

func (r *pgmqCarrier) Unrouted() Shelf {
	if !r.topics {
		return aside.Unavailable{}
	}
	a := pgmqpubsub.NewAdmin(r.pool)
	return pgmqShelf{
		admin: a, queue: pgmq.Unrouted.String(),
		count: func(m pgmqpubsub.QueueMetrics) int64 { return m.Ready + m.Delayed },
		list:  a.Unrouted, resend: a.Reroute, discard: a.DiscardUnrouted,
	}
}

// pgmqShelf refers to entries by pgmq's msg_id.
type pgmqShelf struct {
	admin           *pgmqpubsub.Admin
	queue           string
	filter          pgmqpubsub.Filter
	count           func(pgmqpubsub.QueueMetrics) int64
	list            func(context.Context, pgmqpubsub.Filter) ([]pgmqpubsub.Entry, error)
	resend, discard func(context.Context, pgmqpubsub.Filter) (int64, error)
}

// unlessMissing makes a queue that was never created an empty one.
func unlessMissing(err error) error {
	if err == nil || errors.Is(err, pgmqpubsub.ErrQueueMissing) {
		return nil
	}
	return fmt.Errorf("transport: %w", err)
}

func (s pgmqShelf) Count(ctx context.Context) (int, error) {
	metrics, err := s.admin.Metrics(ctx, s.queue)
	if len(metrics) == 0 {
		return 0, unlessMissing(err)
	}
	return int(s.count(metrics[0])), nil
}

func (s pgmqShelf) List(ctx context.Context, limit int) ([]Entry, error) {
	if s.filter.Limit = limit; limit <= 0 {
		return nil, nil
	}
	found, err := s.list(ctx, s.filter)
	entries := make([]Entry, len(found))
	for i, e := range found {
		entries[i] = Entry{
			Ref: strconv.FormatInt(e.ID, 10), MessageID: e.Message.UUID, Topic: e.Topic, Reason: e.Reason,
			Attempts: e.Attempts, At: e.At, Metadata: e.Message.Metadata, Payload: e.Message.Payload,
		}
	}
	return entries, unlessMissing(err)
}

func (s pgmqShelf) Resend(ctx context.Context, chosen Selection) (int, error) {
	return s.change(ctx, chosen, s.resend)
}

func (s pgmqShelf) Discard(ctx context.Context, chosen Selection) (int, error) {
	return s.change(ctx, chosen, s.discard)
}

func (s pgmqShelf) change(ctx context.Context, chosen Selection, apply func(context.Context, pgmqpubsub.Filter) (int64, error)) (int, error) {
	ids, some, err := chosen.Numbers()
	if !some {
		return 0, err
	}
	s.filter.IDs = ids
	n, err := apply(ctx, s.filter)
	return int(n), unlessMissing(err)
}
