package transport

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/transport/internal/aside"
	"github.com/pgmill/pgmill/transport/internal/dispatch"
)

// Custom is a transport made of any Watermill Pub/Sub. Durability, order, retries
// and dead letters are whatever that provides. [Transport.Close] closes both halves.
type Custom struct {
	Publisher message.Publisher
	// Subscriber is subscribed once to each topic. It should share messages
	// among the replicas of Config.Service, and give each service its own copy.
	Subscriber message.Subscriber
	// DeadLetters and Unrouted may be nil. Then using them fails with
	// errors.ErrUnsupported.
	DeadLetters, Unrouted Shelf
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
		return oldRoad{road: customRoad{custom}, site: s}, err
	}
	return nil
}

type customRoad struct{ custom Custom }

func (r customRoad) Publisher() message.Publisher { return r.custom.Publisher }
func (r customRoad) Unrouted() Shelf              { return orUnsupported(r.custom.Unrouted) }

func orUnsupported(shelf Shelf) Shelf {
	if shelf == nil {
		return aside.Unavailable{Err: fmt.Errorf("this transport does not show what it sets aside: %w", errors.ErrUnsupported)}
	}
	return shelf
}

func (r customRoad) Consume(ctx context.Context, topics []string, handle dispatch.Handler) (func(), error) {
	// One subscription that ends takes the others along, so that it is noticed.
	ctx, cancel := context.WithCancel(ctx)
	var pumps sync.WaitGroup
	wait := func() {
		pumps.Wait()
		cancel()
	}
	for _, topic := range topics {
		messages, err := r.custom.Subscriber.Subscribe(ctx, topic)
		if err != nil {
			cancel()
			wait()
			return nil, err
		}
		pumps.Go(func() {
			defer cancel()
			pump(messages, func(msg *message.Message) error { return handle(topic, msg) })
		})
	}
	return wait, nil
}

func (r customRoad) Close() error {
	return errors.Join(r.custom.Subscriber.Close(), r.custom.Publisher.Close())
}

// pump answers a subscription's messages until it closes. The subscriber decides
// how many are in flight.
func pump(messages <-chan *message.Message, handle message.NoPublishHandlerFunc) {
	var handlers sync.WaitGroup
	defer handlers.Wait()
	for msg := range messages {
		handlers.Go(func() {
			if err := handle(msg); err != nil {
				delivery.Report(msg.Context(), err)
				msg.Nack()
			} else {
				msg.Ack()
			}
		})
	}
}
