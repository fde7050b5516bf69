package intake

import (
	"context"
	"maps"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/pgmq"
	"github.com/pgmill/pgmill/internal/queue"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/txctx"
	"github.com/pgmill/pgmill/internal/wake"
	"github.com/pgmill/pgmill/internal/wire"
)

// Queue is a service's queue, of either kind.
type Queue interface {
	// Add adds to b the statements that store messages. Committed follows b's commit.
	Add(b *pgx.Batch, messages []Delivery)
	Committed(ctx context.Context)
	// Refuse stores a message as a dead letter.
	Refuse(ctx context.Context, d Delivery, reason string) error
	AwaitRoom(ctx context.Context) error
}

// Plain returns the queue in pgmill's own table.
func Plain(w *queue.Writer) Queue { return plain{w} }

type plain struct{ *queue.Writer }

func (q plain) Add(b *pgx.Batch, messages []Delivery) {
	rows := make([]queue.Row, len(messages))
	for i, d := range messages {
		rows[i] = queue.NewRow(d.Topic, d.detached())
	}
	q.Queue(b, rows)
}

func (q plain) Refuse(ctx context.Context, d Delivery, reason string) error {
	return q.Bury(ctx, queue.NewRow(d.Topic, d.detached()), 0, reason)
}

// PGMQ returns a pgmq queue. keyHeader is empty if its consumer keeps no order.
func PGMQ(pool *pgxpool.Pool, db *sidepool.Pool, q pgmq.Queue, keyHeader string) Queue {
	return &inPGMQ{
		Room:   queue.Room{DB: db, Of: q.Stored(pgmq.Shape{}), KeyHeader: keyHeader},
		sender: q.Sender(), hinter: wake.NewHinter(pool, q.Table()),
	}
}

type inPGMQ struct {
	queue.Room
	sender pgmq.Sender
	hinter *wake.Hinter
}

// encode drops a delay that cannot be read, which is all that pgmq's encoder refuses.
func encode(d Delivery) pgmq.Row {
	encoder, msg := pgmq.Encoder{Topic: d.Topic}, d.detached()
	row, err := encoder.Encode(msg)
	if err != nil {
		msg.Metadata = maps.Clone(msg.Metadata)
		delete(msg.Metadata, wire.DelayedUntil)
		delete(msg.Metadata, wire.DelayedFor)
		row, _ = encoder.Encode(msg)
	}
	return row
}

func (q *inPGMQ) Add(b *pgx.Batch, messages []Delivery) {
	rows := make([]pgmq.Row, len(messages))
	for i, d := range messages {
		rows[i] = encode(d)
	}
	for _, statement := range q.sender.Append(nil, rows) {
		b.Queue(statement.SQL, statement.Args...)
	}
}

func (q *inPGMQ) Committed(ctx context.Context) { q.hinter.Committed(ctx, txctx.ExecOn(q.DB)) }

func (q *inPGMQ) Refuse(ctx context.Context, d Delivery, reason string) error {
	row, b := encode(d), sidepool.NewBatch()
	b.Queue(`insert into `+q.Of.Archive+` (msg_id, vt, message, headers)
		values (nextval(pg_get_serial_sequence($1::text, 'msg_id')), now(), $2::jsonb, $3::jsonb || $4::jsonb)`,
		q.Of.Table, row.Body, row.Headers, queue.Record{}.Headers(queue.ReasonHeader, reason))
	return q.DB.Send(ctx, b)
}

// detached leaves the subscriber's context behind, whose trace is not the publisher's.
func (d Delivery) detached() *message.Message {
	return &message.Message{UUID: d.Message.UUID, Metadata: d.Message.Metadata, Payload: d.Message.Payload}
}
