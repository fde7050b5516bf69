package service

import (
	"context"
	"errors"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/txctx"
)

// Outbox returns the publisher behind [Service.Publish], for plain messages and
// a cqrs.EventBus. It too carries the session, and makes a transaction if needed.
func (s *Service) Outbox() message.Publisher { return publisher{s.session, s.publish} }

// Commands is [Service.Outbox] for commands and a cqrs.CommandBus. It records
// each message under its UUID as it is.
func (s *Service) Commands() message.Publisher { return publisher{s.session, s.dispatch} }

// publisher adds the session to copies of the caller's messages.
type publisher struct {
	session Session
	write   func(topic string, msgs ...*message.Message) error
}

func (p publisher) Publish(topic string, msgs ...*message.Message) error {
	if len(msgs) == 0 {
		return nil
	}
	if _, _, err := txctx.OfMessages(msgs); err != nil {
		return err
	}
	copies := make([]*message.Message, len(msgs))
	for i, msg := range msgs {
		copies[i] = msg.CopyWithContext()
		p.session.save(msg.Context(), copies[i].Metadata)
	}
	return p.write(topic, copies...)
}

func (publisher) Close() error { return nil }

func (s *Service) publish(topic string, msgs ...*message.Message) error {
	return s.writeInTx(s.events, topic, msgs)
}

func (s *Service) dispatch(topic string, msgs ...*message.Message) error {
	for _, msg := range msgs {
		s.address(topic, msg)
	}
	// The runner commits concurrent commands together. A request that outlasts it can still send.
	if err := s.commands.Publish(topic, msgs...); !errors.Is(err, failure.ErrClosed) {
		return err
	}
	return s.writeInTx(s.commands, topic, msgs)
}

// writeInTx gives the messages a transaction if they have none.
func (s *Service) writeInTx(to message.Publisher, topic string, msgs []*message.Message) error {
	return s.inTx(msgs[0].Context(), func(ctx context.Context) error {
		for _, msg := range msgs {
			if txctx.From(msg.Context()) == nil {
				msg.SetContext(txctx.With(msg.Context(), txctx.From(ctx)))
			}
		}
		return to.Publish(topic, msgs...)
	})
}

func (s *Service) inTx(ctx context.Context, write func(context.Context) error) error {
	if txctx.From(ctx) != nil || s.pool == nil {
		return write(ctx)
	}
	return sidepool.Heal(s.pool, pgmill.InTx(ctx, s.pool, func(ctx context.Context, _ pgx.Tx) error { return write(ctx) }))
}
