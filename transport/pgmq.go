package transport

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/consumer"
	"github.com/pgmill/pgmill/internal/entries"
	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/pgmq"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/pgmqpubsub"
)

// pgmqCarrier is pgmq-queue and pgmq-topics. Either way a service reads one queue,
// which is bound to its topics. They differ in that pgmq-queue can be told to
// send to named queues instead.
type pgmqCarrier struct {
	inPostgres
	pool         *pgxpool.Pool
	logger       watermill.LoggerAdapter
	publisher    *pgmqpubsub.Publisher
	expectReader func()

	sending    pgmqpubsub.PublisherConfig
	subscriber pgmqpubsub.SubscriberConfig
}

func openPGMQ(_ context.Context, s site) (_ carrier, err error) {
	r := &pgmqCarrier{pool: s.pool, logger: s.logger}
	r.sending, r.subscriber = s.config.pgmq()
	if r.publisher, err = pgmqpubsub.NewPublisher(s.pool, r.sending, s.logger); err != nil {
		return nil, err
	}
	// The service's queue may have readers that never bind it.
	var home string
	if s.config.name() == PGMQQueue {
		home = r.subscriber.Queue
	}
	if r.expectReader, err = r.publisher.ForService(s.config.Service, home); err != nil {
		return nil, errors.Join(err, r.publisher.Close())
	}
	return r, nil
}

// pgmq returns the settings that result from the transport's name, the service's
// and the consumer section. Those meant for the other pgmq transport are dropped.
func (c Config) pgmq() (pgmqpubsub.PublisherConfig, pgmqpubsub.SubscriberConfig) {
	p, s := c.PGMQ.Publisher, c.PGMQ.Subscriber
	if c.name() == PGMQTopics {
		p.Queue, p.Queues, p.QueuesFor = "", nil, nil
	} else {
		s.Bindings = nil
	}
	p.Topics = p.Queue == "" && len(p.Queues) == 0 && p.QueuesFor == nil
	s.Queue = cmp.Or(s.Queue, p.Queue, c.Service)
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

// expectHandlers says that the service will consume. On pgmq-queue its handlers
// then get what it publishes before they first run, whoever else is subscribed.
func (t *Transport) expectHandlers() {
	if onPGMQ, ok := t.carrier.(*pgmqCarrier); ok {
		onPGMQ.expectReader()
	}
}

// check fails if the service cannot read its queue, or that is another's. It also
// records where the service publishes, for the doctor.
func (r *pgmqCarrier) check(ctx context.Context, db *sidepool.Pool, service string) error {
	q, err := pgmq.ParseQueue("pgmq.subscriber.queue", r.subscriber.Queue)
	if err != nil {
		return err
	}
	create := !r.subscriber.DisableQueueCreation
	if _, err := q.Ensure(ctx, db, pgmq.Reading, create); err != nil {
		return err
	}
	wants := pgmq.Subscription{Queue: q, Service: service, FormerService: r.subscriber.FormerService}
	if err := wants.Check(ctx, db); err != nil || r.sending.QueuesFor != nil {
		return err
	}
	publication := pgmq.Publication{Service: service, Queues: r.sending.Queues}
	if r.sending.Queue != "" {
		publication.Queues = []string{r.sending.Queue}
	}
	return publication.Note(ctx, db, create)
}

// checkUnrouted fails if the role cannot keep unrouted messages. The first event
// that nobody handles would otherwise hold its key in the outbox.
func (r *pgmqCarrier) checkUnrouted(db *sidepool.Pool) error {
	p := r.sending
	if !p.Topics || p.DisableStartupCheck || cmp.Or(p.Unrouted, pgmqpubsub.KeepUnrouted) != pgmqpubsub.KeepUnrouted {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), schema.StartTimeout)
	defer cancel()
	_, err := pgmq.Unrouted.Ensure(ctx, db, pgmq.Writing, !p.DisableQueueCreation)
	return err
}

// serve binds the service's pgmq queue to its topics, and delivers from it.
func (r *pgmqCarrier) serve(ctx context.Context, service *consumer.Service, deliver consumer.Deliver) (wait func(), err error) {
	config := r.subscriber
	config.Bindings = slices.AppendSeq(slices.Clone(config.Bindings), maps.Keys(service.Handlers))
	wait, err = r.serveWith(ctx, config, service, deliver)
	denied := errors.Is(err, pgmq.ErrUnusable) || errors.Is(err, pgmq.ErrQueueMissing) || pgerr.Code(err) == pgerrcode.InsufficientPrivilege
	if denied && !r.sending.Topics {
		// Named queues need no bindings, nor the grants for them.
		r.logger.Info("Cannot bind the queue, so it gets only what is sent to it by name", watermill.LogFields{"queue": config.Queue, "cause": err})
		return r.serveWith(ctx, r.subscriber, service, deliver)
	}
	return wait, err
}

func (r *pgmqCarrier) serveWith(
	ctx context.Context, config pgmqpubsub.SubscriberConfig, service *consumer.Service, deliver consumer.Deliver,
) (wait func(), err error) {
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

func (r *pgmqCarrier) Unrouted() Shelf {
	return pgmqShelf(r.pool, pgmq.Unrouted.String(), entries.Unrouted)
}
