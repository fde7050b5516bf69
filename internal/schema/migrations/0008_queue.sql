-- The queues of the services whose transport is not pgmq. The columns that a
-- pgmq queue also has mean the same here, so one consumer reads both.
create table {{schema}}.queue (
    msg_id      bigint generated always as identity primary key,
    enqueued_at timestamptz not null default now(),
    -- When the row can next be claimed: after its delay, its lease or its backoff.
    -- It is infinity while the row is unrouted, because its topic has no handler.
    vt          timestamptz not null default now(),
    -- Raised by each claim, which it fences.
    read_ct     integer not null default 0,
    service     text collate "C" not null,
    topic       text collate "C" not null,
    headers     jsonb not null,
    message     bytea not null
) with (fillfactor = 50, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000);

-- The rows that wait for a retry or for another replica, and hold back their keys.
create index queue_held on {{schema}}.queue (service) where headers ?| array['pgmill-error', 'pgmill-awaits'];

-- Dead letters, under ids of their own. The header pgmill-reason says why.
create table {{schema}}.queue_archive (
    msg_id      bigint generated always as identity primary key,
    enqueued_at timestamptz not null,
    archived_at timestamptz not null default now(),
    vt          timestamptz not null,
    read_ct     integer not null,
    service     text collate "C" not null,
    topic       text collate "C" not null,
    headers     jsonb not null,
    message     bytea not null
);

create index queue_archive_service on {{schema}}.queue_archive (service, msg_id);

-- Each service, as its latest replica described it.
create table {{schema}}.services (
    name       text collate "C" primary key,
    transport  text not null,
    -- The pgmq queue that it reads, or null for the table above.
    pgmq_queue text,
    -- Empty if it keeps no order.
    key_header text not null,
    seen_at    timestamptz not null default now()
);

-- Each running instance of a service renews its row, and deletes it when it stops.
create table {{schema}}.replicas (
    id         text collate "C" primary key,
    service    text collate "C" not null,
    host       text not null,
    started_at timestamptz not null default now(),
    seen_at    timestamptz not null default now()
);

-- The handlers that any replica of a service runs. A message is acked only when
-- all those of its topic have had it.
create table {{schema}}.handlers (
    service text collate "C",
    topic   text collate "C",
    handler text collate "C",
    since   timestamptz not null default now(),
    -- Renewed by every replica that runs the handler.
    seen_at timestamptz not null default now(),
    -- Set when no replica has run it for long. Messages enqueued before then
    -- become dead letters, and later ones do without it.
    gone_at timestamptz,
    primary key (service, topic, handler)
);

-- What an operator has paused. A queue's name is its pgmq queue's or its service's.
create table {{schema}}.pauses (
    kind      text check (kind in ('queue', 'destination', 'command', 'schedule')),
    name      text collate "C",
    paused_at timestamptz not null default now(),
    paused_by text not null default current_user,
    primary key (kind, name)
);

-- For migrations: grants what is given to each role that holds a privilege on one
-- of this schema's tables, so that it needs no new grant to go on with its job.
create procedure {{schema}}.extend_grants(held text, on_any name[], given text) language plpgsql as $$
declare
    holder text;
begin
    for holder in
        select distinct case grantee when 0 then 'public' else grantee::regrole::text end
        from pg_catalog.pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
        where relnamespace = '{{schema}}'::regnamespace and relname = any (on_any) and privilege_type = upper(held)
    loop
        execute 'grant ' || given || ' to ' || holder;
    end loop;
end
$$;

call {{schema}}.extend_grants('delete', '{outbox, inbox, intents, sql_positions}', 'select, insert, update, delete
    on {{schema}}.queue, {{schema}}.queue_archive, {{schema}}.services, {{schema}}.replicas, {{schema}}.handlers');
call {{schema}}.extend_grants('select', '{migrations, outbox, intents}', 'select on {{schema}}.pauses');
