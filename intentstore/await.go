package intentstore

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/intents"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/txctx"
	"github.com/pgmill/pgmill/internal/wire"
)

const (
	awaitedHeader = "intentAwaited"

	// A waiter looks again after a quarter of the time that it has waited, within these bounds.
	minLookEvery = 2 * time.Millisecond
	maxLookEvery = 100 * time.Millisecond
	maxLookups   = 1000
)

// WantResult has a command's result stored when it completes, for [Runner.Await].
func WantResult(msg *message.Message) { msg.Metadata.Set(awaitedHeader, "true") }

// SetResult sets the result of the command whose handler has this context. It
// commits with the handler's writes. Without it the result is empty.
func SetResult(ctx context.Context, result []byte) error {
	run := intents.From(ctx)
	if run == nil {
		return failure.Permanent(failure.Config("SetResult", "the context is not that of a command's handler"))
	}
	run.Result = bytes.Clone(result)
	return nil
}

// Call dispatches a command and awaits it. See [Runner.Await].
func (r *Runner) Call(ctx context.Context, topic string, msg *message.Message) ([]byte, error) {
	if txctx.From(ctx) != nil {
		return nil, ErrAwaitInTx
	}
	if msg == nil {
		return nil, failure.Config("message", "it is nil")
	}
	msg = newMessage(ctx, wire.ID(msg), msg.Payload, msg.Metadata)
	WantResult(msg)
	if err := r.Publish(topic, msg); err != nil {
		return nil, err
	}
	return r.Await(ctx, msg.UUID)
}

// Await waits for a command that was dispatched with [WantResult], whichever
// runner runs it, and returns its result. Giving up does not cancel the command,
// and it can be awaited again until Config.ResultRetention after it completed.
//
// The error is [ErrKept] if the command has failed for good, [ErrNotFound] if it
// was cancelled or its result has expired, and [ErrAwaitInTx] if ctx carries a
// transaction. An outage of the database does not end the wait.
func (r *Runner) Await(ctx context.Context, id string) ([]byte, error) {
	if txctx.From(ctx) != nil {
		return nil, ErrAwaitInTx
	}
	if err := checkName("ID", id); err != nil {
		return nil, err
	}
	for began := time.Now(); ; {
		l := &lookup{id: id}
		switch err := r.lookups.Do(ctx, l, 1); {
		case errors.Is(err, failure.ErrClosed), isRefusal(err):
			return nil, fmt.Errorf("intentstore: await: %w", err)
		case err != nil:
		case l.completed:
			return l.result, nil
		case l.failure != nil:
			return nil, fmt.Errorf("%w: %.64q: %s", ErrKept, id, *l.failure)
		case !l.open:
			return nil, fmt.Errorf("%w: %.64q was cancelled, was not dispatched with WantResult, or completed too long ago", ErrNotFound, id)
		}
		if !retry.Sleep(ctx, min(max(time.Since(began)/4, minLookEvery), maxLookEvery)) {
			return nil, fmt.Errorf("intentstore: await: %w", ctx.Err())
		}
	}
}

// A lookup is one waiter's look at its command.
type lookup struct {
	id              string
	completed, open bool
	result          []byte
	failure         *string // Not nil if it is kept.
}

// lookupSQL reads all three tables in one snapshot, since a command moves between them.
const lookupSQL = `
	select (select result from {{schema}}.intent_results where id = w.id),
		(select case when kept_at is not null then coalesce(last_failure, 'an operator set it aside') end
			from {{schema}}.intents where id = w.id),
		coalesce((select true from {{schema}}.intents where id = w.id), (select true from {{schema}}.intent_timers where id = w.id), false)
	from unnest($1::text[]) with ordinality as w (id, place) order by place`

func (s *Store) lookUp(ctx context.Context, lookups []*lookup) error {
	ids := make([]string, len(lookups))
	for i, l := range lookups {
		ids[i] = l.id
	}
	b := sidepool.NewBatch()
	b.Queue(s.sql(lookupSQL), ids).Query(func(rows pgx.Rows) error {
		for i := 0; rows.Next(); i++ {
			l := lookups[i]
			if err := rows.Scan(&l.result, &l.failure, &l.open); err != nil {
				return err
			}
			l.completed = l.result != nil
		}
		return rows.Err()
	})
	return s.send(ctx, b)
}
