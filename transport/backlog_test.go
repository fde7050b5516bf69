package transport_test

import (
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/testenv"
	tt "github.com/pgmill/pgmill/internal/transporttest"
	"github.com/pgmill/pgmill/transport"
)

func TestReplicaClaimsOnlyOnceWhatWaitsForAnother(t *testing.T) {
	onBothQueues(t, func(t *testing.T, w *tt.World) {
		// The new release has the same handler take one more topic.
		start := func(topics ...string) *tt.Replica {
			r := w.Open(w.Service)
			for _, topic := range topics {
				r.Router.AddConsumerHandler(topic, topic, r.NamedSubscriber("book"), tt.Apply("book")).AddMiddleware(w.Inbox.Middleware("book"))
			}
			return r.Consume()
		}
		start(w.Other, w.Topic).Stop()
		old := start(w.Other)
		series := tt.Series(50, 0, 50)
		require.NoError(t, old.Publisher().Publish(w.Topic, series...))
		w.Await(`select count(*) = 50 from ` + w.Queue() + ` where headers ? 'pgmill-awaits'`)
		claims := func() int { return scene{w}.number(`select sum(read_ct) from ` + w.Queue()) }
		before := claims()
		time.Sleep(500 * time.Millisecond)
		assert.Equal(t, before, claims())

		start(w.Other, w.Topic)
		w.AwaitSeries("book", series)
	})
}

func TestBacklogOfAHandlerThatIsGoneIsSetAsideInBulk(t *testing.T) {
	onBothQueues(t, func(t *testing.T, w *tt.World) {
		const backlog = 1000
		idle := func(*message.Message) error { return nil }
		w.Tune = func(c *transport.Config) { c.Consumer.RetireAfter = time.Hour }
		w.Open(w.Service).On(w.Topic, idle).On(w.Topic, idle).Consume().Stop()
		r := w.Open(w.Service).On(w.Topic, idle).Consume()
		require.NoError(t, r.Publisher().Publish(w.Topic, tt.Series(1, 0, backlog)...))
		w.Await(`select count(*) = $1 from `+w.Queue(), backlog)
		w.Exec(`update pgmill.handlers set gone_at = now() where handler = $1`, w.Topic+" 2")

		letters := tt.AwaitEntries(t, r.DeadLetters(), backlog)
		transactions := map[time.Time]bool{}
		for i, letter := range letters {
			require.Equal(t, tt.Series(1, i, i+1)[0].UUID, letter.MessageID)
			transactions[letter.At] = true
		}
		assert.Less(t, len(transactions), backlog/2)
	})
}

func TestStartDoesNotDependOnTheUnroutedRows(t *testing.T) {
	t.Parallel()
	w := tt.NewWorld(t, subject(transport.Local))
	old := w.Applying("other", w.Other).Consume()
	require.NoError(t, old.Publisher().Publish(w.Topic, tt.Event("locked", "a"), tt.Event("free", "b")))
	tt.AwaitEntries(t, old.Unrouted(), 2)
	tx, err := w.Pool.Begin(t.Context())
	require.NoError(t, err)
	defer tx.Rollback(t.Context()) //nolint:errcheck // It is for a test that fails.
	_, err = tx.Exec(t.Context(), `select from pgmill.queue order by msg_id limit 1 for update`)
	require.NoError(t, err)

	w.Applying("book", w.Topic).Consume()
	w.AwaitEffects("book", "free")
	require.NoError(t, tx.Rollback(t.Context()))
	w.AwaitEffects("book", "free", "locked")
}

func TestHealthyMessagesPassFailingOnesWhileTheBrokerIsDown(t *testing.T) {
	t.Parallel()
	for name, fail := range map[string]func(*testenv.Proxy){"cut": (*testenv.Proxy).Cut, "silent": (*testenv.Proxy).Silence} {
		t.Run(name, func(t *testing.T) {
			w := onAMQP(t)
			proxy := startProxy(t, testenv.AMQPURL(t))
			w.Tune = func(c *transport.Config) {
				c.AMQP.URL, c.Consumer.Concurrency, c.Consumer.MaxDeliveries = transport.Secret(proxy.URL()), 1, 1
			}
			w.pauseQueue()
			got := make(chan *message.Message, 50)
			r := w.Open(w.Service).On(w.Topic, func(msg *message.Message) error {
				if strings.Contains(msg.UUID, "/") {
					time.Sleep(5 * time.Millisecond)
					return assert.AnError
				}
				got <- msg
				return nil
			}).Consume()
			require.NoError(t, r.Publisher().Publish(w.Topic, append(tt.Series(50, 0, 50), sequence(0, 50)...)...))
			w.awaitQueued(100)
			fail(proxy)
			w.Exec(`delete from pgmill.pauses`)

			expectNumbers(t, got, 0, 50)
			tt.AwaitEntries(t, r.DeadLetters(), 0)
			proxy.Resume()
		})
	}
}
