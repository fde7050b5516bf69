package broadcast

const (
	table = `{{schema}}.broadcasts`

	insertSQL = `insert into {{schema}}.broadcasts (service, topic, headers, payload)
		select $1::text, $2::text, headers::jsonb, coalesce(payload, '')
		from unnest($3::text[], $4::bytea[]) with ordinality as given (headers, payload, n)
		order by n`

	// readSQL returns the reader's new position, beside each message of service $1
	// that snapshot $2 could not see. Those belong to transactions that were then
	// running or had not begun, so one that commits late is found, and one that
	// stays open delays no other. There is a row even if there is no message.
	readSQL = `
		select pg_current_snapshot()::text,
			pg_snapshot_xmax(pg_current_snapshot())::text::bigint,
			pg_snapshot_xmin(pg_current_snapshot()) < pg_snapshot_xmax(pg_current_snapshot()),
			coalesce((select number from {{schema}}.broadcast_round where only_row), 0),
			date_part('epoch', pg_postmaster_start_time()),
			fresh.topic, fresh.headers::text, fresh.payload
		from (select) as always left join (
			select * from {{schema}}.broadcasts
			where xid >= pg_snapshot_xmax($2::text::pg_snapshot)::text::bigint
			union all
			select * from {{schema}}.broadcasts
			where xid = any(array(select pg_snapshot_xip($2::text::pg_snapshot)::text::bigint))
		) as fresh on fresh.service = $1::text and pg_visible_in_snapshot(fresh.xid::text::xid8, pg_current_snapshot())
		order by fresh.id`

	// nextRoundSQL begins a round if the last is $1 seconds old.
	nextRoundSQL = `
		insert into {{schema}}.broadcast_round as last (number, began_at, began)
		values (1, now(), pg_current_snapshot())
		on conflict (only_row) do update
		set number = last.number + 1, began_at = excluded.began_at, began = excluded.began, expired = last.began
		where last.began_at <= now() - $1::int * interval '1 second'`

	// pruneSQL deletes up to $1 expired rows. A row whose transaction seems not to
	// have committed was restored from another server's dump.
	pruneSQL = `
		delete from {{schema}}.broadcasts where ctid = any(array(
			select ctid from {{schema}}.broadcasts
			where pg_visible_in_snapshot(xid::text::xid8, (select expired from {{schema}}.broadcast_round where only_row))
				or not pg_visible_in_snapshot(xid::text::xid8, pg_current_snapshot())
			order by xid limit $1::int for update skip locked))`
)
