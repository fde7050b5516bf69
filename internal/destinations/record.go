package destinations

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/sidepool"
)

// Record is a recorded destination.
type Record struct {
	Service, Name string
	// Slot is its key in a row's progress.
	Slot string
	// Address is where it sends, or empty if that is not known.
	Address   string
	KeyHeader string
}

// Label names a destination among those of all services.
func Label(service, name string) string { return service + "/" + name }

// Beginner is a pool.
type Beginner interface {
	BeginTx(context.Context, pgx.TxOptions) (pgx.Tx, error)
}

const (
	// Slots are chosen in turn. A process that freezes must not keep its turn.
	turnSQL = `select pg_advisory_xact_lock(hashtextextended('pgmill.destinations.' || $1::text, 0)),
		set_config('idle_in_transaction_session_timeout', '10s', true)`
	readSQL = `select service, name, slot, address, key_header from {{schema}}.destinations order by service, name`

	// $6 is a forwarder, or empty, and $7 for how many microseconds it counts as running.
	upsertSQL = `insert into {{schema}}.destinations as d (service, name, slot, address, key_header, servers)
		values ($1::text, $2::text, $3::text, $4::text, $5::text,
			jsonb_build_object($6::text, now() + $7::bigint * interval '1 microsecond') - '')
		on conflict (service, name) do update
		set slot = excluded.slot, address = excluded.address, key_header = excluded.key_header, seen_at = now(),
			servers = (select coalesce(jsonb_object_agg(key, value), '{}') from jsonb_each_text(d.servers || excluded.servers)
				where value::timestamptz > now())`
)

// Register records destinations, and sets the Slot of each.
func Register(ctx context.Context, db Beginner, s schema.Schema, records []*Record) error {
	return pgx.BeginTxFunc(ctx, db, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, turnSQL, s.String()); err != nil {
			return err
		}
		rows, _ := tx.Query(ctx, s.SQL(readSQL))
		known, err := pgx.CollectRows(rows, pgx.RowToStructByPos[Record])
		if err != nil {
			return err
		}
		b := &pgx.Batch{}
		for _, r := range records {
			r.Slot = r.slotAmong(known)
		}
		queueUpserts(b, s, records, "", 0)
		return tx.SendBatch(ctx, b).Close()
	})
}

// slotAmong chooses a destination's slot. Two services may each have a "default",
// and both get the rows that have no service. If they send to one address they
// share a slot, so that such a row goes there once. Otherwise each needs its own.
func (r Record) slotAmong(known []Record) string {
	candidates := []string{r.Name, Label(r.Service, r.Name)}
	var others []Record
	for _, k := range known {
		switch {
		case k.Name != r.Name:
		case k.Service != r.Service:
			others = append(others, k)
		case k.Address == r.Address:
			return k.Slot
		default:
			candidates = slices.Insert(candidates, 0, k.Slot)
		}
	}
	if i := slices.IndexFunc(others, func(k Record) bool { return k.Address == r.Address }); i >= 0 && r.Address != "" {
		return others[i].Slot
	}
	for i := 0; ; i++ {
		if i == len(candidates) {
			candidates = append(candidates, candidates[i-1]+"+")
		}
		if !slices.ContainsFunc(others, func(k Record) bool { return k.Slot == candidates[i] }) {
			return candidates[i]
		}
	}
}

// queueUpserts locks the records in the order given, which is by name for all callers.
func queueUpserts(b *pgx.Batch, s schema.Schema, records []*Record, server string, life time.Duration) {
	for _, r := range records {
		b.Queue(s.SQL(upsertSQL), r.Service, r.Name, r.Slot, r.Address, r.KeyHeader, server, life.Microseconds())
	}
}

// Server is a running forwarder.
type Server struct {
	ID, Service string
	// Records are its destinations, registered and sorted by name.
	Records []*Record
	// Retired names destinations to remove once none has served them for Grace.
	Retired []string
	Grace   time.Duration
}

const (
	retireSQL = `delete from {{schema}}.destinations as d
		where service = $1::text and name = any($2::text[]) and seen_at < now() - $3::bigint * interval '1 microsecond' and not `
	slotsSQL = `select array(select service || ' ' || slot from {{schema}}.destinations order by service, name)`
)

// Renew says that the server runs for life longer, and removes what it has
// retired. It returns a list that changes whenever the recorded destinations do.
func (v Server) Renew(ctx context.Context, db *sidepool.Pool, s schema.Schema, life time.Duration) (recorded []string, err error) {
	b := sidepool.NewBatch()
	queueUpserts(b, s, v.Records, v.ID, life)
	if len(v.Retired) > 0 {
		b.Queue(s.SQL(retireSQL+Served("d")), v.Service, v.Retired, v.Grace.Microseconds())
	}
	b.Queue(s.SQL(slotsSQL)).QueryRow(sidepool.Into(&recorded))
	err = db.Send(ctx, b)
	return recorded, err
}
