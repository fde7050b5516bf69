package intents

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/schema"
)

// Advance makes d pass at once for timers, retries, rates and schedules. Leases
// keep to the real clock.
func Advance(ctx context.Context, pool *pgxpool.Pool, in schema.Schema, d time.Duration) error {
	const by = `$1::bigint * interval '1 microsecond'`
	_, err := pool.Exec(ctx, in.SQL(`
		with timers as (update {{schema}}.intent_timers set due_at = due_at - `+by+`),
		retries as (update {{schema}}.intents set due_at = due_at - `+by+` where state in ('pending', 'retrying') and due_at > now()),
		slots as (update {{schema}}.intent_slots set started_at = started_at - `+by+`)
		update {{schema}}.intent_schedules set clock_ahead = clock_ahead + `+by), d.Microseconds())
	return err
}

// Busy reports whether a command is running, or is due and a live runner is free
// to start it.
func Busy(ctx context.Context, db schema.Querier, in schema.Schema) (busy bool, err error) {
	err = db.QueryRow(ctx, in.SQL(`
		select exists (select from {{schema}}.intents where state in ('handed_over', 'running'))
			or exists (select from {{schema}}.intent_timers t where t.due_at <= now() and `+Handled("t.topic")+`
				and not exists (select from {{schema}}.intents where id = t.id))
			or exists (select from {{schema}}.intent_slots s where not s.ended and `+Handled("s.topic")+`)
			or exists (select from {{schema}}.intents i
				where i.kept_at is null and `+Handled("i.topic")+` and not `+in.Paused("command", "i.topic")+`
					and coalesce(i.due_at <= now(), i.id = `+TurnOf("i.aggregate_id", "i.service")+`)
					and coalesce(`+Allowance("i.topic")+` > 0, true))
			or exists (select from {{schema}}.intent_schedules s
				where s.next_at <= now() + s.clock_ahead and s.seen_at > now() - `+Alive+` and not `+ScheduleHeld(in)+`)`)).Scan(&busy)
	return busy, err
}

// Next returns the time until the next timer, retry, turn under a rate or
// occurrence of a schedule, if any lies ahead.
func Next(ctx context.Context, db schema.Querier, in schema.Schema) (d time.Duration, ok bool, err error) {
	var micros *int64
	err = db.QueryRow(ctx, in.SQL(`
		select ceil(date_part('epoch', min(at) - now()) * 1e6)::bigint from (
			select due_at from {{schema}}.intent_timers
			union all select due_at from {{schema}}.intents where state in ('pending', 'retrying')
			union all select s.started_at + h.per from {{schema}}.intent_slots s join {{schema}}.intent_handlers h using (topic)
			union all select next_at - clock_ahead from {{schema}}.intent_schedules
		) as times (at) where at > now() and at < now() + interval '200 years'`)).Scan(&micros)
	if err != nil || micros == nil {
		return 0, false, err
	}
	return time.Duration(*micros) * time.Microsecond, true, nil
}
