-- How the transports bring messages into a service's queue.

-- A subscriber whose acks can be lost has a row here. Only the replica that wrote
-- its turn last may store what the subscriber delivers.
create table {{schema}}.intakes (
    service     text collate "C",
    source      text collate "C",
    -- The replica that holds the lease, where the broker does not choose one itself.
    owner       text not null,
    lease_until timestamptz not null default '-infinity',
    turn        text not null,
    -- Fingerprints of the messages stored last, which may be delivered again.
    recent      bytea not null default '',
    primary key (service, source)
) with (fillfactor = 20);

alter table {{schema}}.intakes alter recent set storage plain;

-- What a service published over AMQP and no queue took.
create table {{schema}}.amqp_unrouted (
    msg_id      bigint generated always as identity primary key,
    enqueued_at timestamptz not null default now(),
    service     text collate "C" not null,
    -- The broker's host, port and virtual host.
    broker      text not null,
    exchange    text collate "C" not null,
    topic       text collate "C" not null,
    key_hash    bigint,
    headers     jsonb not null,
    message     bytea not null,
    -- Why the broker will never take the message. It is not offered while this is set.
    reason      text
);

create index amqp_unrouted_order on {{schema}}.amqp_unrouted (service, exchange, msg_id) where reason is null;
create index amqp_unrouted_key on {{schema}}.amqp_unrouted (service, exchange, key_hash) where key_hash is not null;

alter table {{schema}}.sql_messages add due_at timestamptz;

-- The last offset that the service wants: the highest bigint while it is subscribed,
-- and the topic's last at the time it dropped it. Null until it first copies.
alter table {{schema}}.sql_positions add copy_until bigint;

-- Besides taking turns, writers see to it that no offset is drawn that a service
-- has passed. A sequence goes back when identity is restarted, and logical
-- replication does not carry it at all. The plan is made once, perhaps while the
-- log is short, so it is kept from reading the whole table.
create or replace function {{schema}}.sql_messages_take_turn() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
declare
    offsets constant regclass := pg_get_serial_sequence('{{schema}}.sql_messages', 'offset');
    used bigint;
begin
    perform pg_advisory_xact_lock(hashtext('pgmill.sql_messages'), tg_relid::integer);
    used := greatest(
        (select "offset" from {{schema}}.sql_messages order by "offset" desc limit 1),
        (select max(position) from {{schema}}.sql_positions));
    if used > coalesce(pg_sequence_last_value(offsets), 0) then
        perform setval(offsets, used);
    end if;
    return null;
end
$$;

-- Any metadata of the log as a queue's headers. json holds what jsonb refuses,
-- and one such row must not stop the copying.
create function {{schema}}.sql_headers(metadata json) returns jsonb language plpgsql immutable as $$
begin
    if json_typeof(metadata) is distinct from 'object' then
        return '{}';
    end if;
    return metadata::jsonb;
exception when data_exception or program_limit_exceeded then
    begin
        -- NUL and halves of surrogate pairs become U+FFFD.
        return regexp_replace(metadata::text, '(?<!\\)((?:\\\\)*)\\u(?:0000|d[89a-f][0-9a-f]{2})', '\1\\ufffd', 'gi')::jsonb;
    exception when data_exception or program_limit_exceeded then
        return jsonb_build_object('metadata', metadata::text);
    end;
end
$$;

-- When another writer's message is due, or null. Watermill cuts the time down to
-- whole seconds, so such a time stands for the end of its second.
create function {{schema}}.sql_due(until text) returns timestamptz language plpgsql stable strict as $$
begin
    return case
        when until ~ '^\d{4}-\d\d-\d\dT[\d:]{8}\.' then until::timestamptz
        when until ~ '^\d{4}-\d\d-\d\dT' then until::timestamptz + interval '1 second' end;
exception when data_exception then
    return null;
end
$$;

-- watermill-sql's own publisher has a table for each topic, and so names none.
create function {{schema}}.sql_messages_name_topic() returns trigger language plpgsql as $$
begin
    new.topic := nullif({{schema}}.sql_headers(new.metadata) ->> 'name', '');
    if new.topic is null then
        raise not_null_violation using message = 'pgmill: the message has no topic; set its "name" metadata';
    end if;
    return new;
end
$$;

create trigger name_topic before insert on {{schema}}.sql_messages
    for each row when (new.topic is null) execute function {{schema}}.sql_messages_name_topic();

call {{schema}}.extend_grants('delete', '{queue}', 'select, insert, update, delete on {{schema}}.intakes, {{schema}}.amqp_unrouted');
call {{schema}}.extend_grants('delete', '{sql_positions}', 'execute on function {{schema}}.sql_headers, {{schema}}.sql_due');
