package envelopemarshal_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/pgmill/pgmill/envelopemarshal"
)

type OrderPlacedV1 struct {
	OrderID string `json:"orderId"`
	Euros   int    `json:"euros"`
}

type OrderPlaced struct {
	OrderID string `json:"orderId"`
	Cents   int    `json:"cents"`
}

func (e OrderPlaced) EnvelopeAggregate() (string, string) { return "Order", e.OrderID }

var events = envelopemarshal.MustNew(
	envelopemarshal.Contract[OrderPlacedV1]("ordering.order-placed", 1),
	envelopemarshal.Contract[OrderPlaced]("ordering.order-placed", 2),
	envelopemarshal.Upcast(func(old OrderPlacedV1) (OrderPlaced, error) {
		return OrderPlaced{OrderID: old.OrderID, Cents: old.Euros * 100}, nil
	}),
)

// An event of an old version goes over a cqrs bus to a handler of the newest.
func Example() {
	ctx := context.Background()
	pubSub := gochannel.NewGoChannel(gochannel.Config{BlockPublishUntilSubscriberAck: true}, nil)
	router, err := message.NewRouter(message.RouterConfig{}, watermill.NopLogger{})
	check(err)

	bus, err := cqrs.NewEventBusWithConfig(pubSub, cqrs.EventBusConfig{
		Marshaler:            events,
		GeneratePublishTopic: events.EventBusTopic,
	})
	check(err)
	processor, err := cqrs.NewEventProcessorWithConfig(router, cqrs.EventProcessorConfig{
		Marshaler:              events,
		GenerateSubscribeTopic: events.EventProcessorTopic,
		SubscriberConstructor: func(cqrs.EventProcessorSubscriberConstructorParams) (message.Subscriber, error) {
			return pubSub, nil
		},
	})
	check(err)
	check(processor.AddHandlers(cqrs.NewEventHandler("billing.invoice", func(_ context.Context, e *OrderPlaced) error {
		fmt.Println("invoice", e.OrderID, "for", e.Cents, "cents")
		return nil
	})))

	go func() {
		defer router.Close()
		<-router.Running()
		check(bus.Publish(ctx, OrderPlacedV1{OrderID: "o-1", Euros: 12}))
	}()
	check(router.Run(ctx))
	// Output: invoice o-1 for 1200 cents
}

func ExampleDerived() {
	type HTTPCallbackReceivedV2 struct{}

	contracts, err := envelopemarshal.New(envelopemarshal.Derived[HTTPCallbackReceivedV2]("Webhooks"))
	check(err)
	fmt.Println(contracts.Versions())
	// Output: map[webhooks.http-callback-received:[2]]
}

var protobuf = envelopemarshal.Codec{
	ContentType: "application/x-protobuf",
	Marshal:     func(v any) ([]byte, error) { return proto.Marshal(v.(proto.Message)) },
	Unmarshal:   func(payload []byte, v any) error { return proto.Unmarshal(payload, v.(proto.Message)) },
}

func ExampleEncode() {
	contracts, err := envelopemarshal.New(
		envelopemarshal.Encode(protobuf, envelopemarshal.Contract[*durationpb.Duration]("timers.elapsed", 1)),
	)
	check(err)
	msg, err := contracts.Marshal(durationpb.New(time.Minute))
	check(err)
	fmt.Printf("%s %x\n", msg.Metadata.Get("contentType"), msg.Payload)
	// Output: application/x-protobuf 083c
}

func ExampleEnvelope() {
	msg, err := envelopemarshal.Envelope{
		MessageID:  "0199c2a4-7b1e-7c3d-8e5f-1a2b3c4d5e6f",
		Name:       "ordering.order-placed",
		OccurredAt: time.Date(2026, 9, 13, 12, 0, 0, 0, time.UTC),
		Payload:    []byte(`{"orderId":"o-1","euros":12}`),
	}.Message()
	check(err)
	fmt.Println(msg.Metadata.Get("occurredAt"))

	delete(msg.Metadata, "occurredAt")
	_, err = envelopemarshal.FromMessage(msg)
	fmt.Println(err)
	// Output:
	// 2026-09-13T12:00:00.0000000+00:00
	// envelopemarshal: header occurredAt is missing, want an RFC 3339 time
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
