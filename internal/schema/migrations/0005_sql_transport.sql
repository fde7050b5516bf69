-- The sql transport. Services that use another transport leave these tables empty.

-- Every topic is in one log, so that order per key holds across topics. The
-- first six columns are watermill-sql's.
create table {{schema}}.sql_messages (
    "offset"       bigint generated always as identity primary key,
    uuid           text not null,
    created_at     timestamptz not null default now(),
    payload        bytea,
    metadata       json,
    transaction_id xid8 not null default pg_current_xact_id(),
    topic          text not null,
    service        text -- Set on a replayed dead letter, which is for that service alone.
);
create index on {{schema}}.sql_messages (topic, "offset");
create index on {{schema}}.sql_messages (created_at);

-- Writers take turns from before they draw an offset until they commit. So
-- offsets become visible in order, and a reader's position skips nothing
-- without having to wait for unrelated transactions.
create function {{schema}}.sql_messages_take_turn() returns trigger language plpgsql as $$
begin
    perform pg_catalog.pg_advisory_xact_lock(pg_catalog.hashtext('pgmill.sql_messages'), tg_relid::integer);
    return null;
end
$$;
create trigger take_turn before insert on {{schema}}.sql_messages
    for each statement execute function {{schema}}.sql_messages_take_turn();

-- A service is a consumer group. One replica at a time holds its lease.
create table {{schema}}.sql_services (
    service     text primary key,
    owner       text not null,
    lease_until timestamptz not null
);

-- A service is done with a topic's messages up to position, except for pending.
create table {{schema}}.sql_positions (
    topic    text,
    service  text,
    position bigint not null default 0,
    pending  bigint[] not null default '{}',
    primary key (topic, service)
);

create table {{schema}}.sql_dead_letters (
    service    text,
    "offset"   bigint,
    uuid       text not null,
    created_at timestamptz not null default now(),
    payload    bytea,
    metadata   json,
    topic      text not null,
    attempts   integer not null,
    reason     text not null,
    primary key (service, "offset")
);
