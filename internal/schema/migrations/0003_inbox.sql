-- One row for each message that a consumer has applied. The id leads the key,
-- so that the key also finds every consumer of one message. "C" compares bytes,
-- which is fast and does not change with the system's locale data.
create table {{schema}}.inbox (
    consumer   text collate "C" not null,
    message_id text collate "C" not null,
    applied_at timestamptz not null default now(),
    primary key (message_id, consumer)
);

create index inbox_applied_at on {{schema}}.inbox (applied_at);
