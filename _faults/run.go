package faults

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/testenv"
)

// maxLead is how many messages the producers may be ahead of the handlers.
const maxLead = 10_000

type run struct {
	Config
	began       time.Time
	postgres    *testenv.Postgres
	broker      *testenv.RabbitMQ
	url         string
	pool        *pgxpool.Pool
	nodes       map[nodeID]*node
	serverLocks map[kind]*sync.Mutex

	mu     sync.Mutex // Guards report while faults are running.
	report Report
}

// Run makes a run, which ends early after a round that broke a promise. The
// error says that it could not be made or checked; the verdict is [Report.Err].
func Run(ctx context.Context, config Config) (_ *Report, err error) {
	if err := config.check(); err != nil {
		return nil, err
	}
	r := &run{
		Config: config, began: time.Now(), nodes: map[nodeID]*node{},
		serverLocks: map[kind]*sync.Mutex{crash: {}, restart: {}, snapshot: {}},
		report:      Report{seed: config.Seed, faults: map[kind]int{}},
	}
	defer func() { err = errors.Join(err, r.tearDown()) }()
	work, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	if err := r.setUp(work, abort); err != nil {
		return nil, err
	}

	for i, faults := range schedule(config) {
		r.report.failure = r.round(work, faults)
		if err := r.audit(ctx); err != nil {
			return nil, errors.Join(r.report.failure, err)
		}
		r.say("round %d of %d: %s", i+1, r.Rounds, r.report.lastLine())
		if r.report.failure != nil || r.report.findings != (findings{}) {
			r.report.took = time.Since(r.began)
			return &r.report, nil
		}
	}
	// A late copy may still have been on its way at the last audit.
	r.report.failure = r.eachNode((*node).stop)
	err = r.audit(ctx)
	r.report.took = time.Since(r.began)
	return &r.report, err
}

// round injects faults into a share of the messages. Then it leaves the nodes
// alone, so that no later fault can free one that is stuck, until all is done.
func (r *run) round(ctx context.Context, faults []fault) error {
	share := (r.Messages + r.Rounds - 1) / r.Rounds
	var start int
	err := r.pool.QueryRow(ctx, `update gate set open = true, lead = committed - handled + $1 from tally returning committed`,
		min(maxLead, 1+share/4)).Scan(&start)
	if err != nil {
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
		return r.awaitCommitted(busy, start+share)
	})
	if err := running.Wait(); err != nil {
		return err
	}

	// The lock waits for the transactions that found the gate open.
	err = await(ctx, "the gate to close", func(ctx context.Context) (bool, error) {
		_, err := r.pool.Exec(ctx, `do $$ begin lock table keys; update gate set open = false; end $$`)
		return true, err
	})
	if err != nil {
		return err
	}
	calm := time.Now()
	if err := r.awaitDrained(ctx); err != nil {
		return err
	}
	r.report.slowestDrain = max(r.report.slowestDrain, time.Since(calm))
	return r.measure(ctx)
}

func (r *run) strike(ctx context.Context, f fault) error {
	if err := r.inject(ctx, f); err != nil {
		return fmt.Errorf("%s: %w", f, err)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.report.faults[f.kind]++
	return nil
}

// awaitCommitted waits for as long as the number keeps rising.
func (r *run) awaitCommitted(ctx context.Context, goal int) error {
	for seen := -1; seen < goal; {
		before := seen
		retry.Sleep(ctx, pollEvery)
		err := await(ctx, "work to resume", func(ctx context.Context) (bool, error) {
			err := r.pool.QueryRow(ctx, `select committed from tally`).Scan(&seen)
			return seen > before, err
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// awaitDrained waits for as long as effects keep coming.
func (r *run) awaitDrained(ctx context.Context) error {
	for seen := -1; ; {
		err := await(ctx, "the backlog to clear", r.drained)
		if !errors.Is(err, errStalled) {
			return err
		}
		before := seen
		if countErr := r.pool.QueryRow(ctx, `select count(distinct id) from effects`).Scan(&seen); countErr != nil || seen == before {
			return errors.Join(err, countErr)
		}
	}
}

func (r *run) say(format string, args ...any) {
	fmt.Fprintf(r.Progress, "%s %s\n", time.Now().Format("15:04:05.000"), fmt.Sprintf(format, args...))
}
