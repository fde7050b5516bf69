package amqproad

import (
	"fmt"
	"sync"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pgmill/pgmill/internal/memo"
	"github.com/pgmill/pgmill/internal/telemetry"
	"github.com/pgmill/pgmill/internal/wire"
	"github.com/pgmill/pgmill/transport/internal/dispatch"
)

type publisher struct {
	client   *client
	topology topology
	logger   watermill.LoggerAdapter
	topics   memo.Map[string, *topicState]
}

type topicState struct {
	place  *telemetry.Place
	warned sync.Once
}

// Publish returns nil once every message is durably in a queue, be it the
// unrouted one. After an error, any of them may be.
func (p *publisher) Publish(topic string, messages ...*message.Message) error {
	if err := checkTopic(topic); err != nil || len(messages) == 0 {
		return err
	}
	parcels, err := p.pack(topic, messages)
	if err != nil {
		return err
	}
	ctx, state := messages[0].Context(), p.state(topic)
	op := state.place.Send(ctx, len(messages))
	err = p.client.do(ctx, func(ch *channel) error {
		unrouted, err := p.send(ch, topic, parcels)
		if unrouted > 0 {
			state.place.SetAside(ctx, telemetry.Unrouted, unrouted)
			state.warned.Do(func() {
				p.logger.Info("No queue is bound to the topic, keeping its messages as unrouted",
					watermill.LogFields{"topic": topic, "queue": p.topology.unroutedQueue()})
			})
		}
		return err
	})
	op.End(ctx, err)
	if err != nil {
		return fmt.Errorf("pgmill: publish to %q over AMQP: %w", topic, err)
	}
	return nil
}

func (p *publisher) state(topic string) *topicState {
	return p.topics.Get(topic, func() *topicState { return &topicState{place: telemetry.At(system, topic)} })
}

func (p *publisher) pack(topic string, messages []*message.Message) ([]parcel, error) {
	parcels := make([]parcel, len(messages))
	var version, exchange string
	for i, msg := range messages {
		if err := dispatch.CheckOutgoing(msg, p.client.config.MaxMessageBytes); err != nil {
			return nil, err
		}
		if v := msg.Metadata[wire.Version]; i == 0 || v != version {
			version, exchange = v, exchangeOf(topic, v)
		}
		id := wire.ID(msg)
		parcels[i] = parcel{address{exchange, topic}, encode(id, wire.Outgoing(msg, id), msg.Payload)}
		if err := checkHeaders(id, &parcels[i].Publishing); err != nil {
			return nil, err
		}
	}
	return parcels, nil
}

// send publishes parcels, and moves those that come back to the unrouted queue.
func (p *publisher) send(ch *channel, topic string, parcels []parcel) (unrouted int, err error) {
	for i := range parcels {
		if i == 0 || parcels[i].exchange != parcels[i-1].exchange {
			if err := p.topology.declareExchange(ch, parcels[i].exchange); err != nil {
				return 0, err
			}
		}
	}
	returned, err := ch.send(parcels)
	if err != nil || len(returned) == 0 {
		return 0, err
	}
	kept := make([]amqp.Publishing, len(returned))
	for i, r := range returned {
		kept[i] = shelve(amqp.Publishing{
			Headers: r.Headers, Body: r.Body, MessageId: r.MessageId, ContentType: r.ContentType, DeliveryMode: amqp.Persistent,
		}, topic)
	}
	if err := p.topology.keep(ch, p.topology.unroutedQueue(), kept...); err != nil {
		return 0, err
	}
	return len(kept), nil
}

// Close gives calls in flight five seconds, and disconnects.
func (p *publisher) Close() error {
	p.client.close()
	return nil
}
