-- "create schema if not exists" needs the right to create schemas even when
-- this one is already there.
do $$
begin
    if to_regnamespace('{{schema}}') is null then
        create schema {{schema}};
    end if;
end
$$;

create table {{schema}}.migrations (
    version    integer primary key,
    name       text not null,
    applied_at timestamptz not null default now()
);
