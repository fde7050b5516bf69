package amqproad

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"

	"github.com/ThreeDotsLabs/watermill"
	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/wire"
	"github.com/pgmill/pgmill/transport/internal/aside"
)

// maxTopic leaves room for a service's name and a suffix in AMQP's 255 bytes.
const maxTopic = 180

func checkTopic(topic string) error {
	reserved := topic == "amq" || strings.HasPrefix(topic, "amq.")
	if topic == "" || len(topic) > maxTopic || reserved || !wire.IsText(topic) || strings.ContainsAny(topic, "\r\n") {
		return failure.Permanent(failure.Config("topic", `%.200q must be one line of 1 to %d bytes, and not start with "amq."`, topic, maxTopic))
	}
	return nil
}

// exchangeOf returns the exchange of a topic's version. A version header that is
// no version number is somebody else's metadata, and means 1.
func exchangeOf(topic, version string) string {
	n, err := strconv.ParseUint(version, 10, 31)
	if err != nil || n == 0 {
		n = 1
	}
	return topic + ".v" + strconv.FormatUint(n, 10)
}

func hubOf(topic string) string { return topic + ".all" }

var exchangeSuffix = regexp.MustCompile(`^(v[0-9]+|all)$`)

// topicOf undoes exchangeOf and hubOf.
func topicOf(exchange string) string {
	if i := strings.LastIndexByte(exchange, '.'); i >= 0 && exchangeSuffix.MatchString(exchange[i+1:]) {
		return exchange[:i]
	}
	return exchange
}

// topology names and declares a service's queues and exchanges.
type topology struct {
	service string
	config  Config
	builder wamqp.TopologyBuilder
}

func newTopology(service string, config Config) topology {
	return topology{service: service, config: config, builder: &wamqp.DefaultTopologyBuilder{}}
}

func (t topology) errorQueue() string    { return t.service + ".error" }
func (t topology) unroutedQueue() string { return t.service + ".unrouted" }

func (t topology) queueOf(topic string) string {
	if t.config.QueuePerTopic {
		return t.service + ":" + topic
	}
	return t.service
}

func (t topology) library(singleActive bool) wamqp.Config {
	arguments := amqp.Table{amqp.QueueTypeArg: amqp.QueueTypeClassic}
	if t.config.Quorum {
		arguments[amqp.QueueTypeArg] = amqp.QueueTypeQuorum
		// RabbitMQ 4 would drop a message once it has been fetched 20 times.
		arguments["x-delivery-limit"] = int32(math.MaxInt32)
	}
	if singleActive {
		arguments[amqp.SingleActiveConsumerArg] = true
	}
	return wamqp.Config{
		Exchange: wamqp.ExchangeConfig{Type: amqp.ExchangeFanout, Durable: true},
		Queue:    wamqp.QueueConfig{Durable: true, Arguments: arguments},
	}
}

// declareExchange makes a version's exchange, and has it feed its topic's hub.
func (t topology) declareExchange(ch *channel, exchange string) error {
	return ch.once("exchange "+exchange, func() error {
		hub := hubOf(topicOf(exchange))
		for _, name := range []string{exchange, hub} {
			if err := t.builder.ExchangeDeclare(ch.Channel, name, t.library(false)); err != nil {
				return err
			}
		}
		return ch.ExchangeBind(hub, "", exchange, false, nil)
	})
}

// declareShelf makes the error queue or the unrouted queue.
func (t topology) declareShelf(ch *channel, queue string) error {
	return ch.once("queue "+queue, func() error {
		return t.builder.BuildTopology(ch.Channel, wamqp.BuildTopologyParams{QueueName: queue}, t.library(false), watermill.NopLogger{})
	})
}

// subscribe makes the service's queue for a topic, and binds it.
func (t topology) subscribe(ch *channel, topic string) error {
	params := wamqp.BuildTopologyParams{QueueName: t.queueOf(topic), ExchangeName: hubOf(topic)}
	if err := t.builder.BuildTopology(ch.Channel, params, t.library(true), watermill.NopLogger{}); err != nil {
		if refusal, ok := errors.AsType[*amqp.Error](err); ok && refusal.Code == amqp.PreconditionFailed {
			return failure.Config("amqp.quorum", "queue %q or exchange %q exists with other settings; drain and delete it, or use another service name: %s",
				params.QueueName, params.ExchangeName, refusal.Reason)
		}
		return fmt.Errorf("bind queue %q: %w", params.QueueName, err)
	}
	for version := 1; version <= t.config.Versions; version++ {
		if err := t.declareExchange(ch, exchangeOf(topic, strconv.Itoa(version))); err != nil {
			return err
		}
	}
	return nil
}

// address is where a message is published. The empty exchange delivers to the
// queue that the key names.
type address struct{ exchange, key string }

// replay addresses a dead letter to the service's own queue.
func (t topology) replay(_ *channel, e aside.Entry) (address, error) {
	return address{key: t.queueOf(e.Topic)}, nil
}

// route addresses an unrouted message as it was at first.
func (t topology) route(ch *channel, e aside.Entry) (address, error) {
	exchange := exchangeOf(e.Topic, e.Metadata[wire.Version])
	return address{exchange, e.Topic}, t.declareExchange(ch, exchange)
}
