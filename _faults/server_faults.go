package faults

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/testenv"
)

func (r *run) restartBroker(ctx context.Context, f fault) error {
	return r.outage(f, func() error {
		if f.harsh {
			return errors.Join(r.broker.Kill(), r.broker.Start(ctx))
		}
		return r.broker.Restart(ctx)
	})
}

func (r *run) crash(ctx context.Context, f fault) error {
	return r.outage(f, func() error {
		err := r.postgres.Crash()
		retry.Sleep(ctx, f.length-r.Lease)
		return errors.Join(err, r.postgres.Start(ctx))
	})
}

// holdSnapshot keeps vacuum from removing anything.
func (r *run) holdSnapshot(ctx context.Context, f fault) error {
	return r.holding(ctx, `select pg_current_xact_id()`, func() error {
		retry.Sleep(ctx, f.length+2*r.Lease)
		return nil
	})
}

// holding keeps a transaction open after a statement, until during returns or Postgres crashes.
func (r *run) holding(ctx context.Context, statement string, during func() error) error {
	var tx pgx.Tx
	err := await(ctx, patience, statement, func(ctx context.Context) (_ bool, err error) {
		tx, err = r.pool.BeginTx(ctx, pgx.TxOptions{BeginQuery: `begin isolation level repeatable read; ` + statement})
		return true, err
	})
	if err != nil {
		return err
	}
	defer tx.Rollback(ctx)
	return during()
}

const endSessionsSQL = `select pg_terminate_backend(pid) from pg_stat_activity where usename = 'app'`

// readOnly leaves sessions behind that stay read-only, as a full disk does on a hosted Postgres.
func (r *run) readOnly(ctx context.Context, f fault) error {
	return r.spell(ctx, f, `set default_transaction_read_only = on`, endSessionsSQL, `reset default_transaction_read_only`)
}

// limitConnections ends half of the sessions, and admits no new one.
func (r *run) limitConnections(ctx context.Context, f fault) error {
	return r.spell(ctx, f, `connection limit 0`, endSessionsSQL+` and random() < 0.5`, `connection limit -1`)
}

// spell changes the application's role for a while.
func (r *run) spell(ctx context.Context, f fault, change, end, undo string) error {
	return r.outage(f, func() error {
		err := errors.Join(r.exec(ctx, `alter role app `+change), r.exec(ctx, end))
		retry.Sleep(ctx, f.length)
		return errors.Join(err, r.exec(ctx, `alter role app `+undo))
	})
}

func (r *run) promoteSynchronous(ctx context.Context, f fault) error {
	return r.promote(ctx, f, func(standby *testenv.Postgres) error {
		return inTurn(
			func() error { return r.configure(ctx, `synchronous_standby_names = '*'`) },
			func() error {
				return r.awaitSQL(ctx, "a synchronous standby", `select exists (select from pg_stat_replication where sync_state = 'sync')`)
			},
			func() error { return standby.CatchUp(ctx) },
		)
	})
}

// Versions are used again after a lagging promotion, so those from before the last one say nothing.
const recordLagSQL = `
	with brokered as (update keys set forgiven = version where service = any($1) and stream in ('entries', 'mixed') returning key)
	insert into lags select key, pg_postmaster_start_time(), (
		select coalesce(max(version), 0) from effects e where e.key = b.key and handler = 'main' and ran < pg_postmaster_start_time()
			and at > (select coalesce(max(promoted), '-infinity') from lags))
	from brokered b`

func (r *run) promoteLagging(ctx context.Context, f fault) error {
	err := r.promote(ctx, f, func(standby *testenv.Postgres) error {
		return errors.Join(standby.CatchUp(ctx), standby.Disconnect(ctx))
	})
	if err != nil {
		return err
	}
	return r.exec(ctx, recordLagSQL, slices.DeleteFunc(slices.Clone(r.services), func(s serviceName) bool { return !s.usesBroker() }))
}

// promote starts a standby and prepares it. After the fault's length the primary
// crashes for good, and the standby takes its address.
func (r *run) promote(ctx context.Context, f fault, prepare func(standby *testenv.Postgres) error) error {
	standby, err := r.postgres.StartStandby(ctx)
	if err != nil {
		return err
	}
	if err := prepare(standby); err != nil {
		return errors.Join(err, standby.Close())
	}
	retry.Sleep(ctx, f.length-r.Lease)
	primary := r.postgres
	r.postgres = standby
	err = r.outage(f, func() error { return errors.Join(primary.Crash(), standby.TakeOver(ctx)) })
	if err = errors.Join(err, primary.Close()); err != nil {
		return err
	}
	return r.configure(ctx, frequentVacuum)
}

// outage records how the noisiest replicas behave while down keeps a server away.
func (r *run) outage(f fault, down func() error) error {
	began := time.Now()
	var before [replicas]noise
	for i, replica := range r.replicas {
		before[i] = replica.noise()
	}
	err := down()
	o := outage{kind: f.kind, length: time.Since(began)}
	for i, was := range before {
		now := r.replicas[i].noise()
		o.lines, o.dials = max(o.lines, now.lines-was.lines), max(o.dials, now.dials-was.dials)
	}
	r.note(func(report *Report) { report.outages = append(report.outages, o) })
	return err
}
