package intentstore

import (
	"context"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/txctx"
	"github.com/pgmill/pgmill/internal/wire"
)

// At makes a command due at a time, by the database's clock. Until then it holds
// nothing back, and then it joins the end of its aggregate's line. A time in the
// past means now.
//
// Dispatching it replaces the command that has its id, unless that one is running:
// the error is then [ErrStarted]. A handler may schedule its own id again.
func At(msg *message.Message, due time.Time) {
	delete(msg.Metadata, wire.DelayedFor)
	msg.Metadata.Set(wire.DelayedUntil, due.UTC().Format(time.RFC3339Nano))
}

// After is [At] for a time that is counted from the dispatch.
func After(msg *message.Message, wait time.Duration) {
	delete(msg.Metadata, wire.DelayedUntil)
	msg.Metadata.Set(wire.DelayedFor, wait.String())
}

// A due is when a scheduled command may run: at a time or else after a wait.
type due struct {
	at     *string
	micros int64
}

// dueOf returns nil for a command that is not scheduled. It rounds up to the
// microseconds that Postgres keeps.
func dueOf(md message.Metadata) (*due, error) {
	if md[wire.DelayedUntil] == "" && md[wire.DelayedFor] == "" {
		return nil, nil
	}
	delay, err := wire.ParseDelay(md)
	switch {
	case err != nil:
		return nil, err
	case delay.Until.Unix() > 0:
		return &due{at: timestamp(delay.Until.Add(time.Microsecond - 1))}, nil
	case delay.For > 0:
		return &due{micros: (delay.For - 1).Microseconds() + 1}, nil
	}
	return &due{}, nil
}

const cancelSQL = `select started is not null, existed from {{schema}}.withdraw_intents(array[$1::text], nullif($2::text, ''), true)`

// Cancel deletes the command with an id, in the context's transaction if there is
// one, and reports whether there was one. It may be scheduled, waiting or kept.
// If it is running, the error is [ErrStarted] and the transaction stays usable.
func (r *Runner) Cancel(ctx context.Context, id string) (found bool, err error) {
	if err := checkName("ID", id); err != nil {
		return false, err
	}
	s, started := r.store, false
	if tx := txctx.From(ctx); tx != nil {
		if err = tx.Require(ctx, s.pool); err == nil {
			err = tx.QueryRow(ctx, s.sql(cancelSQL), id, r.ownID(ctx)).Scan(&started, &found)
		}
	} else if err = r.open(); err == nil {
		b := sidepool.NewBatch()
		b.Queue(s.sql(cancelSQL), id, "").QueryRow(sidepool.Into(&started, &found))
		err = s.send(ctx, b)
	}
	switch {
	case err != nil:
		return false, fmt.Errorf("intentstore: cancel: %w", err)
	case started:
		return false, startedError(id)
	}
	return found, nil
}

func startedError(id string) error { return fmt.Errorf("%w: %.64q", ErrStarted, id) }

const timersDueSQL = `select exists (select from {{schema}}.intent_timers where due_at <= now())`

// releaseTimersSQL turns due timers into intents, a bounded number of rows and
// bytes at a time. One runner at a time does it, which keeps them in order. A
// timer whose id an intent still has waits for that to go.
const releaseTimersSQL = `
	with due as (
		select id, due_at, seq, pg_column_size(payload) as size from {{schema}}.intent_timers t
		where due_at <= now() and (select true from {{schema}}.intents i where i.id = t.id) is null
			and (select pg_try_advisory_xact_lock(hashtextextended('pgmill.timers.{{schema}}', 0)))
		order by due_at, seq limit 1000 for update skip locked
	), released as (
		delete from {{schema}}.intent_timers where id = any (array(
			select id from (select id, sum(size) over (order by due_at, seq) - size as ahead from due) d where ahead < 16 << 20))
		returning *
	)
	insert into {{schema}}.intents (id, topic, payload, metadata, aggregate_id, heavy, awaited, recorded_at, due_at)
	select id, topic, payload, metadata, aggregate_id, heavy, awaited, greatest(due_at, recorded_at), clock_timestamp()
	from (select * from released order by due_at, seq) r`

// releaseTimers reports whether it made any timer an intent.
func (s *Store) releaseTimers(ctx context.Context) (bool, error) {
	released, err := s.write(briefly(ctx), sidepool.NewBatch(), releaseTimersSQL)
	if released > 0 {
		s.announce(ctx)
	}
	return released > 0, err
}
