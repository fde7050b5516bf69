package faults

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/outboxforwarder"
	"github.com/pgmill/pgmill/pgmqpubsub"
	"github.com/pgmill/pgmill/transport"
)

// A lease that runs out under a running command costs it an attempt, since that
// is all that can be seen of one that kills its process. So three is the least here.
var intentConfig = intentstore.Config{Schema: Intents.schema(), Grace: leaseTime, MaxAttempts: 3, RetryDelay: retryDelay}

// transportConfig leaves next to no attempts to spare, so that an outage which
// was counted as one sets something aside.
func (s spec) transportConfig(road Road) transport.Config {
	config := transport.Config{
		Service:   service,
		Consumer:  transport.ConsumerConfig{Concurrency: 64, MaxDeliveries: 2, RetryDelay: retryDelay, Unordered: s.Unordered},
		Forwarder: outboxforwarder.Config{Schema: road.schema(), Lease: leaseTime, MaxAttempts: 1, RetryDelay: retryDelay},
		PGMQ:      transport.PGMQConfig{Subscriber: pgmqpubsub.SubscriberConfig{Lease: leaseTime}},
	}
	if road == AMQP {
		config.Transport = transport.AMQP
		config.AMQP = transport.AMQPConfig{URL: transport.Secret(s.Broker), DisableStartupCheck: true}
	}
	return config
}

// eachTransport opens the transport of every road that has one.
func (a *app) eachTransport(ctx context.Context, use func(Road, *transport.Transport) error) error {
	for _, road := range []Road{PGMQ, AMQP} {
		if a.Mix[road] == 0 {
			continue
		}
		t, err := transport.Open(ctx, a.pool, a.transportConfig(road), a.logger)
		if err != nil {
			return err
		}
		if err := use(road, t); err != nil {
			return err
		}
	}
	return nil
}

func (a *app) forward(ctx context.Context) error {
	return a.eachTransport(ctx, func(_ Road, t *transport.Transport) error {
		f, err := t.NewForwarder()
		if err != nil {
			return err
		}
		return a.launch(ctx, f.Running(), func() error { return errors.Join(f.Run(ctx), t.Close()) })
	})
}

func (a *app) consume(ctx context.Context) error {
	// The third consumer has a transaction for each message.
	var options []inboxmiddleware.Option
	if a.ID.Number < 3 {
		options = append(options, inboxmiddleware.Grouped())
	}
	return a.eachTransport(ctx, func(road Road, t *transport.Transport) error {
		inbox, err := inboxmiddleware.NewInbox(a.pool, inboxmiddleware.Config{Schema: road.schema()}, a.logger)
		if err != nil {
			return err
		}
		router, err := message.NewRouter(message.RouterConfig{}, a.logger)
		if err != nil {
			return err
		}
		router.AddConsumerHandler(string(road), topic, t.Subscriber(), a.handler(road)).AddMiddleware(inbox.Middleware(service, options...))
		return a.launch(ctx, t.Running(), func() error { return errors.Join(t.Run(ctx, router), t.Close(), inbox.Close()) })
	})
}

func (a *app) runIntents(ctx context.Context) error {
	r, err := intentstore.NewRunner(a.pool, intentConfig, a.logger)
	if err != nil {
		return err
	}
	router, err := message.NewRouter(message.RouterConfig{}, a.logger)
	if err != nil {
		return err
	}
	router.AddConsumerHandler(string(Intents), topic, r, r.Handler(a.handler(Intents)))
	return a.launch(ctx, router.Running(), func() error { return errors.Join(router.Run(ctx), r.Close()) })
}

// launch starts a task that lasts until ctx ends, and waits until it is running.
func (a *app) launch(ctx context.Context, running <-chan struct{}, task func() error) error {
	a.tasks.Go(func() error {
		err := task()
		if err == nil && ctx.Err() == nil {
			return errors.New("a service stopped by itself")
		}
		return err
	})
	select {
	case <-running:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

var errFirstTry = errors.New("this message fails once, on purpose")

// handler applies an entry. It is not idempotent, and nothing in the table stops a repeat.
func (a *app) handler(road Road) message.NoPublishHandlerFunc {
	return func(msg *message.Message) error {
		ctx := msg.Context()
		var e entry
		if err := json.Unmarshal(msg.Payload, &e); err != nil {
			return err
		}
		_, err := pgmill.Tx(ctx).Exec(ctx, `insert into effects (road, id, key, version) values ($1, $2, $3, $4)`, string(road), msg.UUID, e.Key, e.Version)
		if err != nil {
			return err
		}
		if e.FailsOnce && a.firstTry(ctx, msg.UUID) {
			return errFirstTry
		}
		// A command that dawdles and ignores its context leaves only the fence to stop it.
		if road == Intents && e.Version%4 == 0 {
			time.Sleep(20 * time.Millisecond)
		}
		return nil
	}
}

// firstTry is true at most once for a message, across all processes.
func (a *app) firstTry(ctx context.Context, id string) bool {
	tag, err := a.notes.Exec(ctx, `insert into failed_once values ($1) on conflict do nothing`, id)
	return err == nil && tag.RowsAffected() == 1
}
