package transport

import (
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/ThreeDotsLabs/watermill"

	"github.com/pgmill/pgmill/internal/consumer"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/queue"
	"github.com/pgmill/pgmill/internal/retry"
)

var errNoService = failure.Config("service", "is required in order to consume, since it names the service's queue")

// system returns a transport's name in traces and metrics.
func system(transport string) string {
	if transport == AMQP {
		return "rabbitmq"
	}
	return "pgmill." + transport
}

// consume records the replica's handlers, subscribes to their topics and delivers
// until ctx ends, in that order, so that no message misses a handler. Whatever it
// has started is in t.consuming, even if it fails.
func (t *Transport) consume(ctx context.Context, handlers map[string][]string) error {
	c := t.config.Consumer
	service := &consumer.Service{
		Name: t.config.queueName(), Schema: t.schema, Handlers: handlers, Batched: t.hub.Batched(),
		RetireAfter: c.RetireAfter, Unwanted: unwanted[t.Name()], Ping: t.carrier.Ping, Logger: t.logger,
	}
	if service.Name == "" {
		return errNoService
	}
	for _, name := range c.Retired {
		service.Retired = append(service.Retired, consumer.HandlerName(name))
	}
	if err := t.schema.Check(ctx, t.pool); err != nil {
		return err
	}
	resubscribe := make(chan struct{}, 1)
	replica := &consumer.Replica{
		Service: service, DB: t.side, Transport: t.Name(), KeyHeader: c.orderedBy(), Unsubscribe: t.carrier.Unsubscribe,
		Resubscribe: func() {
			select {
			case resubscribe <- struct{}{}:
			default:
			}
		},
	}
	serve, tables := t.servePlain, []string{"services", "replicas", "handlers"}
	if onPGMQ, ok := t.carrier.(*pgmqCarrier); ok {
		serve, replica.PGMQQueue = onPGMQ.serve, onPGMQ.subscriber.Queue
		if err := onPGMQ.check(ctx, t.side, service.Name); err != nil {
			return err
		}
	} else {
		tables = append(tables, "queue", "queue_archive")
	}
	if err := t.schema.Require(ctx, t.pool, tables...); err != nil {
		return err
	}
	if err := replica.Join(ctx); err != nil {
		return err
	}
	t.consuming.Go(func() { replica.Stay(ctx) })
	if err := t.receive(ctx, slices.Sorted(maps.Keys(handlers)), resubscribe); err != nil {
		return err
	}
	wait, err := serve(ctx, service, t.hub.Deliver)
	if err != nil {
		return err
	}
	t.consuming.Go(func() {
		wait()
		t.hub.Close()
	})
	return t.followNeighbours(ctx, handlers)
}

// unwanted holds the transports on which a message without a handler is not a dead letter.
var unwanted = map[string]consumer.Unwanted{Local: consumer.Keep, PGMQQueue: consumer.Skip}

// receive has the carrier fill the queue, and starts it over at each signal.
func (t *Transport) receive(ctx context.Context, topics []string, again <-chan struct{}) error {
	start := func() (stop func(), err error) {
		ctx, cancel := context.WithCancel(ctx)
		wait, err := t.carrier.Receive(ctx, topics)
		if err != nil {
			cancel()
			return nil, err
		}
		return func() {
			cancel()
			wait()
		}, nil
	}
	stop, err := start()
	if err != nil {
		return err
	}
	t.consuming.Go(func() {
		outage := retry.Outage{Logger: t.logger, What: "subscribe"}
		for stop != nil {
			select {
			case <-again:
			case <-ctx.Done():
			}
			stop()
			for stop = nil; stop == nil && ctx.Err() == nil; {
				var err error
				if stop, err = start(); err != nil {
					outage.Wait(ctx, err)
				}
			}
			outage.Over()
		}
	})
	return nil
}

// servePlain delivers from the service's queue in pgmill's own table.
func (t *Transport) servePlain(ctx context.Context, service *consumer.Service, deliver consumer.Deliver) (wait func(), err error) {
	c, err := consumer.New(ctx, consumer.Config{
		Settings: t.config.Consumer.settings(), DB: t.side, Queue: queue.Plain(t.schema, service.Name), Service: service,
		System: system(t.Name()), Logger: t.logger.With(watermill.LogFields{"queue": service.Name}),
	})
	if err != nil {
		return nil, err
	}
	var running sync.WaitGroup
	running.Go(func() {
		watcher := c.Watch(t.pool)
		defer watcher.Close()
		c.Run(ctx, watcher, deliver)
	})
	return running.Wait, nil
}
