// Watermill's TestReconnect has a data race of its own, so "make test" runs this
// file separately, without the race detector.

//go:build !race

package pgmqpubsub_test

import (
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/tests"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/pgmqpubsub"
)

func TestWatermillSuiteOnNamedQueues(t *testing.T) {
	t.Parallel()
	runSuite(t, tests.Features{}, nil)
}

func TestWatermillSuiteOnTopics(t *testing.T) {
	t.Parallel()
	runSuite(t, tests.Features{ConsumerGroups: true}, nil)
}

func TestWatermillSuiteWithOneKey(t *testing.T) {
	t.Parallel()
	runSuite(t, tests.Features{GuaranteedOrder: true}, func(msg *message.Message) { msg.Metadata.Set("aggregateId", "one") })
}

func runSuite(t *testing.T, features tests.Features, prepare func(*message.Message)) {
	server, err := testenv.StartPrivatePostgres(t.Context())
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, server.Close()) })
	url, err := server.CreateDatabase(t.Context())
	require.NoError(t, err)
	pool := testenv.Connect(t, url)
	features.Persistent, features.RestartServiceCommand = true, server.RestartCommand()

	inGroup := func(t *testing.T, group string) (message.Publisher, message.Subscriber) {
		pub, err := pgmqpubsub.NewPublisher(pool, pubConfig{Topics: features.ConsumerGroups}, nil)
		require.NoError(t, err)
		// The suite nacks one message hundreds of times, and closes subscribers
		// while it holds messages that it will never ack. A claim cut off by the
		// restart comes back when its lease ends.
		sub, err := pgmqpubsub.NewSubscriber(pool, subConfig{
			ConsumerGroup: group, MaxDeliveries: 1000, RetryDelay: time.Millisecond, MaxRetryDelay: time.Millisecond,
			CloseTimeout: 100 * time.Millisecond, Lease: 10 * time.Second,
		}, nil)
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, sub.Close()) })
		t.Cleanup(func() { require.NoError(t, pub.Close()) })
		if prepare == nil {
			return pub, sub
		}
		decorated, err := message.MessageTransformPublisherDecorator(prepare)(pub)
		require.NoError(t, err)
		return decorated, sub
	}
	plain := func(t *testing.T) (message.Publisher, message.Subscriber) {
		if features.ConsumerGroups {
			return inGroup(t, "everyone")
		}
		return inGroup(t, "")
	}
	tests.TestPubSub(t, features, plain, inGroup)
}
