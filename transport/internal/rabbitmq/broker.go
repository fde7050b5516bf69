// Package rabbitmq is the transport over RabbitMQ.
//
// A message goes to the fanout exchange "<topic>.v<version>". Every version's
// exchange feeds "<topic>.all", to which services bind their queues, so that a
// subscriber misses no version, not even one that it cannot read yet. A message
// that no queue takes waits in Postgres.
//
// Topology and marshaling are watermill-amqp's. Its connection, publisher and
// subscriber are not used: they confirm one message at a time, hang while the
// broker is down, and reconnect without synchronising with their users.
package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"

	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/memo"
	"github.com/pgmill/pgmill/transport/internal/intake"
)

const system = "rabbitmq"

// Broker is one service's use of a broker.
type Broker struct {
	topology
	pool      *pgxpool.Pool
	in        *intake.Intake
	keyHeader string
	client    *client
	topics    memo.Map[string, *topicState]
	// subscribed are the topics that this replica receives.
	subscribed atomic.Pointer[[]string]
	// lookedEmpty is whether the last look found no unrouted message.
	lookedEmpty atomic.Bool
	carried     carryOver
	requests    chan chan<- released
	stop        context.CancelFunc
	stopped     chan struct{}
}

// Open checks that the broker lets the service in, and starts to offer it the
// service's unrouted messages. keyHeader is the metadata that orders messages.
func Open(ctx context.Context, pool *pgxpool.Pool, in *intake.Intake, config Config, keyHeader string) (*Broker, error) {
	config, err := config.WithDefaults()
	if err != nil {
		return nil, err
	}
	if config.URL == "" {
		return nil, failure.Config("amqp.url", "is required for the amqp transport")
	}
	if err := in.Schema.Require(ctx, pool, "amqp_unrouted"); err != nil {
		return nil, err
	}
	service := cmp.Or(in.Service, "pgmill")
	b := &Broker{
		topology: topology{service: service, config: config, builder: &wamqp.DefaultTopologyBuilder{}, logger: in.Logger},
		pool:     pool, in: in, keyHeader: keyHeader, client: newClient(config, service+" publisher"), requests: make(chan chan<- released), stopped: make(chan struct{}),
	}
	b.subscribed.Store(&[]string{})
	if !config.DisableStartupCheck {
		if err := b.Ping(ctx); err != nil {
			b.client.close()
			return nil, err
		}
		_ = b.carryOver(ctx) // The loop below tries again, and logs.
	}
	var life context.Context
	life, b.stop = context.WithCancel(context.Background())
	go b.keepReleasing(life)
	return b, nil
}

// Publisher returns the broker's publisher.
func (b *Broker) Publisher() message.Publisher { return publisher{b} }

// Ping asks the broker for an answer.
func (b *Broker) Ping(ctx context.Context) error {
	return b.client.do(ctx, func(ch *channel) error { return ch.Qos(0, 0, false) })
}

// Unsubscribe removes the binding that Receive made for each topic, and no other.
func (b *Broker) Unsubscribe(ctx context.Context, topics []string) error {
	var errs []error
	for _, topic := range topics {
		err := b.client.do(ctx, func(ch *channel) error { return ch.QueueUnbind(b.queueOf(topic), "", hubOf(topic), nil) })
		if err == nil && b.config.QueuePerTopic { // Nobody reads this queue any more.
			_, err = b.empty(ctx, b.queueOf(topic), b.insertDeadLetter)
		}
		if replyCode(err) != amqp.NotFound {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

// Close gives calls in flight five seconds, and disconnects.
func (b *Broker) Close() error {
	b.stop()
	<-b.stopped
	b.client.close()
	return nil
}
