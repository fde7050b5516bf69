-- Someone may wait for the command, so its completion leaves a row in intent_results.
alter table {{schema}}.intents add column awaited boolean not null default false;

-- The service whose runners alone may claim the command, or '' for any.
alter table {{schema}}.intents add column service text collate "C" not null
    generated always as (coalesce(metadata ->> 'intentService', '')) stored;

drop index {{schema}}.intents_due;
create index intents_due on {{schema}}.intents (heavy, topic, service, due_at) where due_at is not null;

-- Commands that wait for their time. A runner then moves them to intents, which
-- puts them at the end of their aggregate's line.
create table {{schema}}.intent_timers (
    -- Orders the commands that are due at the same time.
    seq          bigint generated always as identity,
    due_at       timestamptz not null,
    recorded_at  timestamptz not null,
    heavy        boolean not null,
    awaited      boolean not null,
    id           text collate "C" primary key,
    topic        text collate "C" not null,
    aggregate_id text collate "C",
    metadata     jsonb not null,
    payload      bytea not null
) with (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 2000);

create index intent_timers_due on {{schema}}.intent_timers (due_at, seq);
create index intent_timers_aggregate on {{schema}}.intent_timers (aggregate_id) where aggregate_id is not null;

create table {{schema}}.intent_results (
    id          text collate "C" primary key,
    finished_at timestamptz not null,
    result      bytea not null
);

create index intent_results_finished on {{schema}}.intent_results (finished_at);

-- Where each recurring command stands. The command itself comes from the runners
-- that declare this version of it.
create table {{schema}}.intent_schedules (
    name        text collate "C" primary key,
    spec        text not null,
    zone        text not null,
    topic       text collate "C" not null,
    version     text not null,
    -- Versions that it has replaced, which return only once nobody declares this one.
    superseded  text[] not null default '{}',
    seen_at     timestamptz not null default now(),
    next_at     timestamptz not null,
    last_at     timestamptz,
    -- The intent of the last occurrence.
    last_id     text collate "C",
    -- How far a test has moved this schedule's clock.
    clock_ahead interval not null default '0'
) with (fillfactor = 50);

-- The topics that each runner handles or has a policy for.
create table {{schema}}.intent_handlers (
    topic        text collate "C",
    runner       text collate "C",
    service      text collate "C" not null default '',
    handles      boolean not null,
    max_attempts bigint,
    max_running  bigint,
    rate         bigint,
    per          interval,
    seen_at      timestamptz not null default now(),
    primary key (topic, runner)
) with (fillfactor = 50);

-- The claims of topics that have limits. One counts against max_running until it
-- has ended, and against the rate until a period after started_at.
create table {{schema}}.intent_slots (
    claimed_at timestamptz,
    -- A time by which the handler is known to have started.
    started_at timestamptz not null default 'infinity',
    ended      boolean not null default false,
    id         text collate "C",
    topic      text collate "C" not null,
    primary key (id, claimed_at)
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);

create index intent_slots_held on {{schema}}.intent_slots (topic) where not ended;
-- The condition is always true. It keeps a count of the held slots from using this index.
create index intent_slots_started on {{schema}}.intent_slots (topic, started_at) where started_at is not null;

-- Whoever may use intents may use the tables above.
do $$
declare
    held text;
begin
    foreach held in array array['select', 'insert', 'update', 'delete'] loop
        call {{schema}}.extend_grants(held, '{intents}', held || ' on {{schema}}.intent_timers, {{schema}}.intent_results,
            {{schema}}.intent_schedules, {{schema}}.intent_handlers, {{schema}}.intent_slots');
    end loop;
end
$$;

-- The functions below run on the application's connections. Their settings keep
-- a plan that was made for an empty table from reading all of a full one.

-- A sequence can go back, as in a copy made by logical replication. A new command
-- must still follow those that wait.
create function {{schema}}.place_intent_last() returns trigger
language plpgsql set enable_seqscan = off as $$
begin
    new.seq := coalesce((
        select i.seq + 1 from {{schema}}.intents i
        where i.aggregate_id = new.aggregate_id and not i.has_turn and i.seq >= new.seq and not i.heavy and i.kept_at is null
        order by i.seq desc limit 1), new.seq);
    return new;
end
$$;

-- Serializable transactions are left out, since that read would make them conflict.
create trigger place_last before insert on {{schema}}.intents for each row
when (new.aggregate_id is not null and not new.heavy and current_setting('transaction_isolation') <> 'serializable')
execute function {{schema}}.place_intent_last();

-- Deletes the intents with these ids, and locks their timers or, for good, deletes
-- those too. If one is running, it names that one and leaves no change and no
-- lock. own is the intent whose handler is calling, which does not count.
create function {{schema}}.withdraw_intents(ids text[], own text, for_good boolean, out started text, out existed boolean)
language plpgsql set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
declare
    moved boolean;
begin
    -- This waits for a runner that is moving the timer, so the next statement sees its intent.
    perform from {{schema}}.intent_timers t where t.id = any (ids) order by t.id for no key update;
    delete from {{schema}}.intents i where i.id = any (ids) and i.state <> 'running';
    existed := found;
    select i.id into started from {{schema}}.intents i where i.id = any (ids) and i.id is distinct from own limit 1;
    if found then
        raise using errcode = 'PMI02';
    end if;
    if for_good then
        delete from {{schema}}.intent_timers t where t.id = any (ids);
        existed := existed or found;
    end if;
exception
    when sqlstate 'PMI02' then
        existed := false;
    when serialization_failure then
        -- The caller's snapshot is older than the start. Or another transaction has
        -- moved the timer, which is an ordinary conflict and leaves its key in place.
        begin
            perform from {{schema}}.intent_timers t where t.id = any (ids) for key share;
            moved := found;
        exception when serialization_failure then
            moved := false;
        end;
        if moved then
            raise;
        end if;
        started := ids[1];
        existed := false;
end
$$;

-- Records commands, and returns null. Those in timed have a time or a wait in
-- microseconds, and replace what has their id. If that is running, nothing is
-- recorded and its id is returned.
create function {{schema}}.record_intents(
    ids text[], topics text[], payloads bytea[], headers text[], aggregates text[], heavies boolean[], awaits boolean[],
    beginnings text[], followers boolean[], timed text[], times text[], waits bigint[], own text)
returns text
language plpgsql set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
    moment timestamptz := clock_timestamp();
    running text;
    later text[] := '{}';
begin
    if timed is not null then
        select started into running from {{schema}}.withdraw_intents(timed, own, false);
        if running is not null then
            return running;
        end if;
        with stored as (
            insert into {{schema}}.intent_timers as t (id, topic, payload, metadata, aggregate_id, heavy, awaited, recorded_at, due_at)
            select c.id, c.topic, coalesce(c.payload, ''), c.metadata::jsonb, nullif(c.aggregate_id, ''), c.heavy, c.awaited, moment, due.at
            from unnest(ids, topics, payloads, headers, aggregates, heavies, awaits, times, waits)
                as c (id, topic, payload, metadata, aggregate_id, heavy, awaited, at, wait),
                lateral (select coalesce(c.at::timestamptz, moment + c.wait * interval '1 microsecond')) as due (at)
            where due.at > moment or due.at is not null and c.id = own
            on conflict (id) do update set seq = default, topic = excluded.topic, payload = excluded.payload,
                metadata = excluded.metadata, aggregate_id = excluded.aggregate_id, heavy = excluded.heavy,
                awaited = excluded.awaited, recorded_at = excluded.recorded_at, due_at = excluded.due_at
            returning t.id)
        select array(select id from stored) into later;
    end if;
    if true = any (awaits) then
        delete from {{schema}}.intent_results r where r.id = any (ids);
    end if;
    if cardinality(later) = cardinality(ids) then
        return null;
    end if;
    delete from {{schema}}.intent_timers t where t.id = any (ids) and t.id <> all (later);
    insert into {{schema}}.intents (id, topic, payload, metadata, aggregate_id, heavy, awaited, recorded_at, due_at)
    select c.id, c.topic, coalesce(c.payload, ''), c.metadata::jsonb, nullif(c.aggregate_id, ''), c.heavy, c.awaited,
        coalesce(c.began::timestamptz, clock_timestamp()), case when not c.follows then clock_timestamp() end
    from unnest(ids, topics, payloads, headers, aggregates, heavies, awaits, beginnings, followers)
        as c (id, topic, payload, metadata, aggregate_id, heavy, awaited, began, follows)
    where c.id <> all (later)
    on conflict (id) do nothing;
    return null;
end
$$;

-- Returns the intent if this call took the hand-over over, and otherwise no row.
-- It hardly waits for a lock, which a transaction that cancels the command may hold.
create or replace function {{schema}}.take_over_intent(intent text, stamp timestamptz, taker bigint default null)
returns table (attempt integer, conflict_count integer, waited double precision)
language plpgsql set enable_seqscan = off set lock_timeout = '200ms' as $$
declare
    paused boolean;
begin
    update {{schema}}.intents i
    set (state, due_at) = (
            select case when p.paused then 'pending' else 'running' end,
                -- A repeated hand-over was given longer than the grace; a running one is not.
                case when p.paused or i.handed_over_at > i.claimed_at then least(i.due_at, now()) else i.due_at end
            from (select exists (select from {{schema}}.pauses where kind = 'command' and name = i.topic) offset 0) as p (paused)),
        taken_by = taker,
        handed_over_at = greatest(clock_timestamp(), i.handed_over_at + interval '1 millisecond')
    where i.id = intent and i.claimed_at is not distinct from stamp and i.state in ('pending', 'handed_over')
    returning i.state = 'pending', i.attempts, i.conflicts, date_part('epoch', clock_timestamp() - i.recorded_at)
    into paused, attempt, conflict_count, waited;
    if not paused then
        return next;
    end if;
end
$$;

drop function {{schema}}.complete_intent(text, timestamptz);

-- Fails the transaction unless the hand-over is still the current one.
create function {{schema}}.complete_intent(intent text, stamp timestamptz, answer bytea default '') returns void
language plpgsql set enable_seqscan = off as $$
declare
    wanted boolean;
begin
    delete from {{schema}}.intents i
    where i.id = intent and i.claimed_at is not distinct from stamp and i.state in ('pending', 'handed_over', 'running')
    returning i.awaited into wanted;
    if not found then
        raise exception 'the hand-over of intent % is over', intent using errcode = 'PMI01';
    end if;
    if wanted then
        insert into {{schema}}.intent_results (id, finished_at, result) values (intent, clock_timestamp(), answer)
        on conflict (id) do update set finished_at = excluded.finished_at, result = excluded.result;
    end if;
end
$$;

call {{schema}}.extend_grants('insert', '{intents}',
    'execute on function {{schema}}.withdraw_intents, {{schema}}.record_intents, {{schema}}.complete_intent');
