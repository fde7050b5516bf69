package intentstore

import (
	"context"
	"maps"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgerrcode"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/txctx"
	"github.com/pgmill/pgmill/internal/wire"
)

const (
	// One lane makes the largest batches, and leaves side connections for the rest.
	dispatchLanes = 1
	dispatchBytes = 4 << 20

	heavyHeader = "intentHeavy"
)

// oneTimeHeaders are about one dispatch. They are not stored, so that a handler
// which copies its metadata does not pass them on to the next command.
var oneTimeHeaders = []string{heavyHeader, awaitedHeader, occurrenceHeader, wire.DelayedUntil, wire.DelayedFor}

// MarkHeavy declares a command long-running. It will run outside its aggregate's
// order, in a lane that light commands do not wait for.
func MarkHeavy(msg *message.Message) { msg.Metadata.Set(heavyHeader, "true") }

// Publish dispatches commands, and returns once they are recorded. A command
// whose context carries a transaction is recorded in it, and runs if and when
// that commits. If any command is refused, none is recorded.
//
// A command waits for the time given by [At], [After] or Watermill's delay metadata.
func (r *Runner) Publish(topic string, messages ...*message.Message) error {
	if len(messages) == 0 {
		return nil
	}
	ctx, tx, err := txctx.OfMessages(messages)
	if err != nil {
		return err
	}
	op := r.place(topic).Send(ctx, len(messages))
	err = r.dispatch(ctx, tx, topic, op.Carry(messages))
	op.End(ctx, err)
	return err
}

func (r *Runner) dispatch(ctx context.Context, tx *txctx.Tx, topic string, messages []*message.Message) (err error) {
	call, weight := &recording{commands: make([]Command, len(messages)), own: r.ownID(ctx)}, 0
	for i, msg := range messages {
		if call.commands[i], err = r.command(topic, msg); err != nil {
			return err
		}
		weight += len(msg.Payload) + 1024
	}
	// A dispatch in a transaction needs nothing of the runner's, and so works after Close.
	if tx != nil {
		return r.store.recordIn(ctx, tx, call)
	}
	err = r.dispatches.Do(ctx, call, weight)
	if pgerr.Code(err) == pgerrcode.LockNotAvailable {
		err = r.contested.Do(ctx, call, weight)
	}
	return call.result(err)
}

func (r *Runner) command(topic string, msg *message.Message) (Command, error) {
	if err := wire.CheckSize(msg, r.config.MaxMessageBytes); err != nil {
		return Command{}, err
	}
	due, err := dueOf(msg.Metadata)
	if err != nil {
		return Command{}, err
	}
	id := wire.ID(msg)
	if h := r.handling(msg.Context()); h != nil && h.id == id && due == nil {
		return Command{}, failure.Permanent(failure.Config("UUID",
			"%.64q is that of the command being handled; use a new one, or schedule it again with intentstore.At or After", id))
	}
	c := Command{
		ID: id, Topic: topic, Payload: msg.Payload, Metadata: maps.Clone(wire.Outgoing(msg, id)),
		AggregateID: msg.Metadata[r.config.KeyHeader],
		Heavy:       msg.Metadata[heavyHeader] == "true" || r.isHeavy(topic),
		awaited:     msg.Metadata[awaitedHeader] == "true", due: due,
	}
	for _, header := range oneTimeHeaders {
		delete(c.Metadata, header)
	}
	return c, c.check()
}

// recordTogether commits concurrent dispatches as one. It hardly waits for a
// lock, as on an id that an open transaction has recorded, since all others would too.
func (r *Runner) recordTogether(ctx context.Context, calls []*recording) error {
	b := sidepool.NewBatch()
	b.Queue(sidepool.Impatient)
	return r.store.recordAfter(ctx, b, calls)
}

// recordContested commits dispatches that have met a lock, and waits for it.
func (r *Runner) recordContested(ctx context.Context, calls []*recording) error {
	return r.store.recordAfter(ctx, sidepool.NewBatch(), calls)
}
