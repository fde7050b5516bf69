package pgmqpubsub

import (
	"cmp"
	"context"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/pgmq"
	"github.com/pgmill/pgmill/internal/sidepool"
)

// system is the messaging system's name in traces and metrics.
const system = "pgmq"

// QueueName returns the queue that holds a topic under the default routing. A
// topic of up to 47 lower-case letters, digits, _ and - is as a rule its own
// queue name. Any other gets a readable one that ends in a hash.
func QueueName(topic string) string { return pgmq.TopicQueue(topic).String() }

// GroupQueueName returns the queue in which a consumer group receives a topic.
func GroupQueueName(group, topic string) string { return pgmq.GroupQueue(group, topic).String() }

func orNop(logger watermill.LoggerAdapter) watermill.LoggerAdapter {
	return cmp.Or[watermill.LoggerAdapter](logger, watermill.NopLogger{})
}

// open returns pool's side pool, after the start-up check unless it is skipped.
func open(pool *pgxpool.Pool, skipCheck bool) (side *sidepool.Pool, in pgmq.Installation, err error) {
	if pool == nil {
		return nil, in, failure.Config("pool", "is nil")
	}
	side = sidepool.Open(pool)
	if !skipCheck {
		if in, err = pgmq.Check(context.Background(), side); err != nil {
			side.Close()
			return nil, in, err
		}
	}
	return side, in, nil
}
