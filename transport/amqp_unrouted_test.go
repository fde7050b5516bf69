package transport_test

import (
	"context"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/testenv"
	tt "github.com/pgmill/pgmill/internal/transporttest"
	"github.com/pgmill/pgmill/internal/wire"
	"github.com/pgmill/pgmill/transport"
)

// moveToAnotherDatabase has what is opened from now on share nothing but the broker.
func (w scene) moveToAnotherDatabase() {
	w.Pool = testenv.Connect(w.T, testenv.BareURL(w.T))
	require.NoError(w.T, pgmill.Migrate(w.T.Context(), w.Pool))
}

func TestAMQPUnroutedMessagesGoOnInOrderAheadOfLaterOnes(t *testing.T) {
	t.Parallel()
	for _, mode := range []pgx.QueryExecMode{pgx.QueryExecModeCacheStatement, pgx.QueryExecModeExec, pgx.QueryExecModeSimpleProtocol} {
		t.Run(mode.String(), func(t *testing.T) {
			w := onAMQP(t)
			w.Tune = func(c *transport.Config) { c.AMQP.Quorum = true }
			shared := testenv.Connect(t, w.Pool.Config().ConnString(), func(c *pgxpool.Config) { c.ConnConfig.DefaultQueryExecMode = mode })
			w.Pool = shared
			first := w.Open(w.Service + "-billing")
			require.NoError(t, first.Publisher().Publish(w.Topic+"-unwanted", tt.Event("stays", "k")))
			for n := 0; n < 10; n += 2 {
				require.NoError(t, first.Publisher().Publish([]string{w.Topic, w.Other}[n/2%2], sequence(n, n+2)...))
			}
			for _, limit := range []int{3, 7} {
				entries, err := first.Unrouted().List(t.Context(), limit)
				require.NoError(t, err)
				require.Equal(t, strconv.Itoa(limit-2), entries[limit-1].MessageID)
			}
			first.Stop()
			got := make(chan *message.Message, 11)
			w.moveToAnotherDatabase()
			w.Open(w.Service).On(w.Topic+","+w.Other, tt.Collect(got)).Consume()

			w.Pool = shared
			second := w.Open(w.Service + "-billing")
			require.NoError(t, second.Publisher().Publish(w.Other, sequence(10, 11)...))

			expectNumbers(t, got, 0, 11)
			assert.Equal(t, "stays", tt.AwaitEntries(t, second.Unrouted(), 1)[0].MessageID)
		})
	}
}

func TestAMQPSubscriberThatStartsAmidPublishingGetsAllInOrder(t *testing.T) {
	w := onAMQP(t)
	const total = 1500
	replicas := []message.Publisher{w.Open(w.Service + "-billing").Publisher(), w.Open(w.Service + "-billing").Publisher()}
	w.moveToAnotherDatabase()
	w.pauseQueue()
	r := w.Open(w.Service).On(w.Topic, tt.Apply("unused"))
	var starting sync.WaitGroup

	for n := 0; n < total; n += 20 {
		if n == 100 {
			starting.Go(func() { r.Consume() })
		}
		require.NoError(t, replicas[n/20%2].Publish(w.Topic, sequence(n, n+20)...))
	}

	starting.Wait()
	w.expectQueuedInOrder(total)
}

func TestAMQPSubscriberFetchesWhatAStoppedPublisherKeptInItsDatabase(t *testing.T) {
	w := onAMQP(t)
	publisher := w.Open(w.Service + "-billing")
	require.NoError(t, publisher.Publisher().Publish(w.Topic, sequence(0, 20)...))
	publisher.Stop()
	got := make(chan *message.Message, 20)

	w.Open(w.Service).On(w.Topic, tt.Collect(got)).Consume()

	expectNumbers(t, got, 0, 20)
}

func TestAMQPLockedUnroutedMessageHoldsUpOnlyItsTopic(t *testing.T) {
	w := onAMQP(t)
	publisher := w.Open(w.Service + "-billing").Publisher()
	require.NoError(t, publisher.Publish(w.Topic, sequence(2, 4)...))
	require.NoError(t, publisher.Publish(w.Other, sequence(0, 1)...))
	tx, err := w.Pool.Begin(t.Context())
	require.NoError(t, err)
	defer tx.Rollback(context.Background())
	_, err = tx.Exec(t.Context(), `select from pgmill.amqp_unrouted where msg_id = 1 for update`)
	require.NoError(t, err)
	got := make(chan *message.Message, 8)
	w.Open(w.Service).On(w.Topic+","+w.Other, tt.Collect(got)).Consume()

	require.NoError(t, publisher.Publish(w.Other, sequence(1, 2)...))
	expectNumbers(t, got, 0, 2)
	require.NoError(t, tx.Rollback(t.Context()))

	expectNumbers(t, got, 2, 4)
}

func TestAMQPCarriesOverTheEarlierVersionsQueues(t *testing.T) {
	w := onAMQP(t)
	ch := w.channel()
	require.NoError(t, ch.Confirm(false))
	setAside := func(queue string, n int) {
		confirm, err := ch.PublishWithDeferredConfirm("", queue, true, false, amqp.Publishing{Body: []byte{0, byte(n)}, Headers: amqp.Table{
			"_watermill_message_uuid": strconv.Itoa(n), "aggregateId": "k", "pgmill-packed": `{"x-delivery-count":"2"}`,
			"pgmill-ref": wire.NewID(), "pgmill-topic": w.Topic, "pgmill-at": "2026-09-13T12:00:00.0000000+00:00",
			"pgmill-reason": "reason " + strconv.Itoa(n), "pgmill-attempts": "10",
		}})
		require.NoError(t, err)
		require.True(t, confirm.Wait())
	}
	for _, queue := range []string{w.Service + ".error", w.Service + ".unrouted"} {
		_, err := ch.QueueDeclare(queue, true, false, false, false, amqp.Table{"x-queue-type": "quorum"})
		require.NoError(t, err)
		for n := range 10 {
			setAside(queue, n)
		}
		for _, limit := range []int{7, 3} { // Listing rotates the queue.
			lister := w.channel()
			for range limit {
				_, _, err := lister.Get(queue, false)
				require.NoError(t, err)
			}
			require.NoError(t, lister.Close())
			testenv.Eventually(t, "the messages to return", func() bool {
				q, err := ch.QueueDeclarePassive(queue, true, false, false, false, nil)
				require.NoError(t, err)
				return q.Messages == 10
			})
		}
	}

	got := make(chan *message.Message, 10)
	r := w.Open(w.Service).On(w.Topic, tt.Collect(got)).Consume()

	expectNumbers(t, got, 0, 10)
	setAside(w.Service+".error", 10) // An old instance is still running.
	for n, letter := range tt.AwaitEntries(t, r.DeadLetters(), 11) {
		id := strconv.Itoa(n)
		assert.Equal(t, []any{id, w.Topic, "reason " + id, 10, []byte{0, byte(n)}, message.Metadata{"messageId": id, "aggregateId": "k"}},
			[]any{letter.MessageID, letter.Topic, letter.Reason, letter.Attempts, letter.Payload, letter.Metadata})
		assert.Equal(t, time.Date(2026, 9, 13, 12, 0, 0, 0, time.UTC), letter.At.UTC())
	}
}
