package intentstore

import (
	"context"
	"maps"
	"slices"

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

// MarkHeavy declares a command long-running. It will run outside its aggregate's
// order, in a lane that light commands do not wait for.
func MarkHeavy(msg *message.Message) { msg.Metadata.Set(heavyHeader, "true") }

// Publish dispatches commands, and returns once they are recorded. A command
// whose context carries a transaction is recorded in it, and runs if and when
// that commits. If any command is refused, none is recorded.
func (r *Runner) Publish(topic string, messages ...*message.Message) error {
	if len(messages) == 0 {
		return nil
	}
	ctx, tx, err := txctx.OfMessages(messages)
	if err != nil {
		return err
	}
	// A dispatch in a transaction needs nothing of the runner's, so a handler may
	// make one while the runner closes.
	if tx == nil && r.ctx.Err() != nil {
		return failure.ErrClosed
	}
	commands := make([]Command, len(messages))
	for i, msg := range messages {
		if commands[i], err = r.command(topic, msg); err != nil {
			return err
		}
	}
	op := r.place(topic).Send(ctx, len(commands))
	err = r.record(ctx, commands)
	op.End(ctx, err)
	return err
}

func (r *Runner) command(topic string, msg *message.Message) (Command, error) {
	if err := wire.CheckSize(msg, r.config.MaxMessageBytes); err != nil {
		return Command{}, err
	}
	if msg.Metadata[wire.DelayedUntil] != "" || msg.Metadata[wire.DelayedFor] != "" {
		return Command{}, failure.Permanent(failure.Config("delay", "an intent runs at once; publish a delayed message whose handler dispatches the command"))
	}
	id := wire.ID(msg)
	if msg.Context().Value(offerKey{r}) == handling(id) {
		return Command{}, failure.Permanent(failure.Config("UUID", "%.64q is that of the command being handled, and would complete with it; use a new one", id))
	}
	c := Command{
		ID: id, Topic: topic, Payload: msg.Payload, Metadata: maps.Clone(wire.Outgoing(msg, id)),
		AggregateID: msg.Metadata[r.config.KeyHeader],
		Heavy:       msg.Metadata[heavyHeader] == "true" || slices.Contains(r.config.HeavyTopics, topic),
	}
	// A handler that copies its metadata must not make the next command heavy.
	delete(c.Metadata, heavyHeader)
	return c, c.check()
}

func (r *Runner) record(ctx context.Context, commands []Command) error {
	if txctx.From(ctx) != nil {
		return r.store.Record(ctx, commands...)
	}
	weight := 0
	for _, c := range commands {
		weight += len(c.Payload) + 1024
	}
	err := r.dispatches.Do(ctx, commands, weight)
	if pgerr.Code(err) == pgerrcode.LockNotAvailable {
		return r.contested.Do(ctx, commands, weight)
	}
	return err
}

// recordTogether commits concurrent dispatches as one. It hardly waits for a
// lock, as on an id that an open transaction has recorded, since all others would too.
func (r *Runner) recordTogether(ctx context.Context, calls [][]Command) error {
	b := sidepool.NewBatch()
	b.Queue(sidepool.Impatient)
	return r.store.recordAfter(ctx, b, slices.Concat(calls...))
}

// recordContested commits dispatches that have met a lock, and waits for it.
func (r *Runner) recordContested(ctx context.Context, calls [][]Command) error {
	return r.store.recordAfter(ctx, sidepool.NewBatch(), slices.Concat(calls...))
}
