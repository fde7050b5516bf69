package transport

import (
	"context"
	"errors"
	"fmt"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/transport/internal/aside"
	"github.com/pgmill/pgmill/transport/internal/intake"
)

// Custom is a transport made of any Watermill Pub/Sub. That has to keep a message
// until it is acked, and deliver a topic in order. Each is acked once it is in the
// service's queue in Postgres. [Transport.Close] closes both halves.
type Custom struct {
	Publisher message.Publisher
	// Subscriber is subscribed to each topic, and again whenever a subscription
	// ends. It should give each Config.Service its own copy of every message.
	Subscriber message.Subscriber
	// Topic, if set, is the one topic of the Pub/Sub that carries all messages. Only
	// then does order per key hold across pgmill's topics. Every service reads all
	// of it, and keeps what it has handlers for.
	Topic string
	// EveryReplica has all replicas subscribe, which gives up order unless the
	// Pub/Sub keeps it among them. By default one replica at a time takes a topic.
	EveryReplica bool
	// Unrouted may be nil. Then using it fails with errors.ErrUnsupported.
	Unrouted Shelf
}

// Factory opens a [Custom] transport.
type Factory func(ctx context.Context, pool *pgxpool.Pool, config Config, logger watermill.LoggerAdapter) (Custom, error)

// Register makes a transport available under a new name. Call it before [Load].
func Register(name string, factory Factory) error {
	if !validName.MatchString(name) || factory == nil {
		return failure.Config("Register", "it needs a factory, and a name of %s", nameRule)
	}
	registry.Lock()
	defer registry.Unlock()
	if registry.openers[name] != nil {
		return failure.Config("Register", "there already is a transport named %q", name)
	}
	registry.openers[name] = func(ctx context.Context, s site) (carrier, error) {
		custom, err := factory(ctx, s.pool, s.config, s.logger)
		if err == nil && (custom.Publisher == nil || custom.Subscriber == nil) {
			err = failure.Config("transport", "the factory of %q returned no publisher or no subscriber", name)
		}
		return &customCarrier{custom: custom, name: name, in: s.intake()}, err
	}
	return nil
}

type customCarrier struct {
	custom        Custom
	name          string
	in            *intake.Intake
	subscriptions intake.Subscriptions
}

func (c *customCarrier) Publisher() message.Publisher {
	if c.custom.Topic != "" {
		return intake.SharedPublisher{Publisher: c.custom.Publisher, Topic: c.custom.Topic}
	}
	return c.custom.Publisher
}

func (c *customCarrier) Receive(ctx context.Context, topics []string) (wait func(), err error) {
	source := intake.Source{Name: c.name, Subscriber: c.custom.Subscriber, Topics: topics, EveryReplica: c.custom.EveryReplica}
	if c.custom.Topic != "" {
		source.Topics, source.Shared = []string{c.custom.Topic}, true
	}
	return c.subscriptions.Wait, c.in.Follow(ctx, &c.subscriptions, source)
}

// Unsubscribe has nothing to call: Watermill cannot end a durable subscription.
func (c *customCarrier) Unsubscribe(context.Context, []string) error { return nil }

func (c *customCarrier) Ping(context.Context) error { return c.subscriptions.Err() }

func (c *customCarrier) Unrouted() Shelf {
	if c.custom.Unrouted == nil {
		return aside.Unavailable{Err: fmt.Errorf("this transport does not show unrouted messages: %w", errors.ErrUnsupported)}
	}
	return c.custom.Unrouted
}

func (c *customCarrier) Close() error {
	return errors.Join(c.custom.Subscriber.Close(), c.custom.Publisher.Close())
}
