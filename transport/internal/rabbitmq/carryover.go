package rabbitmq

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/queue"
	"github.com/pgmill/pgmill/internal/wire"
	"github.com/pgmill/pgmill/transport/internal/intake"
)

const (
	// carryEvery is how often the queues are looked at again, for as long as they
	// exist: during a deploy, old instances still add to them.
	carryEvery = 5 * time.Second
	// This much is sorted at a time.
	carryRows, carryBytes = 20_000, 64 << 20

	headerRef, headerAt          = wire.OwnPrefix + "ref", wire.OwnPrefix + "at"
	headerReason, headerAttempts = queue.ReasonHeader, queue.AttemptsHeader
)

// carryOver is the state of moving "<service>.error" and "<service>.unrouted",
// where an earlier pgmill set messages aside, to Postgres.
type carryOver struct {
	done   atomic.Bool
	looked time.Time
	absent [2]bool
}

func (b *Broker) carryOver(ctx context.Context) error {
	c := &b.carried
	if time.Since(c.looked) < carryEvery {
		return nil
	}
	for i, old := range []struct {
		suffix string
		insert func(*pgx.Batch, letter)
	}{{".unrouted", b.insertUnrouted}, {".error", b.insertDeadLetter}} {
		if c.absent[i] {
			continue
		}
		switch exists, err := b.empty(ctx, b.service+old.suffix, old.insert); {
		case err == nil || isRefusal(err):
			c.absent[i] = !exists
		case i == 0:
			return err
		default: // Dead letters can wait, and publishers must not wait for them.
			b.logger.Error("Cannot move dead letters to Postgres, retrying", err, nil)
		}
	}
	c.looked = time.Now()
	c.done.Store(true)
	return nil
}

func (b *Broker) insertDeadLetter(batch *pgx.Batch, l letter) {
	headers := wire.AppendHeaders(nil, wire.ID(l.msg), l.msg.Metadata,
		headerReason, failure.Storable(cmp.Or(l.reason, "no replica had a handler for the topic")), headerAttempts, failure.Storable(cmp.Or(l.attempts, "0")))
	batch.Queue(b.in.Schema.SQL(deadLetterSQL), b.service, failure.Storable(l.topic), string(headers), []byte(l.msg.Payload), l.at)
}

// empty moves the messages of a queue to a table, in the order of their making.
func (b *Broker) empty(ctx context.Context, name string, insert func(*pgx.Batch, letter)) (exists bool, err error) {
	var size atomic.Int64
	err = b.client.do(ctx, func(ch *channel) error {
		q, err := ch.QueueDeclarePassive(name, true, false, false, false, nil)
		if size.Store(int64(q.Messages)); replyCode(err) == amqp.NotFound {
			size.Store(-1)
			return nil
		}
		return err
	})
	if err != nil || size.Load() <= 0 {
		return err == nil && size.Load() == 0, err
	}
	// What is not acked returns to the queue with a connection of its own.
	l, err := dial(ctx, b.config, name)
	if err != nil {
		return true, err
	}
	defer l.close()
	longer, cancel := intake.Lingering(ctx) // What is committed still has to be acked.
	defer cancel()
	defer context.AfterFunc(longer, l.abort)()
	ch, err := l.channel()
	if err != nil {
		return true, err
	}
	defer ch.Close()
	for last := uint64(1); last > 0 && err == nil; {
		err = b.locked(ctx, name, func(ctx context.Context, tx pgx.Tx) error {
			defer context.AfterFunc(ctx, l.abort)()
			var letters []letter
			if letters, last, err = take(ch, name); err != nil || last == 0 {
				return err
			}
			batch := &pgx.Batch{}
			for _, l := range letters {
				insert(batch, l)
			}
			return tx.SendBatch(ctx, batch).Close()
		})
		if err == nil && last > 0 {
			err = cmp.Or(ch.Ack(last, true), ctx.Err())
		}
	}
	if err != nil {
		err = fmt.Errorf("pgmill: move queue %q to Postgres: %w", name, err)
	}
	return true, err
}

// take returns the next messages and the last one's tag. They are sorted, since
// every listing has rotated a quorum queue.
func take(ch *channel, name string) (letters []letter, last uint64, err error) {
	deadline := time.Now().Add(frozenAfter / 2)
	for size := 0; len(letters) < carryRows && size < carryBytes && time.Now().Before(deadline); {
		d, found, err := ch.Get(name, false)
		if err != nil {
			return nil, 0, err
		}
		if !found {
			break
		}
		l := letter{reason: text(d.Headers[headerReason]), attempts: text(d.Headers[headerAttempts]), ref: text(d.Headers[headerRef])}
		l.topic, l.msg = decode(&d)
		delete(l.msg.Metadata, deliveryCount)
		if at, err := time.Parse(time.RFC3339, text(d.Headers[headerAt])); err == nil {
			l.at = &at
		}
		letters, last, size = append(letters, l), d.DeliveryTag, size+len(d.Body)
	}
	slices.SortStableFunc(letters, func(a, b letter) int { return cmp.Compare(a.ref, b.ref) })
	return letters, last, nil
}
