package faults

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/transport"
)

// findings counts broken promises.
type findings struct {
	// lost messages committed and have no effect. A phantom is an effect of no such message.
	lost, phantom int
	// duplicated counts effects beyond a message's first.
	duplicated int
	// reordered messages first took effect after a later one of their key.
	reordered int
	// stale counts changes to a leased row by a process that had lost it.
	stale int
	// requeued counts copies beyond the first that the forwarders put into pgmq.
	requeued int
	// setAside counts dead letters, unrouted messages, parked rows and kept intents.
	setAside int
}

// An effect matches only if all that the handler saw is what the producer wrote.
const auditSQL = `
	with applied as materialized (
		select road, id, key, version, min(n) as first, count(*) as times from effects group by id, road, key, version
	), matched as (
		select count(*) filter (where a.id is null) as lost, count(*) filter (where p.id is null) as phantom,
			coalesce(sum(times - 1), 0) as duplicated
		from produced p full join applied a using (id, road, key, version)
	), ordered as (
		select version < max(version) over (partition by road, key order by first) as overtaken from applied
	)
	select lost, phantom, duplicated, (select count(*) from ordered where overtaken), (select count(*) from stale_writes),
		greatest(0, (select count(*) from pgmq.a_ledger) - (select count(*) from produced where road = 'pgmq'))
	from matched`

// audit reads the whole run so far from the database.
func (r *run) audit(ctx context.Context) error {
	f := &r.report.findings
	r.report.messages = map[Road]int{}
	// A fault that was cut short may have left Postgres down.
	err := errors.Join(r.postgres.Start(ctx), pgx.BeginFunc(ctx, r.pool, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, `set transaction isolation level repeatable read; set local work_mem = '256MB'; set local jit = off`); err != nil {
			return err
		}
		var road Road
		var count int
		rows, _ := tx.Query(ctx, `select road, count(*) from produced group by road`)
		_, err := pgx.ForEachRow(rows, []any{&road, &count}, func() error {
			r.report.messages[road] = count
			return nil
		})
		return errors.Join(err, tx.QueryRow(ctx, auditSQL).Scan(&f.lost, &f.phantom, &f.duplicated, &f.reordered, &f.stale, &f.requeued))
	}))
	if err == nil {
		f.setAside, err = r.countSetAside(ctx)
	}
	if err != nil {
		return fmt.Errorf("audit: %w", err)
	}
	return nil
}

func (r *run) countSetAside(ctx context.Context) (total int, err error) {
	err = r.pool.QueryRow(ctx, `select
		(select count(*) from road_pgmq.outbox where progress @? '$.*.parked') +
		(select count(*) from road_amqp.outbox where progress @? '$.*.parked') +
		(select count(*) from road_intents.intents where kept_at is not null)`).Scan(&total)
	for _, road := range []Road{PGMQ, AMQP} {
		if err != nil || !r.uses(road) {
			continue
		}
		var t *transport.Transport
		if t, err = r.openTransport(ctx, road); err != nil {
			break
		}
		dead, deadErr := t.DeadLetters().Count(ctx)
		unrouted, unroutedErr := t.Unrouted().Count(ctx)
		if errors.Is(unroutedErr, errors.ErrUnsupported) {
			unroutedErr = nil
		}
		total, err = total+dead+unrouted, errors.Join(deadErr, unroutedErr, t.Close())
	}
	return total, err
}

// The broker's unacked messages cannot be counted, so its road is done when its effects are there.
const drainedSQL = `select case
	when exists (select from road_pgmq.outbox) or exists (select from road_amqp.outbox) or exists (select from pgmq.q_ledger)
		or exists (select from road_intents.intents where kept_at is null) then false
	else not exists (select id from produced where road = 'amqp' except select id from effects where road = 'amqp') end`

// drained reports whether nothing is on its way any more.
func (r *run) drained(ctx context.Context) (done bool, err error) {
	err = r.pool.QueryRow(ctx, drainedSQL).Scan(&done)
	return done, err
}

const footprintSQL = `select
	(select count(*) from pg_stat_activity where backend_type = 'client backend' and application_name <> ''),
	(select sum(pg_total_relation_size(name)) from unnest(array['road_pgmq.outbox', 'road_amqp.outbox', 'pgmq.q_ledger',
		'road_intents.intents', 'road_intents.intent_renewals']::regclass[]) as name)`

// measure records what the idle system holds on to.
func (r *run) measure(ctx context.Context) error {
	var connections, tables int
	if err := r.pool.QueryRow(ctx, footprintSQL).Scan(&connections, &tables); err != nil {
		return err
	}
	r.report.record("connections", 20, float64(connections))
	r.report.record("live tables, MiB", 64, float64(tables)/(1<<20))
	for _, id := range fleet(r.Config) {
		if !id.veteran() {
			continue
		}
		reply, err := r.nodes[id].ask(ctx, orderMeasure)
		if err != nil {
			return err
		}
		var heap, goroutines float64
		if _, err := fmt.Sscan(reply, &heap, &goroutines); err != nil {
			return fmt.Errorf("%s answered %q: %w", id, reply, err)
		}
		r.report.record(id.String()+" heap, MiB", 8, heap/(1<<20))
		r.report.record(id.String()+" goroutines", 30, goroutines)
	}
	return nil
}
