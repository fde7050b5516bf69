-- A row is an accepted command that has not completed.
create table {{schema}}.intents (
    -- Orders the commands of an aggregate. Unlike a clock it never steps back.
    seq            bigint generated always as identity,
    recorded_at    timestamptz not null,
    -- When a resumer should next look at the row. Null while it is kept, or
    -- queued behind another command of its aggregate.
    due_at         timestamptz,
    -- The stamp of the current claim, which fences its holder's writes.
    claimed_at     timestamptz,
    handed_over_at timestamptz,
    kept_at        timestamptz,
    attempts       integer not null default 1,
    conflicts      integer not null default 0,
    -- Hand-overs in a row that came to nothing: unwanted, stopped or cut off.
    passes         integer not null default 0,
    heavy          boolean not null,
    -- Set from the first claim until the command completes or is kept, so that
    -- an earlier command which commits late cannot start beside it.
    has_turn       boolean not null default false,
    id             text collate "C" primary key,
    state          text not null default 'pending',
    topic          text collate "C" not null,
    aggregate_id   text collate "C",
    last_failure   text,
    metadata       jsonb not null,
    payload        bytea not null
) with (fillfactor = 70, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);

create index intents_due on {{schema}}.intents (heavy, topic, due_at) where due_at is not null;
create index intents_turn on {{schema}}.intents (aggregate_id, has_turn desc, seq)
    where aggregate_id is not null and not heavy and kept_at is null;
create index intents_queued on {{schema}}.intents (aggregate_id) where due_at is null and kept_at is null;

-- Renewals stay out of the intent's row: a handler at repeatable read or above
-- could not delete a row that was updated while it ran.
create table {{schema}}.intent_renewals (
    id         text collate "C" primary key,
    -- A renewal outlives its intent for a while, and the id may be recorded again.
    seq        bigint not null,
    renewed_at timestamptz not null
);

-- These two functions run on the application's connections. Their setting keeps
-- a plan that was made for an empty table from reading all of a full one.

-- Returns the intent if this call took the hand-over over, and otherwise no row.
create function {{schema}}.take_over_intent(intent text, stamp timestamptz)
returns table (attempt integer, conflict_count integer, waited double precision)
language plpgsql set enable_seqscan = off as $$
begin
    return query
    update {{schema}}.intents i
    set state = 'running',
        handed_over_at = greatest(clock_timestamp(), i.handed_over_at + interval '1 millisecond'),
        -- A repeated hand-over was given longer than the grace; a running one is not.
        due_at = case when i.handed_over_at > i.claimed_at then least(i.due_at, now()) else i.due_at end
    where i.id = intent and i.claimed_at is not distinct from stamp and i.state in ('pending', 'handed_over')
    returning i.attempts, i.conflicts, extract(epoch from clock_timestamp() - i.recorded_at)::double precision;
end
$$;

-- Fails the transaction unless the hand-over is still the current one.
create function {{schema}}.complete_intent(intent text, stamp timestamptz) returns void
language plpgsql set enable_seqscan = off as $$
begin
    delete from {{schema}}.intents i
    where i.id = intent and i.claimed_at is not distinct from stamp and i.state in ('pending', 'handed_over', 'running');
    if not found then
        raise exception 'the hand-over of intent % is over', intent using errcode = 'PMI01';
    end if;
end
$$;
