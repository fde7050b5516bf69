-- The services whose consumer of this name has applied the message. Null, which
-- is what an instance without a service writes, counts for all of them. They
-- share a row, so that the key also keeps such an instance and a service apart.
alter table {{schema}}.inbox add column services text[] collate "C";

-- Marks a message, and returns false if it was marked already. A conflict waits
-- for the transaction that wrote the mark, but not for long: that may be frozen.
create function {{schema}}.mark_message(by_consumer text, of_service text, id text) returns boolean
language plpgsql set lock_timeout = '100ms' as $$
begin
    insert into {{schema}}.inbox (consumer, message_id, services)
    values (by_consumer, id, nullif(array[of_service], '{""}'))
    on conflict do nothing;
    if not found and of_service <> '' then
        update {{schema}}.inbox set services = services || of_service, applied_at = now()
        where message_id = id and consumer = by_consumer and of_service <> all (services);
    end if;
    return found;
end
$$;

-- Does the same for distinct ids, and returns those that were marked already.
-- All callers insert in one order, so two that overlap do not deadlock.
create function {{schema}}.mark_messages(by_consumer text, of_service text, ids text[]) returns setof text
language plpgsql set lock_timeout = '100ms' as $$
begin
    return query
    with marked as (
        insert into {{schema}}.inbox (consumer, message_id, services)
        select by_consumer, id, nullif(array[of_service], '{""}') from unnest(ids) as id order by id collate "C"
        on conflict do nothing
        returning message_id),
    conflicts as materialized (select unnest(ids) collate "C" as id except select message_id from marked)
    select id collate "default" from conflicts
    where of_service = '' or not {{schema}}.mark_message(by_consumer, of_service, id);
end
$$;

-- A handler's transaction holds a cursor on this function. Postgres evaluates
-- such a cursor at the commit, so only pgmill, which closes it first, can commit.
create function {{schema}}.refuse_commit() returns void language plpgsql as $$
begin
    raise exception 'only pgmill may commit the transaction of a handler' using errcode = 'invalid_transaction_termination';
end
$$;

-- When a process last said that the slow handler on a backend is still running.
create table {{schema}}.heartbeats (
    pid     integer primary key,
    seen_at timestamptz not null
);

call {{schema}}.extend_grants('delete', '{inbox, intents}', 'select, insert, update, delete on {{schema}}.heartbeats');
call {{schema}}.extend_grants('delete', '{inbox, intents}',
    'execute on function {{schema}}.mark_message, {{schema}}.mark_messages, {{schema}}.refuse_commit');
