package pgmilltest

import (
	"github.com/pgmill/pgmill/internal/intents"
	"github.com/pgmill/pgmill/internal/queue"
)

// leased is the condition that a row of the queue is in a handler's hands.
const leased = `(read_ct > 0 and headers->>'` + queue.SettledHeader + `' is distinct from read_ct::text)`

const (
	// busySQL says whether any event is being handled, or is about to be. One that
	// follows a retry of its key is not. $1 is the key's header, or empty.
	busySQL = `select exists (select from {{schema}}.outbox where coalesce(due_at <= now(), true))
		or exists (select from {{schema}}.queue q where ` + leased + ` or vt <= now() and not exists (
			select from {{schema}}.queue earlier
			where earlier.msg_id <> q.msg_id and earlier.read_ct > 0 and earlier.vt > now() and isfinite(earlier.vt)
				and earlier.headers->>$1::text = nullif(q.headers->>$1::text, '')))`

	// nextSQL returns the microseconds until the next delayed event or retry, or null.
	nextSQL = `select ceil(date_part('epoch', min(at) - now()) * 1e6)::bigint from (
			select due_at from {{schema}}.outbox
			union all select vt from {{schema}}.queue where not ` + leased + `
		) as times (at) where at > now() and at < now() + interval '200 years'`

	advanceSQL = `with delayed as (
			update {{schema}}.outbox set due_at = due_at - $1::bigint * interval '1 microsecond' where due_at > now())
		update {{schema}}.queue set vt = vt - $1::bigint * interval '1 microsecond' where vt > now() and not ` + leased

	inHandSQL = `select coalesce(string_agg(name, ', '), 'no message') from (
			select topic || ' ' || coalesce(headers->>'messageId', '') from {{schema}}.queue where vt <= now() or ` + leased + `
			union all select topic || ' ' || id from {{schema}}.intents where kept_at is null
			limit 10) as messages (name)`

	publishedSQL = `select headers::text, payload from {{schema}}.outbox_sent order by id`
)

// failuresSQL returns the fields of each Failure.
var failuresSQL = `
	select topic, coalesce(headers->>'messageId', ''), coalesce(headers->>'` + queue.HandlerHeader + `', ''), state, reason
	from (
		select topic, headers, 'retrying', headers->>'` + queue.ErrorHeader + `' from {{schema}}.queue
		union all
		select topic, headers, 'dead', headers->>'` + queue.ReasonHeader + `' from {{schema}}.queue_archive
	) as events (topic, headers, state, reason) where reason is not null
	union all
	select topic, id, '', case when kept_at is not null then 'kept' when last_failure is not null then 'retrying' else 'unhandled' end,
		coalesce(last_failure, 'the service has no handler for it')
	from (
		select topic, id, kept_at, last_failure from {{schema}}.intents
		union all select topic, id, null, null from {{schema}}.intent_timers where due_at <= now()
	) as i where kept_at is not null or last_failure is not null or not ` + intents.Handled("i.topic") + `
	order by 1, 2`
