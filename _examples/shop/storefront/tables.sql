create schema if not exists storefront;

create table if not exists storefront.orders (
    id       text primary key,
    customer text not null,
    card     text not null,
    lines    jsonb not null,
    cents    integer not null,
    status   text not null default 'placed' check (status in ('placed', 'confirmed', 'cancelled')),
    cause    text,
    reserved boolean not null default false,
    paid     boolean not null default false,
    shipment bigint
);
