package destinations

import (
	"context"
	"time"

	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/sidepool"
)

// Record is a recorded destination.
type Record struct {
	Name string
	// Address is where it sends, or empty if that is not known.
	Address string
	// Slot is its key in a row's progress. Register sets it.
	Slot string
}

// Label names a destination among those of all services.
func Label(service, name string) string { return service + "/" + name }

// Server is a forwarder, as the record knows it.
type Server struct {
	Schema                 schema.Schema
	ID, Service, KeyHeader string
	Records                []Record
	// Retired names destinations to remove once none has served them for Grace.
	Retired []string
	Grace   time.Duration
}

var (
	turnSQL = `select pg_advisory_xact_lock(hashtextextended('pgmill.destinations.' || $1::text, 0))`

	// Two services may each have a "default", and both get the rows that have no
	// service. If they send to one address they share a slot, so that such a row
	// goes there once. Otherwise each needs its own, and the first gets the plain name.
	// A service's replicas may know one broker by several addresses, and must share
	// their leases. So it keeps a slot of its own for as long as any of them runs.
	chooseSlotSQL = `with namesake as (select * from {{schema}}.destinations where name = $2::text)
		select coalesce(
			(select slot from namesake where service = $1::text and address = $3::text),
			(select slot from namesake as own where service = $1::text and ` + Served("own") + `
				and slot not in (select slot from namesake where service <> $1::text)),
			(select min(slot) from namesake where address = nullif($3::text, '') and key_header = $4::text),
			(select choice from unnest(array[(select slot from namesake where service = $1::text),
					$2::text, $1::text || '/' || $2::text, $1::text || '/' || $2::text || '/' || gen_random_uuid()])
				with ordinality as choices (choice, rank)
			where choice is not null and choice not in (select slot from namesake where service <> $1::text)
			order by rank limit 1))`

	// $5 is the slot, or empty to choose one. $6 is the forwarder, and $7 for how
	// many microseconds it counts as running.
	recordSQL = `insert into {{schema}}.destinations as d (service, name, address, key_header, slot, servers)
		values ($1::text, $2::text, $3::text, $4::text, coalesce(nullif($5::text, ''), (` + chooseSlotSQL + `)),
			jsonb_build_object($6::text, now() + $7::bigint * interval '1 microsecond'))
		on conflict (service, name) do update
		set slot = excluded.slot, address = excluded.address, key_header = excluded.key_header, seen_at = now(),
			servers = (select coalesce(jsonb_object_agg(key, value), '{}') from jsonb_each_text(d.servers || excluded.servers)
				where value::timestamptz > now())
		returning slot`
)

var retireSQL = `delete from {{schema}}.destinations as d
	where service = $1::text and name = any($2::text[])
		and seen_at < now() - $3::bigint * interval '1 microsecond' and not ` + Served("d")

// Register records the server's destinations as served for life longer, which is
// zero if it does not run. It also removes those that the server has retired.
func (v *Server) Register(ctx context.Context, db *sidepool.Pool, life time.Duration) error {
	b := sidepool.NewBatch()
	b.Queue(turnSQL, v.Schema.String())
	slots := make([]string, len(v.Records))
	for i, r := range v.Records {
		b.Queue(v.Schema.SQL(recordSQL), v.Service, r.Name, r.Address, v.KeyHeader, r.Slot, v.ID, life.Microseconds()).
			QueryRow(sidepool.Into(&slots[i]))
	}
	if len(v.Retired) > 0 {
		b.Queue(v.Schema.SQL(retireSQL), v.Service, v.Retired, v.Grace.Microseconds())
	}
	if err := db.Send(ctx, b); err != nil {
		return err
	}
	for i, slot := range slots {
		v.Records[i].Slot = slot
	}
	return nil
}
