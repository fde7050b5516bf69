package destinations

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/txctx"
	"github.com/pgmill/pgmill/internal/wake"
)

// The reasons for which a destination is not removed.
var (
	ErrUnknown = errors.New("pgmill: no such destination is recorded")
	ErrServed  = errors.New("pgmill: a running instance still has it")
)

// Status is how a recorded destination stands.
type Status struct {
	// Service is empty for a destination that gets the rows of every service. Name
	// is empty for the rows of a service that has no destination at all.
	Service, Name string
	// Served says that a running forwarder has it. SeenAt is when one last did.
	Served bool
	SeenAt time.Time
	// Waiting counts the rows that it has yet to get, delayed and parked ones included.
	Waiting int64
}

var listSQL = `select service, name, ` + Served("d") + `, seen_at,
		(select count(*) from {{schema}}.outbox as o where ` + Wants("d", "o") + ` and o.progress->d.slot->'done' is null)
	from {{schema}}.destinations as d
	union all
	select service, '', false, null, count(*) from {{schema}}.outbox as o
	where not exists (select from {{schema}}.destinations as d where ` + Wants("d", "o") + `) group by service
	order by 1, 2`

// List returns every destination, by service and name. It reads each outbox row.
func List(ctx context.Context, pool *pgxpool.Pool, s schema.Schema) ([]Status, error) {
	rows, _ := pool.Query(ctx, s.SQL(listSQL))
	list, err := pgx.CollectRows(rows, func(row pgx.CollectableRow) (d Status, err error) {
		var seen *time.Time
		if err = row.Scan(&d.Service, &d.Name, &d.Served, &seen, &d.Waiting); seen != nil {
			d.SeenAt = *seen
		}
		return d, err
	})
	if err != nil {
		return nil, fmt.Errorf("pgmill: list the outbox's destinations: %w", err)
	}
	return list, nil
}

var removeSQL = `with removed as (
		delete from {{schema}}.destinations as d where service = $1::text and name = $2::text and not ` + Served("d") + ` returning 1)
	select exists (select from removed), exists (select from {{schema}}.destinations where service = $1::text and name = $2::text)`

// Remove takes away a destination that no running forwarder has. The remaining
// forwarders then delete the rows that waited only for it.
func Remove(ctx context.Context, pool *pgxpool.Pool, s schema.Schema, service, name string) error {
	var removed, known bool
	err := pool.QueryRow(ctx, s.SQL(removeSQL), failure.Storable(service), failure.Storable(name)).Scan(&removed, &known)
	switch {
	case err != nil:
	case !known:
		err = ErrUnknown
	case !removed:
		err = fmt.Errorf("%w; stop that forwarder, or take the destination off its list", ErrServed)
	default:
		wake.NewHinter(pool, s.SQL(`{{schema}}.outbox`)).Changed(ctx, txctx.ExecOn(pool))
		return nil
	}
	return fmt.Errorf("remove destination %.80q of service %.80q: %w", name, service, err)
}
