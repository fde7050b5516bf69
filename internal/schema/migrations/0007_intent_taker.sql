-- Who took the current hand-over over. A transport may deliver one twice, and a
-- worker that never heard how its take-over went must not end the other's run.
alter table {{schema}}.intents add column taken_by bigint;

drop function {{schema}}.take_over_intent(text, timestamptz);

-- Returns the intent if this call took the hand-over over, and otherwise no row.
create function {{schema}}.take_over_intent(intent text, stamp timestamptz, taker bigint default null)
returns table (attempt integer, conflict_count integer, waited double precision)
language plpgsql set enable_seqscan = off as $$
begin
    return query
    update {{schema}}.intents i
    set state = 'running', taken_by = taker,
        handed_over_at = greatest(clock_timestamp(), i.handed_over_at + interval '1 millisecond'),
        -- A repeated hand-over was given longer than the grace; a running one is not.
        due_at = case when i.handed_over_at > i.claimed_at then least(i.due_at, now()) else i.due_at end
    where i.id = intent and i.claimed_at is not distinct from stamp and i.state in ('pending', 'handed_over')
    returning i.attempts, i.conflicts, extract(epoch from clock_timestamp() - i.recorded_at)::double precision;
end
$$;
