package broadcast

import (
	"context"
	"fmt"
	"strings"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/txctx"
	"github.com/pgmill/pgmill/internal/wire"
)

// Publish writes the messages in the transaction that their context carries, or
// in one of their own. They go out when it commits, whatever their delay
// metadata says. A message that is refused leaves the transaction usable.
func (p *PubSub) Publish(topic string, msgs ...*message.Message) error {
	if len(msgs) == 0 {
		return nil
	}
	ctx, tx, err := txctx.OfMessages(msgs)
	if err != nil {
		return err
	}
	if err := checkTopic(topic); err != nil {
		return failure.Permanent(err)
	}
	for _, msg := range msgs {
		if err := wire.CheckSize(msg, p.config.MaxMessageBytes); err != nil {
			return err
		}
	}
	switch {
	case tx != nil:
		// It needs nothing that Close ends, so a handler can finish during a shutdown.
		err = p.insert(ctx, topic, msgs)
	case p.life.Err() != nil:
		err = failure.ErrClosed
	default:
		err = txctx.Run(ctx, p.pool, pgx.TxOptions{}, func(ctx context.Context, _ pgx.Tx) error { return p.insert(ctx, topic, msgs) })
	}
	if err != nil {
		return fmt.Errorf("broadcast %.80q: %w", topic, err)
	}
	return nil
}

func checkTopic(topic string) error {
	if topic == "" || strings.Contains(topic, ",") || !wire.IsText(topic) {
		return failure.Config("topic", "%.80q must be UTF-8 without NUL or a comma, and not empty", topic)
	}
	return nil
}

func (p *PubSub) insert(ctx context.Context, topic string, msgs []*message.Message) error {
	tx := txctx.From(ctx)
	if err := tx.Require(ctx, p.pool); err != nil {
		return err
	}
	for len(msgs) > 0 {
		var headers []string
		var payloads [][]byte
		for size := 0; len(msgs) > 0 && size < wire.MaxStatementBytes; msgs = msgs[1:] {
			id := wire.ID(msgs[0])
			text := wire.AppendHeaders(nil, id, wire.Outgoing(msgs[0], id))
			headers, payloads = append(headers, string(text)), append(payloads, msgs[0].Payload)
			size += len(text) + len(msgs[0].Payload)
		}
		if _, err := tx.Exec(ctx, p.schema.SQL(insertSQL), p.config.Service, topic, headers, payloads); err != nil {
			return err
		}
	}
	p.hinter.AfterCommit(tx)
	return nil
}

// Pool lets a forwarder hand messages over in its own transaction.
func (p *PubSub) Pool() *pgxpool.Pool { return p.pool }
