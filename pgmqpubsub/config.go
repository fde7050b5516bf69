package pgmqpubsub

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/consumer"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/pgmq"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/wire"
)

// UnroutedPolicy is what becomes of a message whose topic no queue is bound to.
type UnroutedPolicy string

const (
	// KeepUnrouted keeps the message in the queue "unrouted", from which it goes
	// on to the first queue that is bound to its topic.
	KeepUnrouted UnroutedPolicy = "keep"
	// DropUnrouted discards the message.
	DropUnrouted UnroutedPolicy = "drop"
	// RefuseUnrouted makes Publish return [ErrUnrouted].
	RefuseUnrouted UnroutedPolicy = "refuse"
)

// PublisherConfig configures a [Publisher]. A zero field means its default.
//
// At most one of Queue, Queues, QueuesFor and Topics may be set. With none, each
// topic has its own queue, named by [QueueName].
type PublisherConfig struct {
	// Queue receives every message.
	Queue string
	// Queues each receive every message.
	Queues []string
	// QueuesFor names the queues of each message, at least one.
	QueuesFor func(topic string, msg *message.Message) ([]string, error)
	// Topics sends to every queue that is bound to the topic.
	Topics bool
	// Unrouted applies with Topics. The default is [KeepUnrouted].
	Unrouted UnroutedPolicy

	// MaxMessageBytes limits a message's payload and metadata together. The
	// default is 16 MiB, and the most is 64 MiB.
	MaxMessageBytes int
	// DisableHeaders stores the payload alone. The id, the key and all other
	// metadata are lost, and JSON comes back as the same value, not the same bytes.
	DisableHeaders bool
	// DisableQueueCreation makes a missing queue an [ErrQueueMissing].
	DisableQueueCreation bool
	// DisableStartupCheck lets NewPublisher succeed without looking for pgmq.
	DisableStartupCheck bool
}

// prepare fills in the defaults and returns the fixed queues, if any.
func (c *PublisherConfig) prepare() (fixed []pgmq.Queue, err error) {
	if countTrue(c.Queue != "", len(c.Queues) > 0, c.QueuesFor != nil, c.Topics) > 1 {
		return nil, failure.Config("Queue, Queues, QueuesFor, Topics", "at most one may be set")
	}
	c.Unrouted = cmp.Or(c.Unrouted, KeepUnrouted)
	if !slices.Contains([]UnroutedPolicy{KeepUnrouted, DropUnrouted, RefuseUnrouted}, c.Unrouted) {
		return nil, failure.Config("Unrouted", "%.40q is not keep, drop or refuse", c.Unrouted)
	}
	if err := wire.Limit(&c.MaxMessageBytes); err != nil {
		return nil, err
	}
	if c.Queue != "" {
		return parseQueues("Queue", []string{c.Queue})
	}
	return parseQueues("Queues", c.Queues)
}

// parseQueues validates names and leaves out repeats.
func parseQueues(field string, names []string) (queues []pgmq.Queue, err error) {
	for _, name := range names {
		q, err := pgmq.ParseQueue(field, name)
		if err != nil {
			return nil, err
		}
		if !slices.Contains(queues, q) {
			queues = append(queues, q)
		}
	}
	return queues, nil
}

func countTrue(conditions ...bool) int {
	return len(slices.DeleteFunc(conditions, func(c bool) bool { return !c }))
}

// SubscriberConfig configures a [Subscriber]. A zero field means its default.
//
// With neither ConsumerGroup nor Queue, a subscription reads its topic's own
// queue, named by [QueueName], and all subscribers to it share the messages.
type SubscriberConfig struct {
	// ConsumerGroup gives the group a queue of its own for each topic or
	// pattern, bound to it. Every group gets every message.
	ConsumerGroup string
	// Queue is the one queue to read, whatever topic is subscribed to.
	Queue string
	// Bindings are the topics and patterns that Queue is bound to. In a pattern
	// * is one segment and # is any text.
	Bindings []string
	// UnbindAfter is how long an exact name stays bound to Queue after the last
	// instance that lists it in Bindings has stopped. The default is 1 minute.
	// Only what pgmill bound is ever unbound.
	UnbindAfter time.Duration
	// FormerService lets a transport's service that was renamed take over Queue,
	// which is otherwise refused as another service's.
	FormerService string

	// Concurrency is how many messages of a subscription may be unacked at once.
	// The default is 1.
	Concurrency int
	// KeyHeader names the header whose messages stay in order. The default is
	// "aggregateId".
	KeyHeader string
	// Unordered lets messages of one key run side by side and overtake a retry.
	Unordered bool
	// Prefetch and PrefetchBytes bound what a subscription claims ahead; by
	// default 2,000 messages and 32 MiB. Within them it claims about 25 ms of work.
	Prefetch, PrefetchBytes int
	// Lease is how long a message stays hidden after its process dies. It is
	// renewed while the process lives. The default is 30 s, and the least 100 ms.
	Lease time.Duration

	// MaxDeliveries is the number of failed attempts that makes a dead letter.
	// The default is 10.
	MaxDeliveries int
	// RetryDelay is the wait after the first failure. It doubles each time up to
	// MaxRetryDelay, give or take a fifth. The defaults are 750 ms and 5 minutes.
	RetryDelay, MaxRetryDelay time.Duration
	// RequireEnvelope makes a dead letter of a message without a messageId, a
	// name and a valid occurredAt.
	RequireEnvelope bool

	// DeleteOnAck deletes acked messages instead of archiving them.
	DeleteOnAck bool
	// ArchiveRetention is how long acked messages stay in the archive. The
	// default is for ever. Dead letters always stay.
	ArchiveRetention time.Duration

	// LongPollTimeout selects waiting with pgmq.read_with_poll, for this long at a
	// time (in whole seconds) and on a connection for each subscription. By
	// default all subscriptions share one listener and one poll, which is quicker.
	LongPollTimeout time.Duration
	// LongPollInterval is how often a long poll looks. The default is 100 ms.
	LongPollInterval time.Duration
	// PollInterval selects plain polling at this interval.
	PollInterval time.Duration

	// CloseTimeout is how long running handlers get to finish once the subscriber
	// is closed or the subscription's context ends. The default is 10 s.
	CloseTimeout time.Duration
	// DisableQueueCreation makes a missing queue an [ErrQueueMissing].
	DisableQueueCreation bool
	// DisableStartupCheck lets NewSubscriber succeed without looking for pgmq.
	DisableStartupCheck bool
}

const minUnbindAfter = 100 * time.Millisecond

// prepare fills in the defaults and returns Bindings as pgmq patterns.
func (c *SubscriberConfig) prepare() (patterns []string, err error) {
	settings := c.settings()
	err = errors.Join(
		failure.Default("UnbindAfter", &c.UnbindAfter, time.Minute),
		settings.Fill(),
		failure.Default("ArchiveRetention", &c.ArchiveRetention, 0),
		failure.Default("LongPollTimeout", &c.LongPollTimeout, 0),
		failure.Default("LongPollInterval", &c.LongPollInterval, 100*time.Millisecond),
		failure.Default("PollInterval", &c.PollInterval, 0),
	)
	switch {
	case err != nil:
	case c.Queue != "" && c.ConsumerGroup != "":
		err = failure.Config("Queue, ConsumerGroup", "at most one may be set")
	case c.Queue == "" && len(c.Bindings) > 0:
		err = failure.Config("Bindings", "needs Queue")
	case c.LongPollTimeout > 0 && c.PollInterval > 0:
		err = failure.Config("LongPollTimeout, PollInterval", "at most one may be set")
	case c.UnbindAfter < minUnbindAfter:
		err = failure.Config("UnbindAfter", "%v is below the least, %v", c.UnbindAfter, minUnbindAfter)
	case c.Queue != "":
		_, err = pgmq.ParseQueue("Queue", c.Queue)
	}
	for _, binding := range c.Bindings {
		pattern, invalid := pgmq.Pattern("Bindings", binding)
		patterns, err = append(patterns, pattern), cmp.Or(err, invalid)
	}
	return patterns, err
}

func (c *SubscriberConfig) settings() consumer.Settings {
	return consumer.Settings{
		Concurrency: c.Concurrency, KeyHeader: c.KeyHeader, Unordered: c.Unordered, Prefetch: c.Prefetch, PrefetchBytes: c.PrefetchBytes,
		Lease: c.Lease, CloseTimeout: c.CloseTimeout,
		Retry: retry.Policy{Attempts: c.MaxDeliveries, Delay: c.RetryDelay, MaxDelay: c.MaxRetryDelay},
	}
}
