package faults

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/pgmill/pgmill/admin"
	"github.com/pgmill/pgmill/internal/testenv"
)

type run struct {
	Config
	postgres *testenv.Postgres // A promotion replaces it, under postgresLock.
	pooler   *testenv.PgBouncer
	broker   *testenv.RabbitMQ
	url      string
	pool     *pgxpool.Pool
	admin    *admin.Admin
	replicas []*replica
	// removed holds the handlers that a deploy has taken away, under keysLock.
	removed map[string]bool

	keysLock, postgresLock, brokerLock sync.Mutex

	mu     sync.Mutex // Guards report while faults are running.
	report Report
}

// Run makes a run, which ends early after a round that broke a promise. The
// error says that it could not be made or checked; the verdict is [Report.Err].
func Run(ctx context.Context, config Config) (_ *Report, err error) {
	if config, err = config.withDefaults(); err != nil {
		return nil, err
	}
	r := &run{
		Config: config, removed: map[string]bool{},
		report: Report{seed: config.Seed, faults: map[*kind]int{}, slowest: map[*kind]time.Duration{}},
	}
	defer func(began time.Time) {
		r.report.took = time.Since(began)
		err = errors.Join(err, r.tearDown())
	}(time.Now())
	work, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	if err := r.setUp(work, abort); err != nil {
		return nil, err
	}

	for i, faults := range schedule(config) {
		if r.report.failure = r.round(work, faults); r.report.failure != nil {
			// A fault that was cut short may have left Postgres down.
			return &r.report, errors.Join(r.postgres.Start(ctx), r.audit(ctx))
		}
		r.say("round %d of %d: %s", i+1, r.Rounds, r.report.lastLine())
		if r.report.findings != (findings{}) {
			return &r.report, nil
		}
	}
	// A late copy may still have been on its way at the last audit.
	r.report.failure = r.eachReplica((*replica).stop)
	return &r.report, r.audit(ctx)
}

// round injects faults into a share of the messages. Then it leaves the replicas
// alone, so that no later fault can free one that is stuck, until all is done.
func (r *run) round(ctx context.Context, faults []fault) error {
	start, share := r.report.messages, (r.Messages+r.Rounds-1)/r.Rounds
	if err := r.exec(ctx, `update gate set open = true`); err != nil {
		return err
	}
	running, busy := errgroup.WithContext(ctx)
	running.Go(func() error {
		for _, f := range faults {
			if err := r.awaitCommitted(busy, start+int(f.at*float64(share))); err != nil {
				return err
			}
			running.Go(func() error { return r.strike(busy, f) })
		}
		return nil
	})
	return inTurn(
		running.Wait,
		func() error { return r.awaitCommitted(ctx, start+share) },
		// The lock waits for the transactions that found the gate open.
		func() error { return r.exec(ctx, `do $$ begin lock table keys; update gate set open = false; end $$`) },
		func() error { return r.settle(ctx) },
		func() error { return r.measure(ctx) },
	)
}

// settle waits for the backlog to clear, and audits the run.
func (r *run) settle(ctx context.Context) error {
	calm := time.Now()
	err := awaitNumber(ctx, "the backlog to clear", 0, func(ctx context.Context) (int64, error) {
		n, err := r.backlog(ctx)
		return -n, err
	})
	if err != nil {
		return err
	}
	r.report.slowestDrain = max(r.report.slowestDrain, time.Since(calm))
	err = r.awaitSQL(ctx, "every schedule to run", `select count(distinct service) = $1 from ticks where occurrence > $2`, len(r.services), calm.Add(-tickEvery))
	if err != nil {
		return err
	}
	// What seems lost may still be in the broker.
	var unchecked error
	err = await(ctx, r.verdict, "the last effects", func(context.Context) (bool, error) {
		unchecked = r.audit(ctx)
		return r.report.lost == 0, unchecked
	})
	if errors.Is(err, errGaveUp) {
		return unchecked
	}
	return err
}

// strike injects a fault once it has its locks, which all take in the same order.
func (r *run) strike(ctx context.Context, f fault) error {
	hold := func(needed bool, lock *sync.Mutex) (release func()) {
		if !needed {
			return func() {}
		}
		lock.Lock()
		return lock.Unlock
	}
	holds := f.kind.holds
	defer hold(holds&onKeys != 0, &r.keysLock)()
	defer hold(holds&onPostgres != 0, &r.postgresLock)()
	defer hold(holds&onBroker != 0, &r.brokerLock)()
	for i, replica := range r.replicas {
		defer hold(holds&onReplicas != 0 || holds&onVictim != 0 && i == f.victim, &replica.faulty)()
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	r.say("%s", f)
	if err := f.kind.inject(r, ctx, f); err != nil {
		return fmt.Errorf("%s: %w", f, err)
	}
	r.note(func(report *Report) { report.faults[f.kind]++ })
	return nil
}

func (r *run) awaitCommitted(ctx context.Context, goal int) error {
	return awaitNumber(ctx, "work to resume", int64(goal), func(ctx context.Context) (n int64, err error) {
		err = r.pool.QueryRow(ctx, `select sum(version) from keys`).Scan(&n)
		return n, err
	})
}

func (r *run) note(change func(*Report)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change(&r.report)
}

func (r *run) say(format string, args ...any) {
	fmt.Fprintf(r.Progress, "%s %s\n", time.Now().Format("15:04:05.000"), fmt.Sprintf(format, args...))
}
