-- Messages for every running replica. Readers leave no trace here: each remembers
-- its last snapshot, and reads the rows of the transactions that committed since.
create table {{schema}}.broadcasts (
    xid     bigint not null default pg_current_xact_id()::text::bigint,
    id      bigint generated always as identity,
    service text collate "C" not null,
    topic   text not null,
    headers jsonb not null,
    payload bytea not null,
    primary key (xid, id)
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000);

-- Broadcasts are deleted in rounds. A round deletes what had committed when the
-- one before it began, so a reader that sees every round misses nothing.
create table {{schema}}.broadcast_round (
    only_row boolean primary key default true check (only_row),
    number   bigint not null,
    began_at timestamptz not null,
    began    pg_snapshot not null,
    expired  pg_snapshot
);

call {{schema}}.extend_grants('delete', '{queue}', 'select, insert, update, delete on {{schema}}.broadcasts, {{schema}}.broadcast_round');
