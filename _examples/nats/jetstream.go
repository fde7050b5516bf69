package main

import (
	"context"
	"errors"
	"strconv"
	"sync"

	"github.com/ThreeDotsLabs/watermill"
	watermillnats "github.com/ThreeDotsLabs/watermill-nats/v2/pkg/nats"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/nats-io/nats.go"

	"github.com/pgmill/pgmill/transport"
)

// batchSize is how many messages wait for their acks at once. pgmill stores them in one transaction.
const batchSize = 256

// marshaler keeps metadata byte for byte, which NATS headers do not.
var marshaler watermillnats.GobMarshaler

// openJetStream returns a transport on which one stream carries every topic.
func openJetStream(url, stream, service string, logger watermill.LoggerAdapter) (custom transport.Custom, err error) {
	conn, err := nats.Connect(url, nats.MaxReconnects(-1))
	if err != nil {
		return custom, err
	}
	s := &subscriber{service: service, logger: logger}
	if s.js, err = conn.JetStream(); err == nil {
		_, err = s.js.AddStream(&nats.StreamConfig{Name: stream})
	}
	if err == nil {
		s.positions, err = s.js.CreateKeyValue(&nats.KeyValueConfig{Bucket: stream})
	}
	if err == nil {
		custom.Publisher, err = watermillnats.NewPublisherWithNatsConn(conn, watermillnats.PublisherPublishConfig{
			Marshaler: marshaler, SubjectCalculator: watermillnats.DefaultSubjectCalculator,
		}, logger)
	}
	if err != nil {
		conn.Close()
	}
	custom.Subscriber, custom.Topic = s, stream
	return custom, err
}

// subscriber reads a stream from where its service left off. watermill-nats has one
// too, which hands out a message at a time, and after a crash gets later messages
// before those that were never acked.
type subscriber struct {
	js        nats.JetStreamContext
	positions nats.KeyValue // The last sequence number that each service has acked.
	service   string
	logger    watermill.LoggerAdapter
	readers   sync.WaitGroup
}

// Subscribe is called by one replica at a time, and again whenever its channel closes.
func (s *subscriber) Subscribe(ctx context.Context, stream string) (<-chan *message.Message, error) {
	var acked uint64
	position, err := s.positions.Get(s.service)
	if err == nil {
		acked, err = strconv.ParseUint(string(position.Value()), 10, 64)
	}
	if err != nil && !errors.Is(err, nats.ErrKeyNotFound) {
		return nil, err
	}
	sub, err := s.js.SubscribeSync(stream, nats.OrderedConsumer(), nats.StartSequence(acked+1))
	if err != nil {
		return nil, err
	}
	out := make(chan *message.Message, batchSize)
	s.readers.Go(func() {
		defer close(out)
		var err error
		for err == nil {
			err = s.deliverBatch(ctx, sub, out)
		}
		if err = errors.Join(err, sub.Unsubscribe()); ctx.Err() == nil {
			s.logger.Error("The JetStream subscription has ended", err, nil)
		}
	})
	return out, nil
}

func (s *subscriber) deliverBatch(ctx context.Context, sub *nats.Subscription, out chan<- *message.Message) error {
	var batch []*message.Message
	var last *nats.MsgMetadata
	for more := 1; more > 0 && len(batch) < batchSize; more, _, _ = sub.Pending() {
		raw, err := sub.NextMsgWithContext(ctx)
		if err != nil {
			return err
		}
		if last, err = raw.Metadata(); err != nil {
			return err
		}
		msg, err := marshaler.Unmarshal(raw)
		if err != nil { // It names no topic, so pgmill makes it a dead letter.
			msg = message.NewMessage(watermill.NewUUID(), raw.Data)
		}
		batch = append(batch, msg)
	}
	for _, msg := range batch {
		out <- msg
	}
	for _, msg := range batch {
		select {
		case <-msg.Acked():
		case <-msg.Nacked():
			return errors.New("a message was nacked, so the next subscription starts before it")
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	_, err := s.positions.PutString(s.service, strconv.FormatUint(last.Sequence.Stream, 10))
	return err
}

// Close is called after the subscriptions' context has ended. The publisher closes the connection.
func (s *subscriber) Close() error {
	s.readers.Wait()
	return nil
}
