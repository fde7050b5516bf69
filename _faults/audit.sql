-- Counts the broken promises of the whole run so far. $1 lists the messages that
-- are set aside because the run planted trouble in them.
with applied as materialized (
    select key, version, at, handler, min(n) as first, min(ran) as ran, count(*) as times
    from effects group by key, version, at, handler
), matched as materialized (
    select a.*, p.key is null as phantom, p.due, p.withdrawn from applied a left join produced p using (key, version, at)
), owed as (
    select key, version, at, 'main' as handler from produced where not withdrawn
    union all
    select p.key, version, at, handler from produced p join duties d
        on d.key = p.key and version > after and (version <= upto or upto is null) and version % 2 = 1
), missing as materialized (
    select key, version, at, handler from owed o
    where not exists (select from applied a where (a.key, a.version, a.at, a.handler) = (o.key, o.version, o.at, o.handler))
        and not exists (select from jsonb_to_recordset($1) as s (key int, version int) where (s.key, s.version) = (o.key, o.version))
),
-- A broker does not go back in time with the database. So what was on its way
-- through one at a lagging promotion is only checked for duplicates.
lost as materialized (
    select * from missing m where not exists (select from lags l where l.key = m.key and m.at < promoted and m.version > applied)
), judged as materialized (
    select * from matched m where not exists (select from lags l where l.key = m.key and m.at < promoted and m.version > applied)
), overtaken as materialized (
    select * from (
        select *, max(version) over (partition by key, handler order by first) as highest from judged where not phantom and due is null
    ) as ordered where version < highest
)
select
    (select count(*) from produced),
    (select count(*) from missing) - (select count(*) from lost),
    (select count(*) from lost),
    (select count(*) from judged where phantom),
    -- A destination gets a message at least once.
    (select coalesce(sum(times - 1), 0) from applied where handler not like 'copy-%'),
    (select count(*) from overtaken),
    (select count(*) from matched where ran < due),
    (select count(*) from matched where withdrawn),
    (select count(*) - count(distinct (service, occurrence)) from ticks),
    (select count(*) from stale_writes),
    (select count(*) - count(distinct headers->>'messageId')
        from (select headers from pgmq.a_queue union all select headers from pgmq.a_topics) as archived),
    array(select format('%s: %s %s key %s version %s, written at %s, for %s', what, service, stream, key, e.version, at::time, handler) from (
        (select 'lost' as what, key, version, at, handler from lost order by at, version limit 10) union all
        (select 'reordered', key, version, at, handler from overtaken order by at, version limit 10) union all
        (select 'duplicated', key, version, at, handler from applied where times > 1 and handler not like 'copy-%' order by at limit 10)
    ) as e join keys using (key))
