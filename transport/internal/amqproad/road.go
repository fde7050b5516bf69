// Package amqproad is the transport over RabbitMQ.
//
// A message goes to the fanout exchange "<topic>.v<version>". Every version's
// exchange feeds "<topic>.all", to which services bind their queues, so that a
// subscriber misses no version, not even one that it cannot read yet.
//
// Topology and marshaling are watermill-amqp's. Its connection, publisher and
// subscriber are not used: they confirm one message at a time, hang while the
// broker is down, and reconnect without synchronising with their users.
package amqproad

import (
	"context"
	"errors"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/transport/internal/aside"
	"github.com/pgmill/pgmill/transport/internal/dispatch"
)

const system = "rabbitmq"

// Road is one service's use of a broker.
type Road struct {
	config    Config
	consumer  dispatch.Config
	topology  topology
	publisher *publisher
	logger    watermill.LoggerAdapter
}

// Open checks that the broker lets the service in. consumer has its defaults filled in.
func Open(ctx context.Context, service string, config Config, consumer dispatch.Config, logger watermill.LoggerAdapter) (*Road, error) {
	config, err := config.WithDefaults()
	if err != nil {
		return nil, err
	}
	if config.URL == "" {
		return nil, failure.Config("amqp.url", "is required for the amqp transport")
	}
	topology := newTopology(service, config)
	r := &Road{
		config: config, consumer: consumer, topology: topology, logger: logger,
		publisher: &publisher{client: newClient(config, service+" publisher"), topology: topology, logger: logger},
	}
	if !config.DisableStartupCheck {
		if err := r.publisher.client.do(ctx, func(*channel) error { return nil }); err != nil {
			return nil, errors.Join(err, r.Close())
		}
	}
	return r, nil
}

// Publisher returns the road's publisher.
func (r *Road) Publisher() message.Publisher { return r.publisher }

// Consume declares and binds the service's queues, and passes their messages to
// handle until ctx ends. wait returns when the last handler has.
func (r *Road) Consume(ctx context.Context, topics []string, handle dispatch.Handler) (wait func(), err error) {
	for _, topic := range topics {
		if err := checkTopic(topic); err != nil {
			return nil, err
		}
	}
	c := newConsumer(r, topics, handle)
	first, err := c.connect(ctx)
	if err != nil && (!r.config.DisableStartupCheck || !pgerr.IsOutage(err)) {
		return nil, err
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		c.run(ctx, first)
	}()
	return func() { <-done }, nil
}

// DeadLetters returns the service's error queue.
func (r *Road) DeadLetters() aside.Shelf { return shelf{r, r.topology.errorQueue(), r.topology.replay} }

// Unrouted returns the messages that the service published and no queue took.
func (r *Road) Unrouted() aside.Shelf { return shelf{r, r.topology.unroutedQueue(), r.topology.route} }

// Close disconnects the publisher. It is called after Consume has ended.
func (r *Road) Close() error { return r.publisher.Close() }
