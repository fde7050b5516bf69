package rabbitmq

import (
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
	logger  watermill.LoggerAdapter
}

func (t topology) queueOf(topic string) string {
	if t.config.QueuePerTopic {
		return t.service + ":" + topic
	}
	return t.service
}

func (t topology) library() wamqp.Config {
	arguments := amqp.Table{amqp.QueueTypeArg: amqp.QueueTypeClassic, amqp.SingleActiveConsumerArg: true}
	if t.config.Quorum {
		arguments[amqp.QueueTypeArg] = amqp.QueueTypeQuorum
		// RabbitMQ 4 would drop a message once it has been fetched 20 times.
		arguments["x-delivery-limit"] = int32(math.MaxInt32)
	}
	return wamqp.Config{
		Exchange: wamqp.ExchangeConfig{Type: amqp.ExchangeFanout, Durable: true},
		Queue:    wamqp.QueueConfig{Durable: true, Arguments: arguments},
	}
}

// declareExchange makes a version's exchange, and has it feed its topic's hub.
func (t topology) declareExchange(ch *channel, exchange string) error {
	return ch.once(exchange, func() error {
		topic := topicOf(exchange)
		for _, name := range []string{exchange, hubOf(topic)} {
			if err := t.builder.ExchangeDeclare(ch.Channel, name, t.library()); err != nil {
				return err
			}
		}
		if err := ch.ExchangeBind(hubOf(topic), "", exchange, false, nil); err != nil {
			return err
		}
		return ch.once(topic, func() error { return t.linkStock(ch.link, topic) })
	})
}

// linkStock binds a topic's hub both ways to the exchange that watermill-amqp uses
// by default, which has the topic's own name. RabbitMQ gives a queue one copy of a
// message, however many ways lead there. A refusal only leaves the two unlinked:
// the user may lack the right, or the exchange be somebody else's.
func (t topology) linkStock(l *link, topic string) error {
	if topicOf(topic) != topic {
		return nil // The name is that of another topic's exchange.
	}
	ch, err := l.conn.Channel() // A refusal closes it.
	if err != nil {
		return err
	}
	defer ch.Close()
	err = t.builder.ExchangeDeclare(ch, topic, t.library())
	if err == nil {
		err = ch.ExchangeBind(hubOf(topic), "", topic, false, nil)
	}
	if err == nil {
		err = ch.ExchangeBind(topic, "", hubOf(topic), false, nil)
	}
	if isRefusal(err) {
		t.logger.Info("Stock Watermill services are not linked to the topic", watermill.LogFields{"topic": topic, "reason": err.Error()})
		return nil
	}
	return err
}

// declare makes the service's queue for a topic, and the exchanges that feed it.
func (t topology) declare(ch *channel, topic string) error {
	queue := t.queueOf(topic)
	err := ch.once("queue "+queue, func() error {
		return t.builder.BuildTopology(ch.Channel, wamqp.BuildTopologyParams{QueueName: queue}, t.library(), watermill.NopLogger{})
	})
	for version := 1; version <= t.config.Versions && err == nil; version++ {
		err = t.declareExchange(ch, exchangeOf(topic, strconv.Itoa(version)))
	}
	if replyCode(err) == amqp.PreconditionFailed {
		return failure.Config("amqp.quorum", "queue %q or an exchange of %q exists with other settings; drain and delete it, or use another service name: %v",
			queue, topic, err)
	}
	return err
}

// bind subscribes the service to topics that it has declared.
func (t topology) bind(ch *channel, topics []string) error {
	for _, topic := range topics {
		if err := ch.QueueBind(t.queueOf(topic), "", hubOf(topic), false, nil); err != nil {
			return fmt.Errorf("bind queue %q: %w", t.queueOf(topic), err)
		}
	}
	return nil
}
