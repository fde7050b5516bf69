package transport

import (
	"context"

	"github.com/pgmill/pgmill/transport/internal/rabbitmq"
)

type (
	// AMQPConfig configures the amqp transport: URL, QueuePerTopic, Quorum,
	// Versions, Prefetch, PublishTimeout, ConsumerTimeout, MaxMessageBytes and
	// DisableStartupCheck.
	AMQPConfig = rabbitmq.Config
	// Secret is a string that holds a password. It prints and marshals as "[redacted]".
	Secret = rabbitmq.Secret
)

func openAMQP(ctx context.Context, s site) (carrier, error) {
	return rabbitmq.Open(ctx, s.pool, s.intake(), s.config.AMQP, s.config.Consumer.KeyHeader)
}
