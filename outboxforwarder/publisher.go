package outboxforwarder

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/memo"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/telemetry"
	"github.com/pgmill/pgmill/internal/txctx"
	"github.com/pgmill/pgmill/internal/wake"
	"github.com/pgmill/pgmill/internal/wire"
)

// system is the outbox's name in traces and metrics.
const system = "pgmill.outbox"

// PublisherConfig configures a [Publisher]. A zero field means its default.
type PublisherConfig struct {
	// Schema holds the outbox. The default is "pgmill".
	Schema string
	// Service marks the rows as that service's, so that the forwarders of other
	// services in the same schema leave them alone. See [Config.Service].
	Service string
	// MaxMessageBytes limits a message's payload and metadata together. The
	// default is 16 MiB, and the most is 64 MiB.
	MaxMessageBytes int
}

// Publisher writes messages to the outbox. One serves a whole program.
type Publisher struct {
	pool      *pgxpool.Pool
	limit     int
	one, many string
	hinter    *wake.Hinter
	places    memo.Map[string, *telemetry.Place]
}

var _ message.Publisher = (*Publisher)(nil)

// NewPublisher returns the publisher of the outbox in pool's database, after
// checking that the schema is migrated. It has nothing to log.
func NewPublisher(pool *pgxpool.Pool, config PublisherConfig, _ watermill.LoggerAdapter) (*Publisher, error) {
	if err := errors.Join(checkService(config.Service), wire.Limit(&config.MaxMessageBytes)); err != nil {
		return nil, err
	}
	s, err := migrated(pool, config.Schema)
	if err != nil {
		return nil, err
	}
	expand := strings.NewReplacer("{{service}}", literal(config.Service)).Replace
	return &Publisher{
		pool: pool, limit: config.MaxMessageBytes, one: s.SQL(expand(insertOneSQL)), many: s.SQL(expand(insertManySQL)),
		hinter: wake.NewHinter(pool, s.SQL(outboxTable)),
	}, nil
}

func migrated(pool *pgxpool.Pool, name string) (schema.Schema, error) {
	s, err := schema.Parse(name)
	if err != nil {
		return s, err
	}
	if pool == nil {
		return s, failure.Config("pool", "is nil")
	}
	return s, s.Check(context.Background(), pool)
}

// Publish writes the messages in the transaction that their context carries,
// and returns pgmill.ErrNoTx if there is none. A message that is refused leaves
// the transaction usable, with none of the call's messages in it.
func (p *Publisher) Publish(topic string, msgs ...*message.Message) error {
	if len(msgs) == 0 {
		return nil
	}
	ctx, tx, err := txctx.OfMessages(msgs)
	if err != nil {
		return err
	}
	op := p.places.Get(topic, func() *telemetry.Place { return telemetry.At(system, topic) }).Send(ctx, len(msgs))
	if err = p.publish(ctx, tx, topic, op.Carry(msgs)); err != nil {
		err = fmt.Errorf("write %.80q to the outbox: %w", topic, err)
	}
	op.End(ctx, err)
	return err
}

func (p *Publisher) publish(ctx context.Context, tx *txctx.Tx, topic string, msgs []*message.Message) (err error) {
	if tx == nil {
		return fmt.Errorf("%w; publish under the context of pgmill.InTx, WithTx, WithSQLTx or an inbox handler, and pass it to a plain message with SetContext", txctx.ErrNoTx)
	}
	delays := make([]wire.Delay, len(msgs))
	for i, msg := range msgs {
		if err := wire.CheckSize(msg, p.limit); err != nil {
			return err
		}
		if delays[i], err = wire.ParseDelay(msg.Metadata); err != nil {
			return err
		}
	}
	if err := tx.Require(ctx, p.pool); err != nil {
		return err
	}
	if len(msgs) == 1 && delays[0] == (wire.Delay{}) {
		err = p.insertOne(ctx, tx, store(topic, msgs[0]))
	} else {
		err = p.insertMany(ctx, tx, topic, msgs, delays)
	}
	if err == nil {
		p.hinter.AfterCommit(tx)
	}
	return err
}

func (p *Publisher) insertOne(ctx context.Context, tx *txctx.Tx, s stored) error {
	copied := func() []any { return []any{s.topic, s.headers, slices.Clone(s.payload)} }
	if ctx.Err() == nil && tx.Defer(s.size(), p.one, copied) {
		return nil
	}
	_, err := tx.Exec(ctx, p.one, s.topic, s.headers, s.payload)
	return err
}

func (p *Publisher) insertMany(ctx context.Context, tx *txctx.Tx, topic string, msgs []*message.Message, delays []wire.Delay) error {
	for next := 0; next < len(msgs); {
		var s stored
		var headers []string
		var payloads [][]byte
		var untils, waits []int64
		for size := 0; next < len(msgs) && size < wire.MaxStatementBytes; next++ {
			s = store(topic, msgs[next])
			until, wait := delays[next].Args()
			headers, payloads = append(headers, s.headers), append(payloads, s.payload)
			untils, waits = append(untils, until), append(waits, wait)
			size += len(s.headers) + len(s.payload)
		}
		if _, err := tx.Exec(ctx, p.many, s.topic, headers, payloads, untils, waits); err != nil {
			return err
		}
	}
	return nil
}

// Close does nothing. The publisher holds nothing, and a router that closes it
// must not fail the transactions of other code that shares it.
func (p *Publisher) Close() error { return nil }
