package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/transport/internal/intake"
)

var (
	errCancelled   = errors.New("the broker ended the subscription; the queue may have been deleted")
	errCannotStore = errors.New("messages could not be stored for a whole lease, so another replica gets to try")
)

// Receive declares and binds the service's queues, and stores their messages
// until ctx ends.
func (b *Broker) Receive(ctx context.Context, topics []string) (func(), error) {
	for _, topic := range topics {
		if err := checkTopic(topic); err != nil {
			return nil, err
		}
	}
	if err := b.in.Schema.Require(ctx, b.in.DB, "intakes"); err != nil {
		return nil, err
	}
	s, err := b.connect(ctx, topics)
	if err != nil && (!b.config.DisableStartupCheck || !failure.IsOutage(err)) {
		return nil, err
	}
	b.subscribed.Store(&topics)
	var running sync.WaitGroup
	running.Go(func() { b.awaitRelease(ctx) })
	running.Go(func() {
		outage := retry.Outage{Logger: b.logger, What: "consume from the broker"}
		for {
			if s != nil {
				outage.Over()
				err = s.serve(ctx)
			}
			if !outage.Wait(ctx, err) {
				return
			}
			s, err = b.connect(ctx, topics)
		}
	})
	return running.Wait, nil
}

// session is a replica's time on one connection. The broker delivers each queue
// to a single active consumer, so order holds across replicas.
//
// Messages are never rejected and consumers never cancelled, since both let a later
// message overtake. The only way back to the queue is to close the channel. The
// prefetch never changes, so the next consumer takes all that came back at once,
// which a quorum queue needs in order not to rotate them.
type session struct {
	*Broker
	link   *link
	queues map[string]*subscription
}

type subscription struct {
	*channel
	deliveries <-chan amqp.Delivery
}

func (b *Broker) connect(ctx context.Context, topics []string) (*session, error) {
	l, err := dial(ctx, b.config, b.service+" consumer")
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, b.config.PublishTimeout)
	defer cancel()
	defer context.AfterFunc(ctx, l.abort)()
	s := &session{Broker: b, link: l, queues: map[string]*subscription{}}
	if err := s.subscribe(ctx, topics); err != nil {
		l.close()
		return nil, fmt.Errorf("pgmill: subscribe over AMQP: %w", classify(err))
	}
	return s, nil
}

func (s *session) subscribe(ctx context.Context, topics []string) error {
	setUp, err := s.link.channel()
	if err != nil {
		return err
	}
	defer setUp.Close()
	for _, topic := range topics {
		if err := s.declare(setUp, topic); err != nil {
			return err
		}
		s.queues[s.queueOf(topic)] = &subscription{}
	}
	// The lock keeps publishers in this database from finding only some topics bound.
	// It is not worth failing for.
	if s.locked(ctx, releaseLock, func(context.Context, pgx.Tx) error { return s.bind(setUp, topics) }) != nil {
		if err := s.bind(setUp, topics); err != nil {
			return setUp.cause(err)
		}
	}
	for queue, sub := range s.queues {
		if sub.channel, err = s.link.channel(); err != nil {
			return err
		}
		if err := sub.Qos(s.config.Prefetch, 0, false); err != nil {
			return err
		}
		if sub.deliveries, err = sub.Consume(queue, "", false, false, false, false, nil); err != nil {
			return err
		}
	}
	return nil
}

type tagged struct {
	intake.Delivery
	tag uint64
}

// serve stores until ctx ends or a channel is lost.
func (s *session) serve(ctx context.Context) error {
	ctx, lose := context.WithCancelCause(ctx)
	defer lose(nil)
	var readers, writers sync.WaitGroup
	for queue, sub := range s.queues {
		// The prefetch bounds what is unacked, so the reader never waits.
		fetched := make(chan tagged, s.config.Prefetch)
		readers.Go(func() {
			for d := range sub.deliveries {
				topic, msg := decode(&d)
				select {
				case fetched <- tagged{intake.Delivery{Topic: topic, Message: msg, Again: d.Redelivered}, d.DeliveryTag}:
				case <-ctx.Done():
				}
			}
			lose(sub.cause(errCancelled))
		})
		writers.Go(func() { lose(s.store(ctx, queue, sub, fetched)) })
	}
	<-ctx.Done()
	deadline := time.AfterFunc(goodbye, s.link.abort)
	defer deadline.Stop()
	writers.Wait()
	for _, sub := range s.queues {
		_ = sub.Close() // Closing the channel first has the broker apply the acks.
	}
	s.link.close()
	readers.Wait()
	return context.Cause(ctx)
}

func (s *session) store(ctx context.Context, queue string, sub *subscription, fetched <-chan tagged) error {
	// The broker turns to another consumer only when this channel is gone.
	stream := s.in.Stream("amqp "+queue, func() error { return sub.Qos(s.config.Prefetch, 0, false) })
	for ctx.Err() == nil {
		select {
		case <-ctx.Done():
		case first := <-fetched:
			// What came back is stored at once, before it can come back again.
			if !first.Again {
				stream.AwaitRoom(ctx, s.config.ConsumerTimeout/4)
			}
			if ctx.Err() != nil {
				return nil
			}
			var last uint64
			var batch []intake.Delivery
			for _, d := range intake.Gather(first, fetched, s.config.Prefetch) {
				batch, last = append(batch, d.Delivery), d.tag
			}
			// The broker cannot see that this replica is cut off from Postgres. A new
			// session puts it behind the others.
			storing, cancel := context.WithTimeoutCause(ctx, s.in.Lease, errCannotStore)
			err := stream.Store(storing, batch)
			if cancel(); err != nil {
				return err
			}
			if err := sub.Ack(last, true); err != nil {
				return err
			}
		}
	}
	return nil
}
