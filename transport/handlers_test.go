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
	tt "github.com/pgmill/pgmill/internal/transporttest"
	"github.com/pgmill/pgmill/transport"
)

type (
	placed struct{ Step string }
	paid   struct{ Step string }
)

func (w scene) contracts() *envelopemarshal.Marshaler {
	return envelopemarshal.MustNew(envelopemarshal.Contract[placed](w.Topic, 2), envelopemarshal.Contract[paid](w.Other, 1))
}

// emit commits events of one aggregate.
func (w scene) emit(events ...any) {
	for _, e := range events {
		msg, err := w.contracts().Marshal(e)
		require.NoError(w.T, err)
		msg.Metadata.Set("aggregateId", "order-1")
		w.Commit(msg.Metadata["name"], msg)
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
	onTransports(t, []string{transport.Local, transport.PGMQQueue}, func(t *testing.T, w scene) {
		r, contracts := w.Open(w.Service), w.contracts()
		r.Router.AddMiddleware(w.Inbox.PerHandler())
		processor, err := cqrs.NewEventProcessorWithConfig(r.Router, cqrs.EventProcessorConfig{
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
		groups, err := cqrs.NewEventGroupProcessorWithConfig(r.Router, cqrs.EventGroupProcessorConfig{
			Marshaler: contracts, GenerateSubscribeTopic: contracts.GroupProcessorTopic,
			SubscriberConstructor: func(cqrs.EventGroupProcessorSubscriberConstructorParams) (message.Subscriber, error) {
				return r.Subscriber(), nil
			},
		})
		require.NoError(t, err)
		require.NoError(t, groups.AddHandlersGroup("view", cqrs.NewGroupEventHandler(onPlaced("view")), cqrs.NewGroupEventHandler(onPaid("view"))))
		r.Start()

		w.emit(placed{"1"}, paid{"2"}, placed{"3"}, paid{"4"})

		w.AwaitEffects("shipping", "1", "2", "3", "4")
		w.AwaitEffects("mail", "1", "3")
		w.AwaitEffects("view", "1", "2", "3", "4")
	})
}

func TestReceiverRetriesOnlyTheHandlerThatFailed(t *testing.T) {
	onTransports(t, []string{transport.Local, transport.PGMQQueue}, func(t *testing.T, w scene) {
		receiver, err := inboxmiddleware.NewReceiver(inboxmiddleware.ReceiverConfig{}, nil)
		require.NoError(t, err)
		failures := make(chan error, 1)
		failures <- assert.AnError
		close(failures)
		require.NoError(t, receiver.Register(w.Inbox, w.contracts(),
			inboxmiddleware.On("book", onPlaced("shipping")), inboxmiddleware.On("ship", onPaid("shipping")),
			inboxmiddleware.On("mail", func(ctx context.Context, e *placed) error {
				return errors.Join(record(ctx, "mail", e.Step), <-failures)
			}),
		))
		r := w.Open(w.Service)
		require.NoError(t, r.Receive(r.Router, receiver))
		r.Start()

		w.emit(placed{"1"}, paid{"2"})

		w.AwaitEffects("shipping", "1", "2")
		w.AwaitEffects("mail", "1")
	})
}

func TestWaitingMessageReachesTheLastHandlerToSubscribe(t *testing.T) {
	onTransports(t, []string{transport.Local, transport.PGMQQueue}, func(t *testing.T, w scene) {
		r := w.Open(w.Service).Forward()
		w.Commit(w.Topic, tt.Event("waiting", "k"))
		first, err := r.Subscriber().Subscribe(t.Context(), w.Topic)
		require.NoError(t, err)
		select {
		case <-first:
			t.Fatal("a message was delivered before Start")
		case <-time.After(300 * time.Millisecond):
		}
		last, err := r.Subscriber().Subscribe(t.Context(), w.Topic)
		require.NoError(t, err)

		require.NoError(t, r.Transport.Start(t.Context()))

		for _, messages := range []<-chan *message.Message{first, last} {
			msg := tt.Receive(t, messages)
			assert.Equal(t, "waiting", msg.UUID)
			msg.Ack()
		}
		_, err = r.Subscriber().Subscribe(t.Context(), w.Other)
		require.ErrorIs(t, err, pgmill.ErrConfig)
		require.NoError(t, r.Subscriber().Close())
		assert.Nil(t, tt.Receive(t, last), "the channel is closed")
	})
}

func TestMessageWaitsForAHandlerThatHasStopped(t *testing.T) {
	onTransports(t, []string{transport.Local, transport.PGMQQueue}, func(t *testing.T, w scene) {
		got := make(chan *message.Message, 8)
		r := w.Open(w.Service).On(w.Other, tt.Collect(got))
		stopped := r.Router.AddConsumerHandler("stops", w.Topic, r.Subscriber(), tt.Collect(got))
		r.Consume()
		stopped.Stop()
		tt.Receive(t, stopped.Stopped())
		r.Forward()

		w.Commit(w.Other, tt.Event("other", "b"))
		w.Commit(w.Topic, tt.Event("waits", "a"))
		assert.Equal(t, "other", tt.Receive(t, got).UUID)
		r.Stop()

		w.Open(w.Service).On(w.Topic, tt.Apply("book"), w.Inbox.Middleware("book")).On(w.Other, tt.Collect(got)).Start()
		w.AwaitEffects("book", "waits")
	})
}

func TestPublisherOutlivesAHandlerThatClosesIt(t *testing.T) {
	onTransports(t, []string{transport.Local, transport.PGMQQueue}, func(t *testing.T, w scene) {
		r := w.Open(w.Service).On(w.Topic, tt.Apply("book"), w.Inbox.Middleware("book")).Start()

		require.NoError(t, r.Publisher().Close())
		w.Commit(w.Topic, tt.Event("1", "k"))

		w.AwaitEffects("book", "1")
		pool := r.Publisher().(interface{ Pool() *pgxpool.Pool }).Pool()
		assert.Same(t, w.Pool, pool, "the forwarder hands over in one transaction")
	})
}

func TestPublishInATransactionIsRefusedWhereItCannotRollBack(t *testing.T) {
	onTransports(t, []string{transport.AMQP}, func(t *testing.T, w scene) {
		publisher := w.Open(w.Service).Publisher()

		err := pgmill.InTx(t.Context(), w.Pool, func(ctx context.Context, _ pgx.Tx) error {
			return publisher.Publish(w.Topic, message.NewMessageWithContext(ctx, "1", nil))
		})

		require.ErrorIs(t, err, pgmill.ErrConfig)
		assert.ErrorContains(t, err, "outbox")
	})
}

func TestMisuseFailsAtStart(t *testing.T) {
	t.Parallel()
	w := newScene(t, transport.SQL)

	nameless := w.Open("").On(w.Topic, tt.Apply("book"))
	assert.ErrorContains(t, nameless.Run(t.Context(), nameless.Router), "service")

	_, err := w.Open(w.Service).Subscriber().Subscribe(t.Context(), "ordering.*")
	assert.ErrorIs(t, err, pgmill.ErrConfig)

	receiver, err := inboxmiddleware.NewReceiver(inboxmiddleware.ReceiverConfig{}, nil)
	require.NoError(t, err)
	r := w.Open(w.Service)
	assert.ErrorIs(t, r.Receive(r.Router, receiver), pgmill.ErrConfig)
	require.NoError(t, receiver.Register(w.Inbox, w.contracts(), inboxmiddleware.On("book", onPlaced("shipping"))))
	require.NoError(t, r.Receive(r.Router, receiver))
	require.NoError(t, receiver.Register(w.Inbox, w.contracts(), inboxmiddleware.On("ship", onPaid("shipping"))))
	assert.ErrorContains(t, r.Run(t.Context(), r.Router), w.Other)

	for name, key := range map[string]string{transport.AMQP: "amqp.url", transport.PGMQQueue: "pgmq is not installed", "kafka": "transport"} {
		_, err = transport.Open(t.Context(), w.Pool, transport.Config{Transport: name}, nil)
		assert.ErrorContains(t, err, key)
	}
	_, err = transport.Open(t.Context(), testenv.Connect(t, testenv.BareURL(t)), transport.Config{Transport: transport.SQL}, nil)
	assert.ErrorIs(t, err, pgmill.ErrNotMigrated)
}

func TestRegisteredTransportCarriesMessages(t *testing.T) {
	t.Parallel()
	w := newScene(t, transport.Local)
	w.Transport = w.Service
	factory := func(context.Context, *pgxpool.Pool, transport.Config, watermill.LoggerAdapter) (transport.Custom, error) {
		pubSub := gochannel.NewGoChannel(gochannel.Config{}, nil)
		return transport.Custom{Publisher: pubSub, Subscriber: pubSub}, nil
	}
	require.NoError(t, transport.Register(w.Transport, factory))
	require.ErrorIs(t, transport.Register(transport.AMQP, factory), pgmill.ErrConfig)
	w.Open(w.Service).On(w.Topic, tt.Apply("book"), w.Inbox.Middleware("book")).On(w.Topic, tt.Apply("mail"), w.Inbox.Middleware("mail")).Start()

	w.Commit(w.Topic, tt.Event("1", "k"))

	w.AwaitEffects("book", "1")
	w.AwaitEffects("mail", "1")
}
