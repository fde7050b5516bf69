-- The application. A message is known by its key, its version and the time at
-- which it was written, since a version that did not commit is used again.
create table keys (
    key        serial primary key,
    service    text not null,
    stream     text not null,
    -- A transaction writes up to burst messages for each of width keys. It passes
    -- over a key whose handler is lead versions behind, so one key's trouble stops no other's producer.
    burst      int not null,
    width      int not null,
    lead       int not null,
    version    int not null default 0,
    written    timestamptz not null default now(),
    -- The handler is not waited for up to this version.
    forgiven   int not null default 0,
    -- What the run has planted in the message with the version trouble_at.
    trouble    text,
    trouble_at int
) with (fillfactor = 20);

create table gate as select false as open;

-- The truth about what committed: it is written in the transaction that publishes.
create table produced (
    key int not null, version int not null, at timestamptz not null, trouble text,
    -- These are a timer's. It is withdrawn if it was moved or cancelled before it ran.
    due timestamptz, withdrawn boolean not null default false
);
create index on produced (key, version) where due is not null;

-- A row for each time that a handler's or a destination's work committed, numbered in that order.
create table effects (
    key int not null, version int not null, at timestamptz not null, handler text not null,
    n bigserial, ran timestamptz not null default clock_timestamp()
);
create index on effects (key, handler, version);

create table ticks (service text not null, occurrence timestamptz not null);
create table failed_once (key int, version int, primary key (key, version));

create function has_room(k keys) returns boolean language sql stable as $$
    select k.version < k.lead + greatest(k.forgiven, (select max(version) from effects where key = k.key and handler = 'main'))
$$;

-- The supervisor's records.

-- A release's handler or destination must get a key's notes in this range of versions.
create table duties (key int not null, handler text not null, after int not null, upto int);

-- For each lagging promotion and each key on a broker, the last version that the new primary had applied.
create table lags (key int not null, promoted timestamptz not null, applied int not null);

create table refused (topic text primary key);
create table stale_writes (operation text, holder text, writer text);

create function refuse() returns trigger language plpgsql as $$
begin
    if exists (select from public.refused where topic = tg_argv[0]) then
        raise 'the topic % is refused on purpose', tg_argv[0];
    end if;
    return new;
end
$$;

-- The inbox would hide what a stale worker does to a leased row, so this watches:
-- a claim signs the row, and any other change must come from the signer.
create function watch_lease() returns trigger language plpgsql as $$
declare
    writer constant text := current_setting('application_name');
begin
    if new.read_ct > old.read_ct then
        new.holder := writer;
    elsif writer not in (old.holder, 'supervisor') then
        insert into public.stale_writes values (tg_op, old.holder, writer);
    end if;
    return coalesce(new, old);
end
$$;

-- Adds the triggers, once the services have made their tables.
create procedure add_triggers() language plpgsql as $$
begin
    alter table pgmill.queue add column holder text;
    create trigger watch_lease before update or delete on pgmill.queue for each row execute function watch_lease();

    perform pgmq.create('queue'), pgmq.create('topics');
    create trigger refuse before insert on pgmq.q_queue for each row
        when (new.headers->>'name' = 'queue.note') execute function refuse('queue.note');
    create trigger refuse before insert on pgmq.q_topics for each row
        when (new.headers->>'name' = 'topics.note') execute function refuse('topics.note');
    create trigger refuse before insert on pgmill.queue for each row
        when (new.topic = 'local.note') execute function refuse('local.note');
    create trigger refuse before insert on pgmill.sql_messages for each row
        when (new.topic = 'sql.note') execute function refuse('sql.note');
end
$$;
