create schema if not exists fulfilment;

create table if not exists fulfilment.stock (
    sku       text primary key,
    received  integer not null,
    available integer not null check (available >= 0)
);

insert into fulfilment.stock (sku, received, available)
select sku, units, units from (values
    ('wheat', 50000), ('rye', 50000), ('spelt', 50000), ('oats', 50000),
    ('semolina', 50000), ('starter', 50000), ('basket', 50000), ('millstone', 10)
) as delivery (sku, units)
on conflict do nothing;

create table if not exists fulfilment.reservations (
    order_id text not null,
    sku      text not null,
    quantity integer not null,
    primary key (order_id, sku)
);

-- Neither at nor order_id is unique, on purpose: only pgmill keeps the courier
-- from being called twice, and an order from shipping twice.
create table if not exists fulfilment.collections (
    at      timestamptz not null,
    parcels integer not null
);

create table if not exists fulfilment.shipments (
    id           bigint generated always as identity primary key,
    order_id     text not null,
    collected_at timestamptz
);
