package transport_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/envelopemarshal"
	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/transport"
)

type (
	placed struct{ Step string }
	paid   struct{ Step string }
)

func (w *world) contracts() *envelopemarshal.Marshaler {
	return envelopemarshal.MustNew(envelopemarshal.Contract[placed](w.topic, 2), envelopemarshal.Contract[paid](w.other, 1))
}

// emit commits events of one aggregate.
func (w *world) emit(events ...any) {
	for _, e := range events {
		msg, err := w.contracts().Marshal(e)
		require.NoError(w.t, err)
		msg.Metadata.Set("aggregateId", "order-1")
		w.commit(msg.Metadata["name"], msg)
	}
}

func record(ctx context.Context, consumer, step string) error {
	_, err := pgmill.Tx(ctx).Exec(ctx, `insert into effects (consumer, id) values ($1, $2)`, consumer, step)
	return err
}

func onPlaced(consumer string) func(context.Context, *placed) error {
	return func(ctx context.Context, e *placed) error { return record(ctx, consumer, e.Step) }
}

func onPaid(consumer string) func(context.Context, *paid) error {
	return func(ctx context.Context, e *paid) error { return record(ctx, consumer, e.Step) }
}

func TestEveryCQRSHandlerGetsItsEventsInOrder(t *testing.T) {
	onRoads(t, []string{transport.Local, transport.PGMQQueue}, func(t *testing.T, w *world) {
		r, contracts := w.open(w.service), w.contracts()
		r.router.AddMiddleware(w.inbox.PerHandler())
		processor, err := cqrs.NewEventProcessorWithConfig(r.router, cqrs.EventProcessorConfig{
			Marshaler: contracts, GenerateSubscribeTopic: contracts.EventProcessorTopic,
			SubscriberConstructor: func(cqrs.EventProcessorSubscriberConstructorParams) (message.Subscriber, error) {
				return r.Subscriber(), nil
			},
		})
		require.NoError(t, err)
		require.NoError(t, processor.AddHandlers(
			cqrs.NewEventHandler("book", onPlaced("shipping")), cqrs.NewEventHandler("ship", onPaid("shipping")),
			cqrs.NewEventHandler("mail", onPlaced("mail")),
		))
		groups, err := cqrs.NewEventGroupProcessorWithConfig(r.router, cqrs.EventGroupProcessorConfig{
			Marshaler: contracts, GenerateSubscribeTopic: contracts.GroupProcessorTopic,
			SubscriberConstructor: func(cqrs.EventGroupProcessorSubscriberConstructorParams) (message.Subscriber, error) {
				return r.Subscriber(), nil
			},
		})
		require.NoError(t, err)
		require.NoError(t, groups.AddHandlersGroup("view", cqrs.NewGroupEventHandler(onPlaced("view")), cqrs.NewGroupEventHandler(onPaid("view"))))
		r.start()

		w.emit(placed{"1"}, paid{"2"}, placed{"3"}, paid{"4"})

		w.awaitEffects("shipping", "1", "2", "3", "4")
		w.awaitEffects("mail", "1", "3")
		w.awaitEffects("view", "1", "2", "3", "4")
	})
}

func TestReceiverRetriesOnlyTheHandlerThatFailed(t *testing.T) {
	onRoads(t, []string{transport.Local, transport.PGMQQueue}, func(t *testing.T, w *world) {
		receiver, err := inboxmiddleware.NewReceiver(inboxmiddleware.ReceiverConfig{}, nil)
		require.NoError(t, err)
		failures := make(chan error, 1)
		failures <- assert.AnError
		close(failures)
		require.NoError(t, receiver.Register(w.inbox, w.contracts(),
			inboxmiddleware.On("book", onPlaced("shipping")), inboxmiddleware.On("ship", onPaid("shipping")),
			inboxmiddleware.On("mail", func(ctx context.Context, e *placed) error {
				return errors.Join(record(ctx, "mail", e.Step), <-failures)
			}),
		))
		r := w.open(w.service)
		require.NoError(t, r.Receive(r.router, receiver))
		r.start()

		w.emit(placed{"1"}, paid{"2"})

		w.awaitEffects("shipping", "1", "2")
		w.awaitEffects("mail", "1")
	})
}

func TestWaitingMessageReachesTheLastHandlerToSubscribe(t *testing.T) {
	onRoads(t, []string{transport.Local, transport.PGMQQueue}, func(t *testing.T, w *world) {
		r := w.open(w.service).forward()
		w.commit(w.topic, event("waiting", "k"))
		first, err := r.Subscriber().Subscribe(t.Context(), w.topic)
		require.NoError(t, err)
		select {
		case <-first:
			t.Fatal("a message was delivered before Start")
		case <-time.After(300 * time.Millisecond):
		}
		last, err := r.Subscriber().Subscribe(t.Context(), w.topic)
		require.NoError(t, err)

		require.NoError(t, r.Start(t.Context()))

		for _, messages := range []<-chan *message.Message{first, last} {
			msg := receive(t, messages)
			assert.Equal(t, "waiting", msg.UUID)
			msg.Ack()
		}
		_, err = r.Subscriber().Subscribe(t.Context(), w.other)
		require.ErrorIs(t, err, pgmill.ErrConfig)
		require.NoError(t, r.Subscriber().Close())
		assert.Nil(t, receive(t, last), "the channel is closed")
	})
}

func TestMessageWaitsForAHandlerThatHasStopped(t *testing.T) {
	onRoads(t, []string{transport.Local, transport.PGMQQueue}, func(t *testing.T, w *world) {
		got := make(chan *message.Message, 8)
		r := w.open(w.service).on(w.other, collect(got))
		stopped := r.router.AddConsumerHandler("stops", w.topic, r.Subscriber(), collect(got))
		r.consume()
		stopped.Stop()
		receive(t, stopped.Stopped())
		r.forward()

		w.commit(w.other, event("other", "b"))
		w.commit(w.topic, event("waits", "a"))
		assert.Equal(t, "other", receive(t, got).UUID)
		r.stop()

		w.open(w.service).on(w.topic, apply("book"), w.inbox.Middleware("book")).on(w.other, collect(got)).start()
		w.awaitEffects("book", "waits")
	})
}

func TestPublisherOutlivesAHandlerThatClosesIt(t *testing.T) {
	onRoads(t, []string{transport.Local, transport.PGMQQueue}, func(t *testing.T, w *world) {
		r := w.open(w.service).on(w.topic, apply("book"), w.inbox.Middleware("book")).start()

		require.NoError(t, r.Publisher().Close())
		w.commit(w.topic, event("1", "k"))

		w.awaitEffects("book", "1")
		pool := r.Publisher().(interface{ Pool() *pgxpool.Pool }).Pool()
		assert.Same(t, w.pool, pool, "the forwarder hands over in one transaction")
	})
}

func TestPublishInATransactionIsRefusedWhereItCannotRollBack(t *testing.T) {
	onRoads(t, []string{transport.AMQP}, func(t *testing.T, w *world) {
		publisher := w.open(w.service).Publisher()

		err := pgmill.InTx(t.Context(), w.pool, func(ctx context.Context, _ pgx.Tx) error {
			return publisher.Publish(w.topic, message.NewMessageWithContext(ctx, "1", nil))
		})

		require.ErrorIs(t, err, pgmill.ErrConfig)
		assert.ErrorContains(t, err, "outbox")
	})
}

func TestMisuseFailsAtStart(t *testing.T) {
	t.Parallel()
	w := newWorld(t, transport.SQL)

	nameless := w.open("").on(w.topic, apply("book"))
	assert.ErrorContains(t, nameless.Run(t.Context(), nameless.router), "service")

	_, err := w.open(w.service).Subscriber().Subscribe(t.Context(), "ordering.*")
	assert.ErrorIs(t, err, pgmill.ErrConfig)

	receiver, err := inboxmiddleware.NewReceiver(inboxmiddleware.ReceiverConfig{}, nil)
	require.NoError(t, err)
	r := w.open(w.service)
	assert.ErrorIs(t, r.Receive(r.router, receiver), pgmill.ErrConfig)
	require.NoError(t, receiver.Register(w.inbox, w.contracts(), inboxmiddleware.On("book", onPlaced("shipping"))))
	require.NoError(t, r.Receive(r.router, receiver))
	require.NoError(t, receiver.Register(w.inbox, w.contracts(), inboxmiddleware.On("ship", onPaid("shipping"))))
	assert.ErrorContains(t, r.Run(t.Context(), r.router), w.other)

	for road, key := range map[string]string{transport.AMQP: "amqp.url", transport.PGMQQueue: "pgmq.publisher.queue", "kafka": "transport"} {
		_, err = transport.Open(t.Context(), w.pool, transport.Config{Transport: road}, nil)
		assert.ErrorContains(t, err, key)
	}
	_, err = transport.Open(t.Context(), testenv.Connect(t, testenv.BareURL(t)), transport.Config{Transport: transport.SQL}, nil)
	assert.ErrorIs(t, err, pgmill.ErrNotMigrated)
}

func TestRegisteredTransportCarriesMessages(t *testing.T) {
	t.Parallel()
	w := newWorld(t, transport.Local)
	w.road = w.service
	factory := func(context.Context, *pgxpool.Pool, transport.Config, watermill.LoggerAdapter) (transport.Custom, error) {
		pubSub := gochannel.NewGoChannel(gochannel.Config{}, nil)
		return transport.Custom{Publisher: pubSub, Subscriber: pubSub}, nil
	}
	require.NoError(t, transport.Register(w.road, factory))
	require.ErrorIs(t, transport.Register(transport.AMQP, factory), pgmill.ErrConfig)
	w.open(w.service).on(w.topic, apply("book"), w.inbox.Middleware("book")).on(w.topic, apply("mail"), w.inbox.Middleware("mail")).start()

	w.commit(w.topic, event("1", "k"))

	w.awaitEffects("book", "1")
	w.awaitEffects("mail", "1")
}
