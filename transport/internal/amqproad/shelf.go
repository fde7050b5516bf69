package amqproad

import (
	"cmp"
	"context"
	"fmt"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pgmill/pgmill/transport/internal/aside"
)

const (
	resendBatch = 500
	resendBytes = 8 << 20
)

// keep durably puts messages in the error queue or the unrouted queue.
func (t topology) keep(ch *channel, queue string, messages ...amqp.Publishing) error {
	if err := t.declareShelf(ch, queue); err != nil {
		return err
	}
	parcels := make([]parcel, len(messages))
	for i, m := range messages {
		parcels[i] = parcel{address{key: queue}, m}
	}
	returned, err := ch.send(parcels)
	if err == nil && len(returned) > 0 {
		return errGone
	}
	return err
}

// shelf is a queue of messages that wait for an operator. AMQP cannot look into
// a queue, so each method takes messages out on a connection of its own. Those
// that it does not acknowledge return to their places when that closes, and
// until then are hidden from other operators.
type shelf struct {
	road    *Road
	queue   string
	address func(*channel, aside.Entry) (address, error)
}

// open calls use with a channel and the number of messages in the queue.
func (s shelf) open(ctx context.Context, use func(ch *channel, size int) error) error {
	l, err := dial(ctx, s.road.config, s.queue)
	if err != nil {
		return err
	}
	defer l.close()
	defer context.AfterFunc(ctx, l.abort)()
	err = func() error {
		ch, err := l.channel()
		if err != nil {
			return err
		}
		defer ch.Close()
		if err := s.road.topology.declareShelf(ch, s.queue); err != nil {
			return err
		}
		queue, err := ch.QueueDeclarePassive(s.queue, true, false, false, false, nil)
		if err != nil {
			return err
		}
		return use(ch, queue.Messages)
	}()
	if err != nil {
		return fmt.Errorf("pgmill: queue %q: %w", s.queue, classify(cmp.Or(ctx.Err(), err)))
	}
	return nil
}

// scan visits up to limit messages, oldest first.
func (s shelf) scan(ch *channel, limit int, visit func(tag uint64, e aside.Entry) error) error {
	for range limit {
		d, found, err := ch.Get(s.queue, false)
		if err != nil || !found {
			return err
		}
		e := decode(&d)
		e.Ref = cmp.Or(e.Ref, e.MessageID) // Somebody else put it here.
		if err := visit(d.DeliveryTag, e); err != nil {
			return err
		}
	}
	return nil
}

func (s shelf) Count(ctx context.Context) (count int, err error) {
	err = s.open(ctx, func(_ *channel, size int) error {
		count = size
		return nil
	})
	return count, err
}

func (s shelf) List(ctx context.Context, limit int) (entries []aside.Entry, err error) {
	err = s.open(ctx, func(ch *channel, size int) error {
		return s.scan(ch, min(size, limit), func(_ uint64, e aside.Entry) error {
			entries = append(entries, e)
			return nil
		})
	})
	return entries, err
}

func (s shelf) Discard(ctx context.Context, chosen aside.Selection) (discarded int, err error) {
	isChosen := chosen.Matcher()
	err = s.open(ctx, func(ch *channel, size int) error {
		return s.scan(ch, size, func(tag uint64, e aside.Entry) error {
			if !isChosen(e.Ref) {
				return nil
			}
			discarded++
			return ch.Ack(tag, false)
		})
	})
	return discarded, err
}

func (s shelf) Resend(ctx context.Context, chosen aside.Selection) (resent int, err error) {
	isChosen := chosen.Matcher()
	err = s.open(ctx, func(ch *channel, size int) error {
		var parcels []parcel
		var tags []uint64
		var bytes int
		flush := func() error {
			n, err := move(ch, parcels, tags)
			resent += n
			parcels, tags, bytes = nil, nil, 0
			return err
		}
		err := s.scan(ch, size, func(tag uint64, e aside.Entry) error {
			if !isChosen(e.Ref) || checkTopic(e.Topic) != nil {
				return nil
			}
			to, err := s.address(ch, e)
			if err != nil {
				return err
			}
			parcels, tags = append(parcels, parcel{to, shelve(encode(e.MessageID, e.Metadata, e.Payload), e.Topic)}), append(tags, tag)
			if bytes += len(e.Payload); len(parcels) < resendBatch && bytes < resendBytes {
				return nil
			}
			return flush()
		})
		if err != nil {
			return err
		}
		return flush()
	})
	return resent, err
}

// move sends parcels, and acknowledges the originals of those that a queue took.
func move(ch *channel, parcels []parcel, tags []uint64) (moved int, err error) {
	returned, err := ch.send(parcels)
	if err != nil {
		return 0, err
	}
	back := map[string]bool{}
	for _, r := range returned {
		back[text(r.Headers[headerRef])] = true
	}
	for i, p := range parcels {
		if !back[text(p.Headers[headerRef])] {
			if err := ch.Ack(tags[i], false); err != nil {
				return moved, err
			}
			moved++
		}
	}
	return moved, nil
}
