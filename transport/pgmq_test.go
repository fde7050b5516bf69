package transport_test

import (
	"fmt"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/pgmq"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/testenv"
	tt "github.com/pgmill/pgmill/internal/transporttest"
	"github.com/pgmill/pgmill/pgmqpubsub"
	"github.com/pgmill/pgmill/transport"
)

const signedUp = "accounts.signed-up"

// onDefaults returns a world whose services have nothing set but their names.
func onDefaults(t *testing.T) scene {
	t.Parallel()
	w := newScene(t, transport.PGMQQueue)
	w.Tune = func(c *transport.Config) { *c = transport.Config{Service: c.Service} }
	return w
}

// openWith opens a service with pgmq settings of its own.
func (w scene) openWith(service string, settings transport.PGMQConfig) *tt.Replica {
	defer func(tune func(*transport.Config)) { w.Tune = tune }(w.Tune)
	w.Tune = func(c *transport.Config) { *c = transport.Config{Service: service, PGMQ: settings} }
	return w.Open(service)
}

// numbered returns messages of one key, and their ids.
func numbered(from, to int) (msgs []*message.Message, ids []string) {
	for n := from; n < to; n++ {
		msgs, ids = append(msgs, tt.Event(fmt.Sprint(n), "user")), append(ids, fmt.Sprint(n))
	}
	return msgs, ids
}

func (w scene) publishNumbered(r *tt.Replica, from, to int) {
	msgs, _ := numbered(from, to)
	require.NoError(w.T, r.Publisher().Publish(signedUp, msgs...))
}

func (w scene) awaitNumbered(consumer string, from, to int) {
	w.T.Helper()
	_, ids := numbered(from, to)
	w.AwaitEffects(consumer, ids...)
}

func (w scene) rowsInQueue(queue string) (n int) {
	require.NoError(w.T, w.Pool.QueryRow(w.T.Context(), `select count(*) from pgmq.q_`+queue).Scan(&n))
	return n
}

func (w scene) side() *sidepool.Pool {
	side := sidepool.Open(w.Pool)
	w.T.Cleanup(side.Close)
	return side
}

func (w scene) unreachable(configured ...pgmq.Publication) []pgmq.Fault {
	routes, err := pgmq.ReadRoutes(w.T.Context(), w.side())
	require.NoError(w.T, err)
	return routes.Unreachable(configured...)
}

func sendingTo(queues ...string) transport.PGMQConfig {
	return transport.PGMQConfig{Publisher: pgmqpubsub.PublisherConfig{Queues: queues}}
}

func TestServicesWithOnlyTheirNamesGetEachOthersEvents(t *testing.T) {
	w := onDefaults(t)
	billing := w.Open("billing").On(signedUp, tt.Apply("billing"), w.Inbox.Middleware("billing")).Consume()
	w.Open("accounts").On(signedUp, tt.Apply("accounts"), w.Inbox.Middleware("accounts")).Start()
	msgs, _ := numbered(0, 20)
	w.Commit(signedUp, msgs...)
	w.awaitNumbered("billing", 0, 20)
	w.publishNumbered(billing, 20, 21)
	w.awaitNumbered("accounts", 0, 21)
	assert.Empty(t, w.unreachable())
}

func TestEventsWaitForAServiceThatStartsSecond(t *testing.T) {
	w := onDefaults(t)
	accounts := w.Open("accounts").On(w.Other, tt.Apply("accounts")).Start()
	msgs, _ := numbered(0, 20)
	w.Commit(signedUp, msgs...)
	tt.AwaitEntries(t, accounts.Unrouted(), 20)
	w.Open("billing").On(signedUp, tt.Apply("billing"), w.Inbox.Middleware("billing")).Consume()
	w.publishNumbered(accounts, 20, 25)
	w.awaitNumbered("billing", 0, 25)
	assert.Zero(t, w.rowsInQueue("unrouted"))
}

func TestStoppedServiceMissesNothingThatOthersHandle(t *testing.T) {
	w := onDefaults(t)
	w.Open("billing").On(signedUp, tt.Apply("billing"), w.Inbox.Middleware("billing")).Consume().Stop()
	w.publishNumbered(w.Open("accounts").On(signedUp, tt.Apply("accounts"), w.Inbox.Middleware("accounts")).Consume(), 0, 5)
	w.awaitNumbered("accounts", 0, 5)
	w.Open("billing").On(signedUp, tt.Apply("billing"), w.Inbox.Middleware("billing")).Consume()
	w.awaitNumbered("billing", 0, 5)
}

func TestServiceGetsItsOwnEarlyEventsBesideAnother(t *testing.T) {
	w := onDefaults(t)
	w.Open("billing").On(signedUp, tt.Apply("billing"), w.Inbox.Middleware("billing")).Consume()
	accounts := w.Open("accounts").On(signedUp, tt.Apply("accounts"), w.Inbox.Middleware("accounts"))
	w.publishNumbered(accounts, 0, 5)
	w.publishNumbered(accounts.Consume(), 5, 10)
	w.awaitNumbered("billing", 0, 10)
	w.awaitNumbered("accounts", 0, 10)
}

func TestOwnQueueThatWasNeverBoundStillGetsTheServicesEvents(t *testing.T) {
	w := onDefaults(t)
	// This is how a service that only ever used its own queue has left it.
	byName := w.openWith("accounts", sendingTo("accounts"))
	w.publishNumbered(byName, 0, 2)

	accounts := w.Open("accounts")
	w.publishNumbered(accounts, 2, 4)
	assert.Equal(t, []int{4, 2}, []int{w.rowsInQueue("accounts"), w.rowsInQueue("unrouted")})
	w.Open("billing").On(signedUp, tt.Apply("billing"), w.Inbox.Middleware("billing")).Consume()
	w.publishNumbered(accounts, 4, 6)
	require.NoError(t, accounts.Publisher().Publish(w.Topic, tt.Event("both", "user")))

	accounts.On(signedUp, tt.Apply("accounts"), w.Inbox.Middleware("accounts")).On(w.Topic, tt.Apply("accounts"), w.Inbox.Middleware("accounts")).Consume()
	w.publishNumbered(accounts, 6, 7)
	w.AwaitEffects("accounts", "0", "1", "2", "3", "4", "5", "both", "6")
	w.awaitNumbered("billing", 2, 7)
	testenv.Eventually(t, "the queue to be empty", func() bool { return w.rowsInQueue("accounts") == 0 })
	var archived int
	require.NoError(t, w.Pool.QueryRow(t.Context(), `select count(*) from pgmq.a_accounts`).Scan(&archived))
	assert.Equal(t, 8, archived, "each was in the queue once")
	assert.Zero(t, w.rowsInQueue("unrouted"))
}

func TestSecondServiceOnAQueueIsRefused(t *testing.T) {
	w := onDefaults(t)
	shop := transport.PGMQConfig{Publisher: pgmqpubsub.PublisherConfig{Queue: "shop"}}
	refused := func(service string) {
		t.Helper()
		r := w.openWith(service, shop).On(signedUp, tt.Apply(service), w.Inbox.Middleware(service))
		err := r.Run(t.Context(), r.Router)
		require.ErrorIs(t, err, pgmqpubsub.ErrQueueTaken)
		assert.ErrorContains(t, err, "pgmq.publisher.queue")
	}
	first := w.openWith("fulfilment", shop).On(signedUp, tt.Apply("fulfilment"), w.Inbox.Middleware("fulfilment")).Consume()
	w.openWith("fulfilment", shop).On(signedUp, tt.Apply("fulfilment"), w.Inbox.Middleware("fulfilment")).Consume().Stop()
	refused("payments")
	w.publishNumbered(first, 0, 20)
	w.awaitNumbered("fulfilment", 0, 20)
	first.Stop()
	refused("payments")

	renamed := shop
	renamed.Subscriber.FormerService = "fulfilment"
	w.openWith("shipping", renamed).On(signedUp, tt.Apply("shipping"), w.Inbox.Middleware("shipping")).Consume().Stop()
	// A replica with the old name may restart during the deploy, but not after it.
	w.openWith("fulfilment", shop).On(signedUp, tt.Apply("fulfilment"), w.Inbox.Middleware("fulfilment")).Consume().Stop()
	w.openWith("shipping", shop).On(signedUp, tt.Apply("shipping"), w.Inbox.Middleware("shipping")).Consume().Stop()
	refused("fulfilment")

	require.NoError(t, pgmq.TopicQueue("shop").Release(t.Context(), w.side()))
	w.publishNumbered(w.Open("accounts"), 20, 21)
	assert.Equal(t, 1, w.rowsInQueue("unrouted"))
	w.openWith("payments", shop).On(signedUp, tt.Apply("payments"), w.Inbox.Middleware("payments")).Consume()
	w.awaitNumbered("payments", 20, 21)
}

func TestNamedQueueServesAReaderThatIsNotPgmill(t *testing.T) {
	w := onDefaults(t)
	w.publishNumbered(w.openWith("accounts", sendingTo("accounts", "dotnet")).On(signedUp, tt.Apply("accounts"), w.Inbox.Middleware("accounts")).Consume(), 0, 3)
	w.awaitNumbered("accounts", 0, 3)
	var ids []string
	require.NoError(t, w.Pool.QueryRow(t.Context(),
		`select array(select headers->>'messageId' from pgmq.read('dotnet'::text, 30, 10) order by msg_id)`).Scan(&ids))
	assert.Equal(t, []string{"0", "1", "2"}, ids)
}

func TestSubscriptionThatPublishersCannotReachIsNamed(t *testing.T) {
	w := onDefaults(t)
	w.Open("billing").On(signedUp, tt.Apply("billing"), w.Inbox.Middleware("billing")).Consume()
	assert.Empty(t, w.unreachable())
	assert.Len(t, w.unreachable(pgmq.Publication{Service: "accounts", Queues: []string{"accounts"}}), 1)

	// A third service that could reach it does not help, since it publishes other topics.
	w.Open("mailer").On(w.Topic, tt.Apply("mailer")).Consume()
	w.publishNumbered(w.openWith("accounts", sendingTo("accounts")), 0, 1)
	faults := w.unreachable()
	require.Len(t, faults, 1)
	assert.Equal(t, `service "billing" (queue "billing") subscribes to "accounts.signed-up", but the publishers ["accounts"] send only to other queues`, faults[0].Problem)

	w.publishNumbered(w.openWith("accounts", sendingTo("accounts", "billing")), 1, 2)
	assert.Empty(t, w.unreachable())
}

func TestEarlyEventsWaitForAHandlerThatTheirOwnServiceAddsLater(t *testing.T) {
	w := onDefaults(t)
	first := w.Open("accounts").On(w.Other, tt.Apply("unused"))
	w.publishNumbered(first, 0, 5)
	first.Consume()
	w.Await(`select count(*) = 0 from pgmq.q_accounts`)
	first.Stop()

	second := w.Open("accounts").On(signedUp, tt.Apply("accounts"), w.Inbox.Middleware("accounts")).Consume()
	w.publishNumbered(second, 5, 6)
	w.awaitNumbered("accounts", 0, 6)
}
