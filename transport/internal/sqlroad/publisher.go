package sqlroad

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"sync"

	wsql "github.com/ThreeDotsLabs/watermill-sql/v3/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/gather"
	"github.com/pgmill/pgmill/internal/memo"
	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/telemetry"
	"github.com/pgmill/pgmill/internal/wake"
	"github.com/pgmill/pgmill/internal/wire"
	"github.com/pgmill/pgmill/transport/internal/dispatch"
)

const (
	// Writers to the log take turns: one lane writes while the other waits its turn.
	lanes      = 2
	batchBytes = 8 << 20
	// logTopic is the one topic that watermill-sql sees.
	logTopic = "sql_messages"
)

// A row of the log travels through watermill-sql as a message with this metadata.
const (
	rowTopic   = "topic"
	rowHeaders = "headers"
)

// logSchema adapts watermill-sql's Postgres schema to the log.
type logSchema struct {
	wsql.DefaultPostgreSQLSchema
	schema schema.Schema
}

// InsertQuery takes any number of rows, with any id and any payload.
func (s logSchema) InsertQuery(_ string, rows message.Messages) (wsql.Query, error) {
	n := len(rows)
	topics, ids, headers, payloads := make([]string, n), make([]string, n), make([]string, n), make([][]byte, n)
	for i, row := range rows {
		topics[i], ids[i], headers[i], payloads[i] = row.Metadata[rowTopic], row.UUID, row.Metadata[rowHeaders], row.Payload
	}
	return wsql.Query{Query: s.schema.SQL(insertSQL), Args: []any{topics, ids, headers, payloads}}, nil
}

// boundedDB gives watermill-sql's statements the deadline that they lack.
type boundedDB struct{ *sql.DB }

func (db boundedDB) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	ctx, cancel := context.WithTimeout(ctx, sidepool.Timeout)
	defer cancel()
	return db.DB.ExecContext(ctx, query, args...)
}

type publisher struct {
	road    *Road
	library *wsql.Publisher
	calls   gather.Gatherer[[]*message.Message]
	hinter  *wake.Hinter
	places  memo.Map[string, *telemetry.Place]
	close   func() error
}

func newPublisher(r *Road) (*publisher, error) {
	db := stdlib.OpenDBFromPool(r.side.Pool)
	library, err := wsql.NewPublisher(boundedDB{db}, wsql.PublisherConfig{SchemaAdapter: logSchema{schema: r.schema}}, nil)
	if err != nil {
		return nil, errors.Join(err, db.Close())
	}
	p := &publisher{road: r, library: library, hinter: wake.NewHinter(r.pool, r.table())}
	p.calls.Lanes, p.calls.MaxWeight, p.calls.Flush = lanes, batchBytes, p.flush
	p.close = sync.OnceValue(func() error {
		p.calls.Close()
		return errors.Join(library.Close(), db.Close())
	})
	return p, nil
}

// Publish durably appends all of the messages, or none.
func (p *publisher) Publish(topic string, messages ...*message.Message) error {
	if err := checkTopic(topic); err != nil || len(messages) == 0 {
		return err
	}
	rows, weight := make([]*message.Message, len(messages)), 0
	for i, msg := range messages {
		if err := dispatch.CheckOutgoing(msg, p.road.config.MaxMessageBytes); err != nil {
			return err
		}
		id := wire.ID(msg)
		headers := string(wire.AppendHeaders(nil, id, wire.Outgoing(msg, id)))
		// The headers keep the exact id, whatever its bytes.
		rows[i] = &message.Message{UUID: failure.Storable(id), Payload: msg.Payload, Metadata: message.Metadata{rowTopic: topic, rowHeaders: headers}}
		weight += len(headers) + len(msg.Payload)
	}
	ctx := messages[0].Context()
	op := p.place(topic).Send(ctx, len(rows))
	err := ctx.Err()
	if err == nil {
		err = p.calls.Do(ctx, rows, weight)
	}
	if err != nil {
		if pgerr.Code(err) == "" {
			err = failure.Outage(err) // Postgres did not get to say no.
		}
		err = fmt.Errorf("pgmill: publish to %q over SQL: %w", topic, err)
	}
	op.End(ctx, err)
	return err
}

func (p *publisher) place(topic string) *telemetry.Place {
	return p.places.Get(topic, func() *telemetry.Place { return telemetry.At(system, topic) })
}

// flush shares one result among the calls: Publish has already refused whatever
// Postgres could refuse of a single message.
func (p *publisher) flush(ctx context.Context, calls []*gather.Call[[]*message.Message]) {
	var rows []*message.Message
	for _, call := range calls {
		rows = append(rows, call.Item...)
	}
	err := p.library.Publish(logTopic, rows...)
	for _, call := range calls {
		call.Err = err
	}
	if err == nil {
		p.hinter.Committed(ctx, p.exec)
	}
}

func (p *publisher) exec(ctx context.Context, query string, args ...any) error {
	_, err := p.road.side.Exec(ctx, query, args...)
	return err
}

// Close waits for the calls in flight.
func (p *publisher) Close() error { return p.close() }
