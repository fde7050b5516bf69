package sqllog

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"fmt"
	"slices"

	wsql "github.com/ThreeDotsLabs/watermill-sql/v3/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/gather"
	"github.com/pgmill/pgmill/internal/memo"
	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/telemetry"
	"github.com/pgmill/pgmill/internal/txctx"
	"github.com/pgmill/pgmill/internal/wake"
	"github.com/pgmill/pgmill/internal/wire"
	"github.com/pgmill/pgmill/transport/internal/outgoing"
)

const (
	// Writers to the log take turns: one lane writes while the other waits its turn.
	lanes      = 2
	batchBytes = 8 << 20
	// logTopic is the one topic that watermill-sql sees.
	logTopic = "sql_messages"
)

// row is a message as the log holds it.
type row struct {
	topic, id, headers string
	payload            []byte
	delay              wire.Delay
}

// call is what watermill-sql has no parameter for. It travels in the context of
// the one message that the library is given.
type call struct{}

// logSchema adapts watermill-sql's Postgres schema to the log.
type logSchema struct {
	wsql.DefaultPostgreSQLSchema
	insert string
}

// InsertQuery takes any number of rows, with any id and any payload.
func (s logSchema) InsertQuery(_ string, carrier message.Messages) (wsql.Query, error) {
	ctx := carrier[0].Context()
	calls, _ := ctx.Value(call{}).([][]row)
	var topics, ids, headers []string
	var payloads [][]byte
	var untils, waits []int64
	for _, r := range slices.Concat(calls...) {
		until, wait := r.delay.Args()
		topics, ids, headers = append(topics, r.topic), append(ids, r.id), append(headers, r.headers)
		payloads, untils, waits = append(payloads, r.payload), append(untils, until), append(waits, wait)
	}
	return wsql.Query{Query: s.insert, Args: []any{ctx, topics, ids, headers, payloads, untils, waits}}, nil
}

// executor runs watermill-sql's statement under its first argument, the caller's
// context, which the library would drop.
type executor struct {
	wsql.ContextExecutor
	db *sidepool.Pool
}

func (e executor) ExecContext(_ context.Context, query string, args ...any) (sql.Result, error) {
	ctx, _ := args[0].(context.Context)
	ctx, cancel := context.WithTimeout(ctx, sidepool.Timeout)
	defer cancel()
	tag, err := e.db.Exec(ctx, query, args[1:]...)
	return driver.RowsAffected(tag.RowsAffected()), err
}

type publisher struct {
	log     *Log
	library *wsql.Publisher
	calls   gather.Gatherer[[]row]
	hinter  *wake.Hinter
	places  memo.Map[string, *telemetry.Place]
}

func newPublisher(l *Log) (*publisher, error) {
	library, err := wsql.NewPublisher(executor{db: l.in.DB}, wsql.PublisherConfig{SchemaAdapter: logSchema{insert: l.sql(insertSQL)}}, nil)
	p := &publisher{log: l, library: library, hinter: wake.NewHinter(l.pool, l.table())}
	p.calls.Pool, p.calls.Lanes, p.calls.MaxWeight, p.calls.Flush = l.pool, lanes, batchBytes, gather.Together(p.write)
	return p, err
}

// Address is equal for the publishers of one log.
func (p *publisher) Address() string { return "sql:" + p.log.schema.String() }

// Publish durably appends all of the messages, or none.
func (p *publisher) Publish(topic string, messages ...*message.Message) error {
	if err := checkTopic(topic); err != nil || len(messages) == 0 {
		return err
	}
	ctx := messages[0].Context()
	op := p.places.Get(topic, func() *telemetry.Place { return telemetry.At(system, topic) }).Send(ctx, len(messages))
	err := p.publish(ctx, topic, op.Carry(messages))
	op.End(ctx, err)
	return err
}

func (p *publisher) publish(ctx context.Context, topic string, messages []*message.Message) error {
	rows, weight := make([]row, len(messages)), 0
	for i, msg := range messages {
		delay, err := outgoing.Check(msg, p.log.config.MaxMessageBytes)
		if err != nil {
			return err
		}
		// The headers keep the exact id, whatever its bytes.
		id := wire.ID(msg)
		rows[i] = row{topic, failure.Storable(id), string(wire.AppendHeaders(nil, id, wire.Outgoing(msg, id))), msg.Payload, delay}
		weight += len(rows[i].headers) + len(msg.Payload)
	}
	err := ctx.Err()
	if err == nil {
		err = p.calls.Do(ctx, rows, weight)
	}
	if err == nil {
		return nil
	}
	if pgerr.Code(err) == "" || pgerr.IsOutage(err) {
		err = failure.Outage(err)
	}
	return fmt.Errorf("pgmill: publish to %q over SQL: %w", topic, err)
}

func (p *publisher) write(ctx context.Context, calls [][]row) error {
	err := p.library.Publish(logTopic, message.NewMessageWithContext(context.WithValue(ctx, call{}, calls), "", nil))
	if err == nil {
		p.hinter.Committed(ctx, txctx.ExecOn(p.log.in.DB))
	}
	return err
}

// Close waits for the calls in flight.
func (p *publisher) Close() error {
	p.calls.Close()
	return nil
}
