-- The demo's faults are triggers, so that the services contain none.
create schema demo;

-- What the customers were told: that the order was accepted, or that it failed.
create table demo.answers (order_id text primary key, accepted boolean not null);

-- An order that fails at COMMIT, after its event has been published.
create function demo.refuse() returns trigger language plpgsql as $$
begin
    raise 'demo: this order is rolled back';
end $$;

create constraint trigger roll_back after insert on storefront.orders initially deferred
for each row when (new.customer = 'Rolled Back') execute function demo.refuse();

-- A handler that fails once, after its write. Only a sequence outlasts the
-- rollback, so each failure has one that is named after its table and its order.
create function demo.fail_once() returns trigger language plpgsql as $$
begin
    if nextval(to_regclass(format('demo.%I', tg_table_name || ' ' || new.order_id))) = 1 then
        raise 'demo: this handler fails once';
    end if;
    return null;
end $$;

create trigger fail_once after insert on fulfilment.reservations for each row execute function demo.fail_once();
create trigger fail_once after insert on fulfilment.shipments for each row execute function demo.fail_once();
-- By then the provider has taken the money.
create trigger fail_once after update on payments.payments
for each row when (new.status = 'captured') execute function demo.fail_once();

-- An event that is sent twice, under one message id.
create table demo.repeats (message_id text not null);

create function demo.repeat() returns trigger language plpgsql as $$
begin
    insert into pgmill.outbox (service, topic, headers, payload) values (new.service, new.topic, new.headers, new.payload);
    insert into demo.repeats values (new.headers->>'messageId');
    return null;
end $$;

create trigger repeat after insert on pgmill.outbox for each row when (new.id % 25 = 0) execute function demo.repeat();

-- A timeout runs only when the demo says so, however long a run takes.
create function demo.postpone() returns trigger language plpgsql as $$
begin
    new.due_at := new.due_at + interval '1 year';
    return new;
end $$;

create trigger postpone before insert on pgmill.intent_timers for each row execute function demo.postpone();
