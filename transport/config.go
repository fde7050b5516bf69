package transport

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/pgmq"
	"github.com/pgmill/pgmill/outboxforwarder"
	"github.com/pgmill/pgmill/pgmqpubsub"
)

// Config is all of a service's settings. A zero field means its default, and
// docs/config.md lists every key. Printing a Config shows no password.
type Config struct {
	// Service names the service's queue or consumer group. Its replicas share
	// the name. A program that only publishes may leave it empty.
	Service string
	// Transport is a built-in or registered transport. The default is [PGMQQueue].
	Transport string
	// Consumer applies on every transport.
	Consumer ConsumerConfig
	// Neighbours are further Watermill subscribers to take messages from, on any transport.
	Neighbours []Neighbour

	// Each of these applies only on its own transports.
	PGMQ PGMQConfig
	AMQP AMQPConfig
	SQL  SQLConfig

	// Forwarder is used by [Transport.NewForwarder].
	Forwarder outboxforwarder.Config
	// These are for passing to their packages' constructors.
	Outbox   outboxforwarder.PublisherConfig
	Inbox    inboxmiddleware.Config
	Receiver inboxmiddleware.ReceiverConfig
	Intents  intentstore.Config
}

// PGMQConfig configures the pgmq-queue and pgmq-topics transports. What
// Subscriber sets wins over Config.Consumer.
type PGMQConfig struct {
	Publisher  pgmqpubsub.PublisherConfig
	Subscriber pgmqpubsub.SubscriberConfig
}

// A service's name is a valid queue name on every transport. It has no dot, so
// that on AMQP it cannot be another service's error queue.
var validName = regexp.MustCompile(`^[a-z0-9][a-z0-9_-]{0,46}$`)

const nameRule = "1 to 47 lower-case letters, digits, _ or -"

func (c Config) name() string { return cmp.Or(c.Transport, PGMQQueue) }

// Validate reports every setting that cannot work, in an error that matches
// pgmill.ErrConfig. [Load] and [Open] call it.
func (c Config) Validate() error {
	var errs []error
	if c.Service != "" && !validName.MatchString(c.Service) {
		errs = append(errs, failure.Config("service", "must be %s", nameRule))
	}
	if c.Service == pgmq.Unrouted.String() {
		errs = append(errs, failure.Config("service", "cannot be %q, which is the queue of unrouted messages", c.Service))
	}
	if _, known := lookUp(c.name()); !known {
		errs = append(errs, failure.Config("transport", "must be one of %s", strings.Join(Names(), ", ")))
	}
	_, amqpErr := c.AMQP.WithDefaults()
	_, sqlErr := c.SQL.WithDefaults()
	return errors.Join(append(errs,
		inSection("consumer", c.Consumer.validate()), c.validatePGMQ(), amqpErr, sqlErr, validateNeighbours(c.Neighbours),
		inSection("outbox", c.Outbox.Validate()),
		inSection("forwarder", c.Forwarder.Validate()),
		inSection("inbox", c.Inbox.Validate()),
		inSection("intents", c.Intents.Validate()),
	)...)
}

func (c Config) validatePGMQ() error {
	p, s := c.PGMQ.Publisher, c.PGMQ.Subscriber
	if err := p.Validate(); err != nil {
		return inSection("pgmq.publisher", err)
	}
	if p.Topics && c.name() == PGMQQueue {
		return failure.Config("pgmq.publisher.topics", "cannot be set on the %s transport; choose %s", PGMQQueue, PGMQTopics)
	}
	if s.ConsumerGroup != "" {
		return failure.Config("pgmq.subscriber.consumerGroup", "cannot be set, because the service is the consumer group; set service")
	}
	s.Queue = cmp.Or(s.Queue, "service") // It has a default, which bindings need.
	return inSection("pgmq.subscriber", s.Validate())
}

func inSection(key string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", key, err)
}
