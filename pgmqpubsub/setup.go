package pgmqpubsub

import (
	"cmp"
	"context"
	"fmt"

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
func open(pool *pgxpool.Pool, skipCheck, topics bool) (*sidepool.Pool, error) {
	if pool == nil {
		return nil, failure.Config("pool", "is nil")
	}
	side := sidepool.Open(pool)
	if !skipCheck {
		if _, err := check(context.Background(), side, topics); err != nil {
			side.Close()
			return nil, err
		}
	}
	return side, nil
}

func check(ctx context.Context, side *sidepool.Pool, topics bool) (pgmq.Installation, error) {
	in, err := pgmq.Inspect(ctx, side)
	version := "version " + in.Version
	if in.Version == "" {
		version = "a SQL-only install"
	}
	switch {
	case err != nil:
		err = fmt.Errorf("pgmqpubsub: look for pgmq: %w", err)
	case !in.Installed:
		err = fmt.Errorf("%w in database %q; run CREATE EXTENSION IF NOT EXISTS pgmq there, or load pgmq's SQL-only install", ErrNotInstalled, in.Database)
	case !in.Headers:
		err = fmt.Errorf("%w: database %q has %s without message headers; upgrade to 1.5.1 or later with ALTER EXTENSION pgmq UPDATE", ErrTooOld, in.Database, version)
	case topics && !in.Topics:
		err = fmt.Errorf("%w: database %q has %s, and Topics, ConsumerGroup and Bindings need 1.11 or later; named queues (Queue, Queues, QueuesFor or a queue for each topic) work with it", ErrNoTopics, in.Database, version)
	}
	return in, err
}

// ensure makes sure that a queue exists, outside any transaction of the caller's.
func ensure(ctx context.Context, side *sidepool.Pool, q pgmq.Queue, create bool) (pgmq.Shape, error) {
	shape, err := q.Look(ctx, side)
	if err == nil && !shape.Exists {
		if !create {
			return shape, queueMissing(q)
		}
		if err = q.Create(ctx, side); err == nil {
			shape, err = q.Look(ctx, side)
		}
	}
	if err != nil {
		return shape, fmt.Errorf("pgmqpubsub: set up queue %q: %w", q, err)
	}
	return shape, nil
}

func queueMissing(q pgmq.Queue) error {
	return fmt.Errorf("%w: %q; run select pgmq.create('%s')", ErrQueueMissing, q, q)
}
