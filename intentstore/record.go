package intentstore

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/txctx"
	"github.com/pgmill/pgmill/internal/wire"
)

// recordSQL returns the id of a running command that refused to be replaced, or nothing.
const recordSQL = `
	select coalesce({{schema}}.record_intents($1::text[], $2::text[], $3::bytea[], $4::text[], $5::text[], $6::boolean[], $7::boolean[],
		$8::text[], $9::boolean[], $10::text[], $11::text[], $12::bigint[], nullif($13::text, '')), '')`

// A recording is the commands of one call, which are recorded all or none.
type recording struct {
	commands []Command
	// own is the intent in whose transaction they are recorded, if any.
	own string
	// started is set to the id of a running command that one of them would replace.
	started string
}

func (r *recording) schedules() bool {
	return slices.ContainsFunc(r.commands, func(c Command) bool { return c.due != nil })
}

// result returns the error of the call, given that of its statement.
func (r *recording) result(err error) error {
	switch {
	case err != nil:
		return fmt.Errorf("intentstore: record: %w", err)
	case r.started != "":
		return startedError(r.started)
	}
	return nil
}

// Record makes commands durable, all or none, and counts the first attempt of
// each. A command whose id is already recorded is left as it is.
func (s *Store) Record(ctx context.Context, commands ...Command) error {
	for _, c := range commands {
		if err := c.check(); err != nil {
			return err
		}
	}
	if len(commands) == 0 {
		return nil
	}
	call := &recording{commands: commands}
	if tx := txctx.From(ctx); tx != nil {
		return s.recordIn(ctx, tx, call)
	}
	return call.result(s.recordAfter(ctx, sidepool.NewBatch(), []*recording{call}))
}

// recordIn records checked commands in the caller's transaction.
func (s *Store) recordIn(ctx context.Context, tx *txctx.Tx, call *recording) error {
	if err := tx.Require(ctx, s.pool); err != nil {
		return err
	}
	err := call.result(tx.QueryRow(ctx, s.sql(recordSQL), call.args()...).Scan(&call.started))
	if err == nil {
		s.hinter.AfterCommit(tx)
	}
	return err
}

// recordAfter records the checked commands of several calls at the end of b, and
// commits. Calls that schedule nothing cannot be refused, and share a statement.
func (s *Store) recordAfter(ctx context.Context, b *pgx.Batch, calls []*recording) error {
	var shared recording
	for _, call := range calls {
		if call.schedules() {
			b.Queue(s.sql(recordSQL), call.args()...).QueryRow(sidepool.Into(&call.started))
		} else {
			shared.commands = append(shared.commands, call.commands...)
		}
	}
	if len(shared.commands) > 0 {
		b.Queue(s.sql(recordSQL), shared.args()...)
	}
	err := s.send(ctx, b)
	if err == nil {
		s.announce(ctx)
	}
	return err
}

// args returns the arguments of recordSQL.
//
// A command that follows another of its aggregate in one statement starts out
// queued. One that follows a row already there cannot: that row may complete,
// and look for its successor, before this one has committed.
func (r *recording) args() []any {
	commands := r.commands
	var timed []string
	var times []*string
	var waits []*int64
	if r.schedules() {
		commands = lastOfEachID(commands)
		times, waits = make([]*string, len(commands)), make([]*int64, len(commands))
	}
	n := len(commands)
	ids, topics, metadata, aggregates := make([]string, n), make([]string, n), make([]string, n), make([]string, n)
	payloads, began := make([][]byte, n), make([]*string, n)
	heavy, awaited, follows := make([]bool, n), make([]bool, n), make([]bool, n)
	ordered := map[string]bool{}
	for i, c := range commands {
		ids[i], topics[i], payloads[i], aggregates[i], heavy[i], awaited[i] = c.ID, c.Topic, c.Payload, c.AggregateID, c.Heavy, c.awaited
		metadata[i], began[i] = string(wire.AppendHeaders(nil, c.ID, c.Metadata)), timestamp(c.RecordedAt)
		if c.due != nil {
			timed, times[i], waits[i] = append(timed, c.ID), c.due.at, &c.due.micros
		} else if c.AggregateID != "" && !c.Heavy {
			follows[i], ordered[c.AggregateID] = ordered[c.AggregateID], true
		}
	}
	return []any{ids, topics, payloads, metadata, aggregates, heavy, awaited, began, follows, timed, times, waits, r.own}
}

// lastOfEachID leaves out the commands that a later one of the same call replaces.
func lastOfEachID(commands []Command) (kept []Command) {
	last := make(map[string]int, len(commands))
	for i, c := range commands {
		last[c.ID] = i
	}
	for i, c := range commands {
		if last[c.ID] == i {
			kept = append(kept, c)
		}
	}
	return kept
}
