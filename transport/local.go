package transport

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/entries"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/memo"
	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/queue"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/telemetry"
	"github.com/pgmill/pgmill/internal/txctx"
	"github.com/pgmill/pgmill/internal/wire"
)

// local writes straight into the service's own queue. The forwarder hands rows
// over in the transaction that deletes them from the outbox.
type local struct {
	inPostgres
	site
	places memo.Map[string, *telemetry.Place]
}

// localMaxBytes is above the most that an outbox accepts.
const localMaxBytes = 128 << 20

func openLocal(ctx context.Context, s site) (carrier, error) {
	l := &local{site: s}
	return l, l.adoptParked(ctx)
}

func (l *local) Publisher() message.Publisher { return l }
func (l *local) Unrouted() Shelf              { return l.plainShelf(entries.Unrouted) }
func (l *local) Pool() *pgxpool.Pool          { return l.pool }
func (l *local) Address() string              { return "local:" + l.schema.String() + "." + l.config.queueName() }
func (l *local) Close() error                 { return nil }

// Publish stores all of the messages or none, in their context's transaction if it has one.
func (l *local) Publish(topic string, messages ...*message.Message) error {
	if len(messages) == 0 {
		return nil
	}
	ctx, tx, err := txctx.OfMessages(messages)
	if err != nil {
		return err
	}
	op := l.places.Get(topic, func() *telemetry.Place { return telemetry.At(system(Local), topic) }).Send(ctx, len(messages))
	if err = l.publish(ctx, tx, topic, op.Carry(messages)); err != nil {
		err = fmt.Errorf("pgmill: publish to %.80q: %w", topic, err)
	}
	op.End(ctx, err)
	return err
}

func (l *local) publish(ctx context.Context, tx *txctx.Tx, topic string, messages []*message.Message) error {
	rows := make([]queue.Row, len(messages))
	for i, msg := range messages {
		if _, err := wire.ParseDelay(msg.Metadata); err != nil {
			return err
		}
		if err := wire.CheckSize(msg, localMaxBytes); err != nil {
			return err
		}
		rows[i] = queue.NewRow(topic, msg)
	}
	if tx != nil {
		if err := tx.Require(ctx, l.pool); err != nil {
			return err
		}
		return l.queue.StoreIn(ctx, tx, rows)
	}
	err := l.queue.Store(ctx, rows)
	if pgerr.IsOutage(err) {
		return failure.Outage(err)
	}
	return err
}

// Schema 7 kept this transport's dead letters in the outbox, as parked rows
// without a service. Other destinations still get those that they lack.
const adoptParkedSQL = `with parked as (
		update {{outbox}}.outbox as o
		set progress = progress || jsonb_build_object('` + destination + `', '{"done": true}'::jsonb)
		from (select id, progress->'` + destination + `' as record from {{outbox}}.outbox
			where service = '' and progress->'` + destination + `' ? 'parked' for update skip locked) as was
		where o.id = was.id
		returning o.id, created_at, topic, headers, payload, record)
	insert into {{schema}}.queue_archive (service, enqueued_at, vt, read_ct, topic, headers, message)
	select $1::text, created_at, now(), 0, topic, ` + queue.HeadersObject + ` || jsonb_build_object(
		'` + queue.ReasonHeader + `', coalesce(nullif(record->>'error', ''), 'it was parked'),
		'` + queue.AttemptsHeader + `', coalesce(record->>'attempts', '0')), payload
	from parked order by id`

// adoptParked makes dead letters of the rows that are parked for this transport.
func (l *local) adoptParked(ctx context.Context) error {
	outbox, err := schema.Parse(l.config.forwarder().Schema)
	if err == nil {
		err = outbox.Check(ctx, l.pool)
	}
	if errors.Is(err, schema.ErrNotMigrated) {
		return nil // There is no outbox. A forwarder would say so.
	}
	if err == nil {
		query := strings.ReplaceAll(l.schema.SQL(adoptParkedSQL), "{{outbox}}", outbox.SQL("{{schema}}"))
		_, err = l.pool.Exec(ctx, query, l.config.queueName())
	}
	if err != nil {
		return fmt.Errorf("pgmill: move the outbox's parked rows to the dead letters: %w", err)
	}
	return nil
}
