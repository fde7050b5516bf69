package queue

import (
	"cmp"
	"context"
	"iter"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/txctx"
	"github.com/pgmill/pgmill/internal/wake"
	"github.com/pgmill/pgmill/internal/wire"
)

// Row is a message ready to be stored in the plain table.
type Row struct {
	topic, headers string
	payload        []byte
	delay          wire.Delay
}

// NewRow accepts any message. One whose delay cannot be read is due at once,
// since whoever could correct it is long gone. own is as for wire.AppendHeaders.
func NewRow(topic string, msg *message.Message, own ...string) Row {
	id := wire.ID(msg)
	r := Row{topic: failure.Storable(topic), headers: string(wire.AppendHeaders(nil, id, wire.Outgoing(msg, id), own...)), payload: msg.Payload}
	if r.payload == nil {
		r.payload = []byte{}
	}
	if delay, err := wire.ParseDelay(msg.Metadata); err == nil {
		r.delay = delay
	}
	return r
}

// Size returns about how many bytes the row has.
func (r Row) Size() int { return len(r.headers) + len(r.payload) }

// Writer adds rows to one service's queue in the plain table. It is safe for
// concurrent use, and must be closed.
type Writer struct {
	Room

	schema  schema.Schema
	service string
	hinter  *wake.Hinter
	insert  string
}

// A message without a delay is due at now(), which is also its enqueued_at.
var insertSQL = `insert into {{schema}}.queue (service, vt, topic, headers, message)
	select $1::text, greatest(` + wire.DueSQL("until", "wait") + `, now()), topic, headers, payload
	from unnest($2::text[], $3::jsonb[], $4::bytea[], $5::bigint[], $6::bigint[]) as m (topic, headers, payload, until, wait)`

const burySQL = `insert into {{schema}}.queue_archive (service, enqueued_at, vt, read_ct, topic, headers, message)
	values ($1::text, now(), now(), 0, $2::text, $3::jsonb || $4::jsonb, $5::bytea)`

// NewWriter returns the writer of a service's queue.
func NewWriter(pool *pgxpool.Pool, s schema.Schema, service string) *Writer {
	return &Writer{
		Room:   Room{DB: sidepool.Open(pool), Of: Plain(s, service)},
		schema: s, service: service, hinter: wake.NewHinter(pool, s.SQL(plainTable)), insert: s.SQL(insertSQL),
	}
}

// Close gives up the writer's connections.
func (w *Writer) Close() { w.DB.Close() }

// Store adds rows, in order, in a transaction of its own.
func (w *Writer) Store(ctx context.Context, rows []Row) error {
	b := sidepool.NewBatch()
	w.Queue(b, rows)
	err := w.DB.Send(ctx, b)
	if err == nil {
		w.Committed(ctx)
	}
	return err
}

// Queue adds to b the statements that store rows. Call Committed after its commit.
func (w *Writer) Queue(b *pgx.Batch, rows []Row) {
	for args := range w.statements(rows) {
		b.Queue(w.insert, args...)
	}
}

// Committed wakes the queue's consumers.
func (w *Writer) Committed(ctx context.Context) { w.hinter.Committed(ctx, txctx.ExecOn(w.DB)) }

// StoreIn adds rows in a caller's transaction.
func (w *Writer) StoreIn(ctx context.Context, tx *txctx.Tx, rows []Row) error {
	for args := range w.statements(rows) {
		if _, err := tx.Exec(ctx, w.insert, args...); err != nil {
			return err
		}
	}
	w.hinter.AfterCommit(tx)
	return nil
}

// statements yields the arguments of each insert that rows need.
func (w *Writer) statements(rows []Row) iter.Seq[[]any] {
	return func(yield func([]any) bool) {
		for len(rows) > 0 {
			var topics, headers []string
			var payloads [][]byte
			var untils, waits []int64
			for size := 0; len(rows) > 0 && size < wire.MaxStatementBytes; rows = rows[1:] {
				r := rows[0]
				until, wait := r.delay.Args()
				topics, headers, payloads = append(topics, r.topic), append(headers, r.headers), append(payloads, r.payload)
				untils, waits = append(untils, until), append(waits, wait)
				size += r.Size()
			}
			if !yield([]any{w.service, topics, headers, payloads, untils, waits}) {
				return
			}
		}
	}
}

// Bury stores a row as a dead letter.
func (w *Writer) Bury(ctx context.Context, row Row, attempts int, reason string) error {
	record := Record{Attempts: attempts}.Headers(ReasonHeader, cmp.Or(reason, "no reason was recorded"))
	b := sidepool.NewBatch()
	b.Queue(w.schema.SQL(burySQL), w.service, row.topic, row.headers, record, row.payload)
	return w.DB.Send(ctx, b)
}
