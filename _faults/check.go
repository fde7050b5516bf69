package faults

import (
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/admin"
)

// findings counts broken promises.
type findings struct {
	// lost messages committed and lack an effect. A phantom is an effect of no such message.
	lost, phantom int
	// duplicated counts effects beyond a message's first.
	duplicated int
	// reordered messages first took effect after a later one of their key.
	reordered int
	// early timers ran before their time, and uncancelled ones after they were moved or cancelled.
	early, uncancelled int
	// repeated counts runs of a schedule's occurrence beyond its first.
	repeated int
	// stalled counts keys that stood still during a fault that was none of theirs.
	stalled int
	// stale counts changes to a leased row by a process that had lost it.
	stale int
	// requeued counts copies beyond the first that the forwarders put into pgmq.
	requeued int
	// setAside counts the entries that wait for an operator, for no cause that the run planted.
	setAside int
}

//go:embed audit.sql
var auditSQL string

// audit reads the whole run so far from the database.
func (r *run) audit(ctx context.Context) error {
	planted, err := r.readSetAside(ctx)
	if err != nil {
		return fmt.Errorf("list what is set aside: %w", err)
	}
	f := &r.report
	return pgx.BeginTxFunc(ctx, r.pool, pgx.TxOptions{BeginQuery: `begin; set local work_mem = '256MB'; set local jit = off; set local enable_nestloop = off`},
		func(tx pgx.Tx) error {
			return tx.QueryRow(ctx, auditSQL, planted).Scan(&f.messages, &f.forfeited,
				&f.lost, &f.phantom, &f.duplicated, &f.reordered, &f.early, &f.uncancelled, &f.repeated, &f.stale, &f.requeued, &f.examples)
		})
}

// readSetAside returns the messages that are set aside for their planted trouble.
// It counts the rest, except those that only a handler which a deploy removed has missed.
func (r *run) readSetAside(ctx context.Context) ([]payload, error) {
	planted := []payload{}
	r.report.setAside = 0
	for e, err := range r.admin.All(ctx, admin.Filter{States: []admin.State{admin.Parked, admin.Dead, admin.Unrouted, admin.Kept}, WithMessage: true}) {
		if err != nil {
			return nil, err
		}
		var p payload
		switch {
		case json.Unmarshal(e.Message.Payload, &p) == nil && p.Trouble.planted():
			planted = append(planted, p)
		case r.removed[e.Handler] && strings.HasPrefix(e.Reason, "no replica runs handler"):
		default:
			r.report.setAside++
			r.report.lastSetAside = fmt.Sprintf("%s of topic %s and key %s: %s", admin.Noun(e.State), e.Topic, e.Key, e.Reason)
		}
	}
	return planted, nil
}

// backlog counts the entries that are on their way. Those in the broker cannot be seen.
func (r *run) backlog(ctx context.Context) (int64, error) {
	count, err := r.admin.Count(ctx, admin.Filter{
		States: []admin.State{admin.Ready, admin.Running, admin.Retrying, admin.Scheduled, admin.Blocked, admin.Parked},
	})
	return count.Total, errors.Join(append(count.Errors, err)...)
}

const footprintSQL = `select
	(select count(*) from pg_stat_activity where usename = 'app'),
	(select sum(pg_total_relation_size(name)) from unnest(array[
		'pgmill.outbox', 'pgmill.queue', 'pgmq.q_queue', 'pgmq.q_topics', 'pgmill.intents', 'pgmill.intent_timers']::regclass[]) as name)`

// measure records what the idle system holds on to.
func (r *run) measure(ctx context.Context) error {
	var connections, tables, heap, goroutines float64
	if err := r.pool.QueryRow(ctx, footprintSQL).Scan(&connections, &tables); err != nil {
		return err
	}
	reply, err := r.replicas[0].ask(ctx, orderMeasure)
	if err != nil {
		return err
	}
	if _, err := fmt.Sscan(reply, &heap, &goroutines); err != nil {
		return fmt.Errorf("the first replica answered %q: %w", reply, err)
	}
	r.report.record("connections", 20, connections)
	r.report.record("live tables, MiB", 64, tables/(1<<20))
	r.report.record("heap, MiB", 8, heap/(1<<20))
	r.report.record("goroutines", 30, goroutines)
	return nil
}
