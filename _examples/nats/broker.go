package main

import (
	"context"
	"errors"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-nats/v2/pkg/nats"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/nats-io/nats-server/v2/server"
)

// topic names the stream too, so it can have no dot.
const topic = "orders"

// broker is an embedded JetStream server with a watermill-nats publisher.
type broker struct {
	server    *server.Server
	publisher *nats.Publisher
}

func startBroker(dir string) (*broker, error) {
	s, err := server.NewServer(&server.Options{Host: "127.0.0.1", Port: server.RANDOM_PORT, JetStream: true, StoreDir: dir, NoSigs: true})
	if err != nil {
		return nil, err
	}
	s.Start()
	if !s.ReadyForConnections(time.Minute) {
		s.Shutdown()
		return nil, errors.New("the NATS server did not start")
	}
	publisher, err := nats.NewPublisher(nats.PublisherConfig{
		URL: s.ClientURL(),
		// The forwarder repeats a message under the same id, so JetStream can drop the repeat.
		JetStream: nats.JetStreamConfig{AutoProvision: true, TrackMsgId: true},
	}, watermill.NopLogger{})
	if err != nil {
		s.Shutdown()
		return nil, err
	}
	return &broker{s, publisher}, nil
}

// read returns the first n messages of the stream.
func (b *broker) read(ctx context.Context, n int) (got []*message.Message, err error) {
	subscriber, err := nats.NewSubscriber(nats.SubscriberConfig{
		URL: b.server.ClientURL(), JetStream: nats.JetStreamConfig{AutoProvision: true},
	}, watermill.NopLogger{})
	if err != nil {
		return nil, err
	}
	defer subscriber.Close()
	messages, err := subscriber.Subscribe(ctx, topic)
	if err != nil {
		return nil, err
	}
	for msg := range messages {
		msg.Ack()
		if got = append(got, msg); len(got) == n {
			return got, nil
		}
	}
	return got, errors.Join(errors.New("the subscription ended early"), ctx.Err())
}

func (b *broker) close() {
	_ = b.publisher.Close()
	b.server.Shutdown()
	b.server.WaitForShutdown()
}
