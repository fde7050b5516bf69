package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/telemetry"
	"github.com/pgmill/pgmill/internal/wire"
	"github.com/pgmill/pgmill/transport/internal/outgoing"
)

type publisher struct{ *Broker }

type topicState struct {
	place  *telemetry.Place
	warned sync.Once
}

func (b *Broker) state(topic string) *topicState {
	return b.topics.Get(topic, func() *topicState { return &topicState{place: telemetry.At(system, topic)} })
}

// Address is equal for the publishers to one broker.
func (p publisher) Address() string { return "amqp:" + p.config.address() }

// ReportsEach tells a forwarder that Publish returns a failure.Each.
func (publisher) ReportsEach(outer message.Publisher) bool {
	_, unwrapped := outer.(publisher)
	return unwrapped
}

// Publish returns nil once every message is durably in a queue, or kept as
// unrouted. A message that has failed may still arrive.
func (p publisher) Publish(topic string, messages ...*message.Message) error {
	if err := checkTopic(topic); err != nil || len(messages) == 0 {
		return err
	}
	ctx := messages[0].Context()
	op := p.state(topic).place.Send(ctx, len(messages))
	results := slices.Repeat(failure.Each{failure.ErrSkipped}, len(messages))
	parcels, err := p.pack(topic, op.Carry(messages))
	if err != nil {
		results[len(parcels)] = err
	}
	if len(parcels) > 0 {
		p.deliver(ctx, parcels, results)
	}
	if i := slices.IndexFunc(results, hasFailed); i >= 0 {
		err = batchError{fmt.Sprintf("pgmill: publish to %q over AMQP: %v", topic, results[i]), results}
	}
	op.End(ctx, err)
	return err
}

func hasFailed(result error) bool { return result != nil && !errors.Is(result, failure.ErrSkipped) }

// batchError holds every message's result, and tells of the first failure.
type batchError struct {
	text    string
	results failure.Each
}

func (e batchError) Error() string { return e.text }
func (e batchError) Unwrap() error { return e.results }

// pack stops at the first message that cannot be sent.
func (p publisher) pack(topic string, messages []*message.Message) ([]parcel, error) {
	parcels := make([]parcel, 0, len(messages))
	var version, exchange string
	for i, msg := range messages {
		if _, err := outgoing.Check(msg, p.config.MaxMessageBytes); err != nil {
			return parcels, err
		}
		if v := msg.Metadata[wire.Version]; i == 0 || v != version {
			version, exchange = v, exchangeOf(topic, v)
		}
		id := wire.ID(msg)
		publishing := encode(id, wire.Outgoing(msg, id), msg.Payload)
		if err := checkHeaders(id, &publishing); err != nil {
			return parcels, err
		}
		parcels = append(parcels, parcel{publishing, exchange, topic, errUnsent})
	}
	return parcels, nil
}

// deliver sends or keeps parcels, and writes their results.
func (p publisher) deliver(ctx context.Context, parcels []parcel, results failure.Each) {
	ctx, cancel := context.WithTimeout(ctx, p.config.PublishTimeout)
	defer cancel()
	held, err := p.releaseAhead(ctx, parcels)
	if err == nil {
		err = p.client.do(ctx, func(ch *channel) error { return p.offer(ch, parcels, held) })
	}
	if errors.Is(err, errNoAnswer) {
		copy(results, slices.Repeat(failure.Each{err}, len(parcels)))
		return
	}
	if slices.ContainsFunc(parcels, func(p parcel) bool { return failure.IsPermanent(p.result) }) {
		err = failure.ErrSkipped // The channel was closed over that message.
	}
	unkept := p.keep(ctx, parcels)
	for i := range parcels {
		switch results[i] = parcels[i].result; {
		case errors.Is(results[i], errUnsent):
			results[i] = cmp.Or(err, failure.Outage(errUnsent))
		case errors.Is(results[i], errUnrouted):
			results[i] = unkept
		}
	}
}

// offer sends the unsent parcels, but for those whose exchange is held. Once a
// message has come back its exchange is held too, or a queue that is bound just
// then would get later messages first. So the first message to an exchange that is
// not known to have a queue goes alone.
func (b *Broker) offer(ch *channel, parcels []parcel, held map[string]bool) error {
	for len(parcels) > 0 {
		var run []*parcel
		for known := true; known && len(parcels) > 0; parcels = parcels[1:] {
			switch p := &parcels[0]; {
			case !errors.Is(p.result, errUnsent):
			case held[p.exchange]:
				p.result = errUnrouted
			case len(run) > 0 && run[len(run)-1].exchange == p.exchange:
				run = append(run, p)
			default:
				if err := b.declareExchange(ch, p.exchange); err != nil {
					return err
				}
				_, known = ch.link.routed.Load(p.exchange)
				run = append(run, p)
			}
		}
		if err := ch.send(run); err != nil {
			return err
		}
		for i, p := range run {
			if errors.Is(p.result, errUnrouted) {
				held[p.exchange] = true
				ch.link.routed.Delete(p.exchange)
			} else if i == len(run)-1 && p.result == nil && !held[p.exchange] {
				ch.link.routed.Store(p.exchange, true)
			}
		}
	}
	return nil
}

// Close leaves the connection to Broker.Close.
func (publisher) Close() error { return nil }
