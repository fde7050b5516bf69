-- The service that wrote a row, or '' if that is not known.
alter table {{schema}}.outbox add column service text collate "C" not null default '';

-- An id can come again after a failover, or when the identity is restarted.
alter table {{schema}}.outbox_sent
    add column service text collate "C" not null default '',
    drop constraint outbox_sent_pkey,
    add primary key (id, sent_at);

-- The destinations that any forwarder has had. A row stays until all of its own
-- have it, whichever forwarders are running.
create table {{schema}}.destinations (
    -- With '' it gets the rows of every service.
    service    text collate "C",
    name       text collate "C",
    -- Its key in outbox.progress. Destinations of one name and address share it.
    slot       text collate "C" not null,
    -- Where its publisher says that it sends, or ''.
    address    text not null,
    key_header text not null,
    since      timestamptz not null default now(),
    seen_at    timestamptz not null default now(),
    -- For each running forwarder, until when it counts as running.
    servers    jsonb not null default '{}',
    -- The rows that are left alone for a moment, because their topic is failing:
    -- for each group, the highest id and until when.
    rests      jsonb,
    primary key (service, name)
);

call {{schema}}.extend_grants('select', '{outbox}', 'select on {{schema}}.destinations');
call {{schema}}.extend_grants('delete', '{outbox}', 'insert, update, delete on {{schema}}.destinations');

-- Compressing is most of what a large payload costs, and lz4 is several times
-- faster than the default. Not every server has it.
do $$
begin
    alter table {{schema}}.outbox alter column payload set compression lz4;
    alter table {{schema}}.outbox_sent alter column payload set compression lz4;
exception when feature_not_supported then
    null;
end
$$;

-- A cast that fails would fail the statement for every other row too.
create function {{schema}}.time_or_null(value text) returns timestamptz
language plpgsql stable strict
as $$
begin
    return value::timestamptz;
exception when data_exception then
    return null;
end
$$;

-- For each service, what the progress of its rows contains once they are
-- finished. The key * stands for the services that have no destination of their own.
create function {{schema}}.outbox_needs() returns jsonb
language plpgsql stable
as $$
begin
    return (
        select jsonb_object_agg(writer.service, (
            select jsonb_object_agg(d.slot, '{"done": true}'::jsonb) from {{schema}}.destinations as d
            where writer.service = '' or d.service in ('', writer.service)))
        from (select service from {{schema}}.destinations union values (''), ('*')) as writer);
end
$$;

-- The highest id of each group of rows that a slot leaves alone now, or null.
create function {{schema}}.outbox_rests(of_slot text) returns jsonb
language plpgsql stable
as $$
begin
    return (
        select jsonb_object_agg(rest.key, rest.value->'upTo')
        from {{schema}}.destinations as d, jsonb_each(d.rests) as rest
        where d.slot = of_slot and (rest.value->>'until')::timestamptz > now());
end
$$;

grant execute on function {{schema}}.time_or_null(text), {{schema}}.outbox_needs(), {{schema}}.outbox_rests(text) to public;

-- Times without an end cannot be counted with.
update {{schema}}.outbox set due_at = case when due_at > now() then '9999-01-01Z' else created_at end
where not isfinite(due_at) or due_at > '9999-01-01Z';

-- Writes an outbox row in the caller's transaction and returns its message id.
create or replace function {{schema}}.publish(topic text, payload jsonb, headers jsonb default '{}')
returns text
language plpgsql
as $$
declare
    moment   constant timestamptz := clock_timestamp();
    random   constant text := replace(gen_random_uuid()::text, '-', '');
    layout   constant text := 'YYYY-MM-DD"T"HH24:MI:SS.US"0+00:00"';
    body     bytea := convert_to(payload::text, 'UTF8');
    given    jsonb := coalesce(headers, '{}');
    occurred timestamptz;
    asked    timestamptz;
    waited   timestamptz;
    due      timestamptz;
begin
    if coalesce(topic, '') = '' or payload is null or jsonb_typeof(given) <> 'object' then
        raise invalid_parameter_value using
            message = 'pgmill: publish needs a topic, a payload, and headers that are a JSON object';
    end if;

    -- Every header becomes a string, and a null or empty required one is missing.
    select coalesce(jsonb_object_agg(key, value), '{}') into given
    from jsonb_each_text(given)
    where value <> '' or value = '' and key not in ('messageId', 'name', 'occurredAt', 'contentType');

    occurred := coalesce((given->>'occurredAt')::timestamptz, moment);
    asked := nullif(given->>'_watermill_delayed_until', '')::timestamptz;
    waited := moment + nullif(given->>'_watermill_delayed_for', '')::interval;
    due := coalesce(asked, waited);
    -- Watermill sets both, and cuts the time down to whole seconds.
    if asked = date_trunc('second', asked) and waited > asked then
        due := least(waited, asked + interval '1 second');
    end if;
    if least(occurred, due) < '0001-01-01Z' or greatest(occurred, due) >= '10000-01-01Z' then
        raise invalid_parameter_value using
            message = 'pgmill: occurredAt and the end of a delay must be in the years 1 to 9999';
    end if;

    -- Postgres reads many more forms of a time than consumers do.
    if given->>'occurredAt' !~ '^[0-9]{4}-[0-9][0-9]-[0-9][0-9]T([01][0-9]|2[0-3]):[0-9][0-9]:[0-5][0-9]([.][0-9]+)?(Z|[+-][0-9][0-9]:[0-9][0-9])$' then
        given := given - 'occurredAt';
    end if;
    given := jsonb_build_object(
        -- A UUIDv7: milliseconds, the version, and the rest of a random UUID.
        'messageId', (lpad(to_hex((date_part('epoch', moment) * 1000)::bigint), 12, '0') || '7' || substr(random, 14))::uuid,
        'name', topic,
        'occurredAt', to_char(occurred at time zone 'UTC', layout),
        'contentType', 'application/json'
    ) || given;

    -- A destination counts the id twice: as a header, and as the message's UUID.
    if octet_length(body) + octet_length(given::text) + octet_length(given->>'messageId') > 16777216 then
        raise program_limit_exceeded using
            message = 'pgmill: message is too large: the limit is 16 MiB of payload and headers';
    end if;

    insert into {{schema}}.outbox (due_at, topic, headers, payload) values (due, topic, given, body);
    return given->>'messageId';
end
$$;
