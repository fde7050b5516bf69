package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"maps"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/queue"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/telemetry"
	"github.com/pgmill/pgmill/internal/wire"
	"github.com/pgmill/pgmill/transport/internal/aside"
)

// lookTimeout bounds the look at the unrouted messages that precedes a Publish.
const lookTimeout = 5 * time.Second

// keyHash is nil for a message without a key.
func keyHash(key string) *int64 {
	if key == "" {
		return nil
	}
	return new(int64(crc32.ChecksumIEEE([]byte(key))))
}

// keep stores the parcels that no queue took.
func (b *Broker) keep(ctx context.Context, parcels []parcel) error {
	batch, kept, topic := sidepool.NewBatch(), 0, parcels[0].topic
	for _, p := range parcels {
		if errors.Is(p.result, errUnrouted) {
			_, msg := decode(&amqp.Delivery{Headers: p.Headers, Body: p.Body})
			b.insertUnrouted(batch, letter{topic: topic, msg: msg})
			kept++
		}
	}
	if kept == 0 {
		return nil
	}
	b.lookedEmpty.Store(false)
	if err := b.in.DB.Send(ctx, batch); err != nil {
		return databaseError("keep an unrouted message", err)
	}
	state := b.state(topic)
	state.place.SetAside(ctx, telemetry.Unrouted, kept)
	state.warned.Do(func() {
		b.logger.Info("No queue is bound to the topic, keeping its messages until one is", watermill.LogFields{"topic": topic})
	})
	return nil
}

// letter is a message to set aside. at is nil for now.
type letter struct {
	topic            string
	msg              *message.Message
	at               *time.Time
	reason, attempts string
	// ref is a UUIDv7, which sorts by time.
	ref string
}

func (b *Broker) insertUnrouted(batch *pgx.Batch, l letter) {
	topic := failure.Storable(l.topic)
	batch.Queue(b.in.Schema.SQL(keepSQL), b.service, b.config.address(), exchangeOf(topic, l.msg.Metadata[wire.Version]), topic,
		keyHash(l.msg.Metadata[b.keyHeader]), string(wire.AppendHeaders(nil, wire.ID(l.msg), l.msg.Metadata)), []byte(l.msg.Payload), l.at)
}

func databaseError(what string, err error) error {
	if pgerr.Code(err) == "" || pgerr.IsOutage(err) {
		err = failure.Outage(err)
	}
	return fmt.Errorf("%s: %w", what, err)
}

// releaseAhead sends on the unrouted messages that parcels must not overtake, and
// returns the exchanges for which some still wait. Any replica may have kept them,
// so it has to ask the database.
func (b *Broker) releaseAhead(ctx context.Context, parcels []parcel) (held map[string]bool, err error) {
	var exchanges []string
	keys := []int64{}
	for _, p := range parcels {
		exchanges = append(exchanges, p.exchange)
		if key := keyHash(text(p.Headers[b.keyHeader])); key != nil {
			keys = append(keys, *key)
		}
	}
	var some, ahead bool
	look, cancel := context.WithTimeout(ctx, lookTimeout)
	defer cancel()
	batch := sidepool.NewBatch()
	batch.Queue(b.in.Schema.SQL(aheadSQL), b.service, slices.Compact(exchanges), keys).QueryRow(sidepool.Into(&some, &ahead))
	if err := b.in.DB.Send(look, batch); err == nil {
		b.lookedEmpty.Store(!some)
	} else if !b.lookedEmpty.Load() { // Otherwise the broker need not share the database's trouble.
		return nil, databaseError("look for unrouted messages", err)
	}
	held = map[string]bool{}
	if ahead || !b.carried.done.Load() {
		r := b.awaitRelease(ctx)
		maps.Copy(held, r.held)
		err = r.err
	}
	return held, err
}

// Unrouted returns what the service published and no queue has taken yet.
func (b *Broker) Unrouted() aside.Shelf {
	table, ours := b.in.Schema.SQL(`{{schema}}.amqp_unrouted`), ` where service = `+queue.Literal(b.service)
	return aside.Table{
		Pool: b.pool, From: ` from ` + table + ours, ID: `msg_id`,
		Columns: `'', topic, enqueued_at, headers::text, message, coalesce(reason, '')`,
		Route: func(ctx context.Context, chosen string, args ...any) error {
			if _, err := b.pool.Exec(ctx, `update `+table+` set reason = null`+ours+` and reason is not null`+chosen, args...); err != nil {
				return err
			}
			return b.awaitRelease(ctx).err
		},
	}
}
