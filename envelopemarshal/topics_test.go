package envelopemarshal_test

import (
	"context"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	em "github.com/pgmill/pgmill/envelopemarshal"
)

// road is a router on an in-memory Pub/Sub. It reports each handler's outcome
// and then acks, so that no failure is delivered again.
type road struct {
	*gochannel.GoChannel
	router   *message.Router
	outcomes chan error
	handled  chan any
}

func newRoad(t *testing.T) *road {
	router, err := message.NewRouter(message.RouterConfig{}, watermill.NopLogger{})
	require.NoError(t, err)
	r := &road{gochannel.NewGoChannel(gochannel.Config{}, nil), router, make(chan error, 8), make(chan any, 8)}
	router.AddMiddleware(pgmill.ReportErrors, func(next message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			_, err := next(msg)
			r.outcomes <- err
			return nil, nil
		}
	})
	return r
}

func (r *road) run(t *testing.T) {
	stopped := make(chan error)
	go func() { stopped <- r.router.Run(t.Context()) }()
	t.Cleanup(func() { assert.NoError(t, receive(t, stopped)) })
	receive(t, r.router.Running())
}

func record[T any](r *road) func(context.Context, *T) error {
	return func(_ context.Context, v *T) error {
		r.handled <- *v
		return nil
	}
}

func receive[T any](t *testing.T, from <-chan T) (v T) {
	t.Helper()
	select {
	case v = <-from:
	case <-time.After(time.Minute):
		t.Fatal("nothing arrived")
	}
	return v
}

// commandRoad handles PricedV3 in the one processor that always acks a name it
// does not expect.
func commandRoad(t *testing.T) (*road, *cqrs.CommandProcessor) {
	r := newRoad(t)
	processor, err := cqrs.NewCommandProcessorWithConfig(r.router, cqrs.CommandProcessorConfig{
		GenerateSubscribeTopic: catalog.CommandProcessorTopic,
		SubscriberConstructor:  func(cqrs.CommandProcessorSubscriberConstructorParams) (message.Subscriber, error) { return r, nil },
		Marshaler:              catalog,
	})
	require.NoError(t, err)
	require.NoError(t, processor.AddHandlers(cqrs.NewCommandHandler("price", record[PricedV3](r))))
	r.run(t)
	return r, processor
}

func TestAnOldVersionReachesTheNewestHandler(t *testing.T) {
	t.Parallel()
	r, _ := commandRoad(t)
	bus, err := cqrs.NewCommandBusWithConfig(r, cqrs.CommandBusConfig{GeneratePublishTopic: catalog.CommandBusTopic, Marshaler: catalog})
	require.NoError(t, err)
	require.NoError(t, bus.Send(t.Context(), PricedV1{2}))
	assert.Equal(t, PricedV3{200, "EUR"}, receive(t, r.handled))
}

func TestAProcessorNeverAcksWhatItCouldNotRead(t *testing.T) {
	t.Parallel()
	r, _ := commandRoad(t)
	require.NoError(t, r.Publish("catalog.priced", marshal(t, catalog, PricedV3{}, "version", "4")))
	assert.ErrorIs(t, receive(t, r.outcomes), em.ErrUnknownVersion)
	require.NoError(t, r.Publish("catalog.priced", marshal(t, catalog, PricedV3{}, "name", "")))
	requireBadHeader(t, receive(t, r.outcomes), "name")
	assert.Empty(t, r.handled)
}

func TestAHandlerOfAnOldOrUnknownTypeIsRefused(t *testing.T) {
	t.Parallel()
	r, processor := commandRoad(t)
	assert.ErrorIs(t, processor.AddHandlers(cqrs.NewCommandHandler("old", record[PricedV2](r))), pgmill.ErrConfig)
	assert.ErrorIs(t, processor.AddHandlers(cqrs.NewCommandHandler("unknown", record[Level2Reached](r))), em.ErrUnknownContract)
}

func TestAGroupReadsAllOfItsNames(t *testing.T) {
	t.Parallel()
	r := newRoad(t)
	processor, err := cqrs.NewEventGroupProcessorWithConfig(r.router, cqrs.EventGroupProcessorConfig{
		GenerateSubscribeTopic: catalog.GroupProcessorTopic,
		SubscriberConstructor: func(cqrs.EventGroupProcessorSubscriberConstructorParams) (message.Subscriber, error) {
			return em.MergeTopics(r), nil
		},
		Marshaler: catalog,
	})
	require.NoError(t, err)
	require.NoError(t, processor.AddHandlersGroup("search",
		cqrs.NewGroupEventHandler(record[Withdrawn](r)), cqrs.NewGroupEventHandler(record[PricedV3](r))))
	r.run(t)

	bus, err := cqrs.NewEventBusWithConfig(r, cqrs.EventBusConfig{GeneratePublishTopic: catalog.EventBusTopic, Marshaler: catalog})
	require.NoError(t, err)
	require.NoError(t, bus.Publish(t.Context(), PricedV2{5}))
	require.NoError(t, bus.Publish(t.Context(), Withdrawn{"mug"}))
	assert.ElementsMatch(t, []any{PricedV3{5, "EUR"}, Withdrawn{"mug"}}, []any{receive(t, r.handled), receive(t, r.handled)})
}

func TestAMergedSubscriberClosesWithAMessageUnread(t *testing.T) {
	t.Parallel()
	pubSub := gochannel.NewGoChannel(gochannel.Config{}, nil)
	sub := em.MergeTopics(pubSub)
	messages, err := sub.Subscribe(t.Context(), "a,b")
	require.NoError(t, err)
	require.NoError(t, pubSub.Publish("a", message.NewMessage("1", nil)))
	require.NoError(t, pubSub.Publish("b", message.NewMessage("2", nil)))
	receive(t, messages).Ack()

	require.NoError(t, sub.Close())
	assert.Nil(t, receive(t, messages))
	_, err = sub.Subscribe(t.Context(), "a")
	assert.ErrorIs(t, err, pgmill.ErrClosed)
}

func TestLineageFollowsAChainOfHandlers(t *testing.T) {
	t.Parallel()
	r := newRoad(t)
	for from, to := range map[string]string{"first": "second", "second": "third"} {
		r.router.AddConsumerHandler(from, from, r, func(msg *message.Message) error {
			return em.WithLineage(r).Publish(to, message.NewMessageWithContext(msg.Context(), to, nil))
		})
	}
	last, err := r.Subscribe(t.Context(), "third")
	require.NoError(t, err)
	r.run(t)

	require.NoError(t, r.Publish("first", message.NewMessage("first", nil)))
	assert.Equal(t, message.Metadata{"correlation_id": "first", "causation_id": "second"}, receive(t, last).Metadata)
}
