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
	"github.com/pgmill/pgmill/pgmqpubsub"
	"github.com/pgmill/pgmill/transport"
)

const signedUp = "accounts.signed-up"

// onDefaults returns a world whose services have nothing set but their names.
func onDefaults(t *testing.T) *world {
	t.Parallel()
	w := newWorld(t, transport.PGMQQueue)
	w.tune = func(c *transport.Config) { *c = transport.Config{Service: c.Service} }
	return w
}

// openWith opens a service with pgmq settings of its own.
func (w *world) openWith(service string, settings transport.PGMQConfig) *replica {
	defer func(tune func(*transport.Config)) { w.tune = tune }(w.tune)
	w.tune = func(c *transport.Config) { *c = transport.Config{Service: service, PGMQ: settings} }
	return w.open(service)
}

// applying makes the replica record each signedUp under a consumer's name.
func (r *replica) applying(w *world, consumer string) *replica {
	return r.on(signedUp, apply(consumer), w.inbox.Middleware(consumer))
}

// numbered returns messages of one key, and their ids.
func numbered(from, to int) (msgs []*message.Message, ids []string) {
	for n := from; n < to; n++ {
		msgs, ids = append(msgs, event(fmt.Sprint(n), "user")), append(ids, fmt.Sprint(n))
	}
	return msgs, ids
}

func (r *replica) publishNumbered(from, to int) {
	msgs, _ := numbered(from, to)
	require.NoError(r.t, r.Publisher().Publish(signedUp, msgs...))
}

func (w *world) awaitNumbered(consumer string, from, to int) {
	w.t.Helper()
	_, ids := numbered(from, to)
	w.awaitEffects(consumer, ids...)
}

func (w *world) rowsInQueue(queue string) (n int) {
	require.NoError(w.t, w.pool.QueryRow(w.t.Context(), `select count(*) from pgmq.q_`+queue).Scan(&n))
	return n
}

func (w *world) side() *sidepool.Pool {
	side := sidepool.Open(w.pool)
	w.t.Cleanup(side.Close)
	return side
}

func (w *world) unreachable(configured ...pgmq.Publication) []pgmq.Fault {
	routes, err := pgmq.ReadRoutes(w.t.Context(), w.side())
	require.NoError(w.t, err)
	return routes.Unreachable(configured...)
}

func sendingTo(queues ...string) transport.PGMQConfig {
	return transport.PGMQConfig{Publisher: pgmqpubsub.PublisherConfig{Queues: queues}}
}

func TestServicesWithOnlyTheirNamesGetEachOthersEvents(t *testing.T) {
	w := onDefaults(t)
	billing := w.open("billing").applying(w, "billing").consume()
	w.open("accounts").applying(w, "accounts").start()
	msgs, _ := numbered(0, 20)
	w.commit(signedUp, msgs...)
	w.awaitNumbered("billing", 0, 20)
	billing.publishNumbered(20, 21)
	w.awaitNumbered("accounts", 0, 21)
	assert.Empty(t, w.unreachable())
}

func TestEventsWaitForAServiceThatStartsSecond(t *testing.T) {
	w := onDefaults(t)
	accounts := w.open("accounts").on(w.other, apply("accounts")).start()
	msgs, _ := numbered(0, 20)
	w.commit(signedUp, msgs...)
	awaitEntries(t, accounts.Unrouted(), 20)
	w.open("billing").applying(w, "billing").consume()
	accounts.publishNumbered(20, 25)
	w.awaitNumbered("billing", 0, 25)
	assert.Zero(t, w.rowsInQueue("unrouted"))
}

func TestStoppedServiceMissesNothingThatOthersHandle(t *testing.T) {
	w := onDefaults(t)
	w.open("billing").applying(w, "billing").consume().stop()
	w.open("accounts").applying(w, "accounts").consume().publishNumbered(0, 5)
	w.awaitNumbered("accounts", 0, 5)
	w.open("billing").applying(w, "billing").consume()
	w.awaitNumbered("billing", 0, 5)
}

func TestServiceGetsItsOwnEarlyEventsBesideAnother(t *testing.T) {
	w := onDefaults(t)
	w.open("billing").applying(w, "billing").consume()
	accounts := w.open("accounts").applying(w, "accounts")
	accounts.publishNumbered(0, 5)
	accounts.consume().publishNumbered(5, 10)
	w.awaitNumbered("billing", 0, 10)
	w.awaitNumbered("accounts", 0, 10)
}

func TestOwnQueueThatWasNeverBoundStillGetsTheServicesEvents(t *testing.T) {
	w := onDefaults(t)
	// This is how a service that only ever used its own queue has left it.
	byName := w.openWith("accounts", sendingTo("accounts"))
	byName.publishNumbered(0, 2)

	accounts := w.open("accounts")
	accounts.publishNumbered(2, 4)
	assert.Equal(t, []int{4, 2}, []int{w.rowsInQueue("accounts"), w.rowsInQueue("unrouted")})
	w.open("billing").applying(w, "billing").consume()
	accounts.publishNumbered(4, 6)
	require.NoError(t, accounts.Publisher().Publish(w.topic, event("both", "user")))

	accounts.applying(w, "accounts").on(w.topic, apply("accounts"), w.inbox.Middleware("accounts")).consume()
	accounts.publishNumbered(6, 7)
	w.awaitEffects("accounts", "0", "1", "2", "3", "4", "5", "both", "6")
	w.awaitNumbered("billing", 2, 7)
	testenv.Eventually(t, "the queue to be empty", func() bool { return w.rowsInQueue("accounts") == 0 })
	var archived int
	require.NoError(t, w.pool.QueryRow(t.Context(), `select count(*) from pgmq.a_accounts`).Scan(&archived))
	assert.Equal(t, 8, archived, "each was in the queue once")
	assert.Zero(t, w.rowsInQueue("unrouted"))
}

func TestSecondServiceOnAQueueIsRefused(t *testing.T) {
	w := onDefaults(t)
	shop := transport.PGMQConfig{Publisher: pgmqpubsub.PublisherConfig{Queue: "shop"}}
	refused := func(service string) {
		t.Helper()
		r := w.openWith(service, shop).applying(w, service)
		err := r.Run(r.ctx, r.router)
		require.ErrorIs(t, err, pgmqpubsub.ErrQueueTaken)
		assert.ErrorContains(t, err, "pgmq.publisher.queue")
	}
	first := w.openWith("fulfilment", shop).applying(w, "fulfilment").consume()
	w.openWith("fulfilment", shop).applying(w, "fulfilment").consume().stop()
	refused("payments")
	first.publishNumbered(0, 20)
	w.awaitNumbered("fulfilment", 0, 20)
	first.stop()
	refused("payments")

	renamed := shop
	renamed.Subscriber.FormerService = "fulfilment"
	w.openWith("shipping", renamed).applying(w, "shipping").consume().stop()
	// A replica with the old name may restart during the deploy, but not after it.
	w.openWith("fulfilment", shop).applying(w, "fulfilment").consume().stop()
	w.openWith("shipping", shop).applying(w, "shipping").consume().stop()
	refused("fulfilment")

	require.NoError(t, pgmq.TopicQueue("shop").Release(t.Context(), w.side()))
	w.open("accounts").publishNumbered(20, 21)
	assert.Equal(t, 1, w.rowsInQueue("unrouted"))
	w.openWith("payments", shop).applying(w, "payments").consume()
	w.awaitNumbered("payments", 20, 21)
}

func TestNamedQueueServesAReaderThatIsNotPgmill(t *testing.T) {
	w := onDefaults(t)
	w.openWith("accounts", sendingTo("accounts", "dotnet")).applying(w, "accounts").consume().publishNumbered(0, 3)
	w.awaitNumbered("accounts", 0, 3)
	var ids []string
	require.NoError(t, w.pool.QueryRow(t.Context(),
		`select array(select headers->>'messageId' from pgmq.read('dotnet'::text, 30, 10) order by msg_id)`).Scan(&ids))
	assert.Equal(t, []string{"0", "1", "2"}, ids)
}

func TestSubscriptionThatPublishersCannotReachIsNamed(t *testing.T) {
	w := onDefaults(t)
	w.open("billing").applying(w, "billing").consume()
	assert.Empty(t, w.unreachable())
	assert.Len(t, w.unreachable(pgmq.Publication{Service: "accounts", Queues: []string{"accounts"}}), 1)

	// A third service that could reach it does not help, since it publishes other topics.
	w.open("mailer").on(w.topic, apply("mailer")).consume()
	w.openWith("accounts", sendingTo("accounts")).publishNumbered(0, 1)
	faults := w.unreachable()
	require.Len(t, faults, 1)
	assert.Equal(t, `service "billing" (queue "billing") subscribes to "accounts.signed-up", but the publishers ["accounts"] send only to other queues`, faults[0].Problem)

	w.openWith("accounts", sendingTo("accounts", "billing")).publishNumbered(1, 2)
	assert.Empty(t, w.unreachable())
}
