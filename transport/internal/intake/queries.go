package intake

// In all statements $1 is the service, and in those on intakes $2 is the source.

// takeSQL writes the token $4, if the lease is $3's. A source that has no need of
// a lease has the empty owner.
const takeSQL = `
	insert into {{schema}}.intakes as i (service, source, owner, turn) values ($1::text, $2::text, $3::text, $4::text)
	on conflict (service, source) do update set turn = excluded.turn where i.owner = excluded.owner
	returning recent`

// fenceSQL aborts its transaction, by a null, unless the token is still $3. It
// comes last, so that a client that freezes while it sends holds no lock.
const fenceSQL = `
	insert into {{schema}}.intakes as i (service, source, owner, turn, recent) values ($1::text, $2::text, '', $3::text, $4::bytea)
	on conflict (service, source) do update set recent = excluded.recent, turn = case when i.turn = excluded.turn then i.turn end`

// The first test keeps waiting replicas from locking the row.
const acquireSQL = `
	insert into {{schema}}.intakes as i (service, source, owner, turn, lease_until)
	select $1::text, $2::text, $3::text, '', now() + $4::bigint * interval '1 microsecond'
	where not exists (select from {{schema}}.intakes where service = $1::text and source = $2::text and owner <> $3::text and lease_until > now())
	on conflict (service, source) do update set owner = excluded.owner, turn = '', lease_until = excluded.lease_until
	where i.owner = excluded.owner or i.lease_until <= now()`

const renewSQL = `
	update {{schema}}.intakes set lease_until = now() + $4::bigint * interval '1 microsecond'
	where service = $1::text and source = $2::text and owner = $3::text`

const wantedSQL = `
	select n from unnest($2::text[], $3::timestamptz[]) with ordinality as m (topic, sent, n)
	where m.topic = '' or exists (
		select from {{schema}}.handlers as h where h.service = $1::text and h.topic = m.topic and (h.gone_at is null or h.gone_at > m.sent))
	order by n`
