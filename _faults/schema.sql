-- The application.
create table keys (road text, key int, version int not null default 0, primary key (road, key)) with (fillfactor = 20);
-- The truth about what committed: it is written in the transaction that publishes.
create table produced (road text not null, id uuid not null, key int not null, version int not null);
-- A row for each time that a handler's work committed, numbered in the order of handling.
create table effects (n bigserial, road text not null, id uuid not null, key int not null, version int not null);
create table failed_once (id uuid primary key);

-- Producers work while the gate is open and they lead the handlers by less than
-- lead. The sequence counts rollbacks too, so it errs towards letting them.
create table gate (open boolean not null, lead bigint not null);
insert into gate values (false, 0);
create view tally as
    select (select sum(version) from keys) as committed, (select last_value from effects_n_seq) as handled;
create view gate_state as select open and committed - handled < lead as room from gate, tally;

-- The inbox would hide what a stale worker does to a leased row, so triggers
-- watch: a claim signs the row, and any other change must come from the signer.
create table stale_writes (relation text, operation text, holder text, writer text);

create function sign_claim() returns trigger language plpgsql as $$
begin
    new.holder := current_setting('application_name');
    return new;
end
$$;

create function note_stale_write() returns trigger language plpgsql as $$
begin
    insert into public.stale_writes values (tg_relid::regclass, tg_op, old.holder, current_setting('application_name'));
    return null;
end
$$;

-- The arguments are expressions. claims is a row's count of claims, with %1$s for
-- the row. free says that the old row was nobody's, and open that anyone may delete it.
create procedure watch_fence(relation regclass, claims text, free text, open text) language plpgsql as $$
begin
    execute format('alter table %s add column holder text', relation);
    execute format('create trigger a_sign before update on %s for each row when (%s > %s and %s) execute function sign_claim()',
        relation, format(claims, 'new'), format(claims, 'old'), free);
    execute format($t$create trigger stale_update after update on %s for each row
        when (new.holder <> current_setting('application_name')) execute function note_stale_write()$t$, relation);
    execute format($t$create trigger stale_delete after delete on %s for each row
        when (old.holder <> current_setting('application_name') and not (%s)) execute function note_stale_write()$t$, relation, open);
end
$$;

select pgmq.create('ledger');
do $do$
declare
    claims constant text := $$coalesce((%1$s.progress->'default'->>'claims')::int, 0)$$;
    due    constant text := $$coalesce((old.progress->'default'->>'due')::timestamptz <= clock_timestamp(), true)$$;
begin
    call watch_fence('pgmq.q_ledger', '%1$s.read_ct', 'true', 'false');
    call watch_fence('road_amqp.outbox', claims, due, 'false');
    -- A hand-over in the same database needs no lease of its own.
    call watch_fence('road_pgmq.outbox', claims, due, due);
end
$do$;
