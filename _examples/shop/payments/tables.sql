create schema if not exists payments;

-- cents and card are null while the reservation is all that has been heard of an order.
create table if not exists payments.payments (
    order_id text primary key,
    cents    integer,
    card     text,
    reserved boolean not null default false,
    status   text not null default 'pending' check (status in ('pending', 'captured', 'declined', 'voided'))
);
