package intake

import (
	"cmp"
	"context"
	"maps"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/wire"
)

// These are named as Watermill names its own, since a message may have metadata with pgmill's usual prefix.
const topicHeader, sentHeader = "_pgmill_topic", "_pgmill_sent"

// SharedPublisher sends every message on one topic, with its own in a header.
// Watermill keeps order only within a topic.
type SharedPublisher struct {
	message.Publisher
	Topic string
}

// Publish implements message.Publisher.
func (p SharedPublisher) Publish(topic string, messages ...*message.Message) error {
	marked, now := make([]*message.Message, len(messages)), time.Now().Format(time.RFC3339Nano)
	for i, msg := range messages {
		id := wire.ID(msg)
		marked[i] = message.NewMessageWithContext(msg.Context(), id, msg.Payload)
		maps.Copy(marked[i].Metadata, wire.Outgoing(msg, id))
		marked[i].Metadata[topicHeader], marked[i].Metadata[sentHeader] = topic, now
	}
	return p.Publisher.Publish(p.Topic, marked...)
}

// wanted returns, under their own topics, the messages of a shared topic that any
// replica had a handler for when they were sent, or has now. It also keeps those
// that name no topic, so that they become dead letters.
func (s *Stream) wanted(ctx context.Context, batch []Delivery) ([]Delivery, error) {
	topics, sent := make([]string, len(batch)), make([]time.Time, len(batch))
	for i, d := range batch {
		msg := d.detached()
		topics[i] = failure.Storable(cmp.Or(msg.Metadata[topicHeader], msg.Metadata[wire.Name]))
		sent[i], _ = time.Parse(time.RFC3339Nano, msg.Metadata[sentHeader])
		msg.Metadata = maps.Clone(msg.Metadata)
		delete(msg.Metadata, topicHeader)
		delete(msg.Metadata, sentHeader)
		batch[i].Topic, batch[i].Message = topics[i], msg
	}
	for {
		var kept []int
		b := sidepool.NewBatch()
		b.Queue(s.Schema.SQL(wantedSQL), s.Service, topics, sent).Query(func(rows pgx.Rows) (err error) {
			kept, err = pgx.CollectRows(rows, pgx.RowTo[int])
			return err
		})
		err := s.DB.Send(ctx, b)
		if err == nil {
			wanted := make([]Delivery, len(kept))
			for i, n := range kept {
				wanted[i] = batch[n-1]
			}
			return wanted, nil
		}
		if !s.outage.Wait(ctx, err) {
			return nil, err
		}
	}
}
