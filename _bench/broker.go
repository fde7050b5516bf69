package main

import (
	"fmt"

	amqp091 "github.com/rabbitmq/amqp091-go"
)

// withChannel runs use on a connection of its own.
func (t *trial) withChannel(use func(*amqp091.Channel) error) {
	conn, err := amqp091.Dial(t.amqpURL())
	if err == nil {
		defer func() { _ = conn.Close() }()
		var channel *amqp091.Channel
		if channel, err = conn.Channel(); err == nil {
			err = use(channel)
		}
	}
	if err != nil {
		t.fail(err)
	}
}

// boundQueue declares an empty durable queue, bound to an exchange if one is named.
func (t *trial) boundQueue(exchange string) string {
	t.later(func() { t.resetBroker(topic) })
	t.withChannel(func(channel *amqp091.Channel) error {
		if _, err := channel.QueueDeclare(topic, true, false, false, false, nil); err != nil || exchange == "" {
			return err
		}
		if err := channel.ExchangeDeclare(exchange, "fanout", true, false, false, false, nil); err != nil {
			return err
		}
		return channel.QueueBind(topic, "", exchange, false, nil)
	})
	return topic
}

func (t *trial) resetBroker(queue string) {
	t.withChannel(func(channel *amqp091.Channel) error {
		_, err := channel.QueueDelete(queue, false, false, false)
		return err
	})
}

func (t *trial) expectInBroker(queue string) {
	t.withChannel(func(channel *amqp091.Channel) error {
		q, err := channel.QueueDeclarePassive(queue, true, false, false, false, nil)
		if err == nil && q.Messages != t.n {
			err = fmt.Errorf("the broker has %d messages, not %d", q.Messages, t.n)
		}
		return err
	})
}
