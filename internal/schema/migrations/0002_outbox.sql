-- The primary key is the only index, to keep business transactions quick.
create table {{schema}}.outbox (
    id         bigint generated always as identity primary key,
    created_at timestamptz not null default now(),
    -- Null for a message without a delay.
    due_at     timestamptz,
    topic      text not null,
    headers    jsonb not null,
    payload    bytea not null,
    -- Null until a forwarder takes the row up. Then an object for each
    -- destination, with any of: due, claims, failures, attempts, error, parked
    -- and done.
    progress   jsonb
);

-- Delivered rows, if the forwarder is set to keep them.
create table {{schema}}.outbox_sent (
    id         bigint primary key,
    created_at timestamptz not null,
    sent_at    timestamptz not null default now(),
    topic      text not null,
    headers    jsonb not null,
    payload    bytea not null
);

create index outbox_sent_at on {{schema}}.outbox_sent (sent_at);

-- Writes an outbox row in the caller's transaction and returns its message id.
create function {{schema}}.publish(topic text, payload jsonb, headers jsonb default '{}')
returns text
language plpgsql
as $$
declare
    moment constant timestamptz := clock_timestamp();
    random constant text := replace(gen_random_uuid()::text, '-', '');
    body   bytea := convert_to(payload::text, 'UTF8');
    given  jsonb := coalesce(headers, '{}');
begin
    if topic is null or payload is null or jsonb_typeof(given) <> 'object' then
        raise invalid_parameter_value using
            message = 'pgmill: publish needs a topic, a payload, and headers that are a JSON object';
    end if;
    if octet_length(body) + octet_length(given::text) > 16777216 then
        raise program_limit_exceeded using
            message = 'pgmill: message is too large: the limit is 16 MiB of payload and headers';
    end if;

    -- Every header becomes a string, and a null or empty required one is missing.
    select coalesce(jsonb_object_agg(key, value), '{}') into given
    from jsonb_each_text(given)
    where value <> '' or value = '' and key not in ('messageId', 'name', 'occurredAt', 'contentType');

    given := jsonb_build_object(
        -- A UUIDv7: milliseconds, the version, and the rest of a random UUID.
        'messageId', (lpad(to_hex((date_part('epoch', moment) * 1000)::bigint), 12, '0') || '7' || substr(random, 14))::uuid,
        'name', topic,
        'occurredAt', to_char(moment at time zone 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"0+00:00"'),
        'contentType', 'application/json'
    ) || given;

    insert into {{schema}}.outbox (due_at, topic, headers, payload)
    values (
        coalesce(
            nullif(given->>'_watermill_delayed_until', '')::timestamptz,
            moment + nullif(given->>'_watermill_delayed_for', '')::interval),
        topic, given, body);
    return given->>'messageId';
end
$$;
