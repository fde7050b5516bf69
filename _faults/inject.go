package faults

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/retry"
)

// cutsInARow is how many commits one fault cuts. Many are only those of a poll.
const cutsInARow = 5

// inject waits until the victim is free, makes the fault happen and lifts it.
// It returns an error unless the fault took place.
func (r *run) inject(ctx context.Context, f fault) error {
	n := r.nodes[f.victim]
	lock := r.serverLocks[f.kind]
	if f.kind.hitsNode() {
		lock = &n.faulty
	}
	lock.Lock()
	defer lock.Unlock()
	r.say("%s", f)

	switch f.kind {
	case kill:
		n.kill()
		retry.Sleep(ctx, f.length)
		return n.start(ctx)
	case pause:
		err := n.signal(syscall.SIGSTOP)
		retry.Sleep(ctx, f.length)
		return errors.Join(err, n.signal(syscall.SIGCONT))
	case exhaust:
		if _, err := n.ask(ctx, orderHoard); err != nil {
			return err
		}
		retry.Sleep(ctx, f.length)
		_, err := n.ask(ctx, orderRelease)
		return err
	case silence:
		n.silence(ctx, f)
		return nil
	case cutCommit:
		return n.cutCommits(ctx)
	case terminate:
		return r.terminate(ctx, n)
	case snapshot:
		return r.holdSnapshot(ctx, f.length)
	case crash:
		return r.outage(f, func() error {
			err := r.postgres.Crash()
			retry.Sleep(ctx, f.length)
			return errors.Join(err, r.postgres.Start(ctx))
		})
	default:
		return r.outage(f, func() error {
			if f.harsh {
				return errors.Join(r.broker.Kill(), r.broker.Start(ctx))
			}
			return r.broker.Restart(ctx)
		})
	}
}

func (n *node) silence(ctx context.Context, f fault) {
	for _, proxy := range n.proxies {
		proxy.Silence()
	}
	retry.Sleep(ctx, f.length)
	for _, proxy := range n.proxies {
		if f.harsh {
			proxy.Cut()
		}
		proxy.Resume()
	}
}

func (n *node) cutCommits(ctx context.Context) error {
	for range cutsInARow {
		select {
		case <-n.proxies[0].CutAtCommit():
		case <-time.After(patience):
			return fmt.Errorf("%s has sent no COMMIT for %s", n.id, patience)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

func (r *run) terminate(ctx context.Context, n *node) error {
	return await(ctx, "a backend of "+n.id.String(), func(ctx context.Context) (hit bool, err error) {
		err = r.pool.QueryRow(ctx, `select count(pg_terminate_backend(pid)) > 0 from pg_stat_activity where application_name = $1`,
			n.id.String()).Scan(&hit)
		return hit, err
	})
}

// holdSnapshot keeps vacuum from removing anything, until the time is up or Postgres crashes.
func (r *run) holdSnapshot(ctx context.Context, length time.Duration) error {
	return await(ctx, "a snapshot", func(ctx context.Context) (bool, error) {
		tx, err := r.pool.BeginTx(ctx, pgx.TxOptions{IsoLevel: pgx.RepeatableRead})
		if err != nil {
			return false, err
		}
		defer tx.Rollback(ctx)
		if _, err := tx.Exec(ctx, `select pg_current_xact_id()`); err != nil {
			return false, err
		}
		return retry.Sleep(ctx, length), nil
	})
}

// outage records how the noisiest nodes behave while down keeps a server away.
func (r *run) outage(f fault, down func() error) error {
	began := time.Now()
	before := map[*node]noise{}
	for _, n := range r.nodes {
		before[n] = n.noise()
	}
	err := down()
	o := outage{kind: f.kind, length: time.Since(began)}
	for n, was := range before {
		now := n.noise()
		o.lines, o.dials = max(o.lines, now.lines-was.lines), max(o.dials, now.dials-was.dials)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.report.outages = append(r.report.outages, o)
	return err
}

var errStalled = errors.New("waited in vain")

// await polls until done reports true. Its errors are taken for a fault in progress.
func await(ctx context.Context, what string, done func(context.Context) (bool, error)) error {
	bounded, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for {
		ok, err := done(bounded)
		if ok && err == nil {
			return nil
		}
		if !retry.Sleep(bounded, pollEvery) {
			if ctx.Err() != nil {
				return context.Cause(ctx)
			}
			return errors.Join(fmt.Errorf("%w for %s, for %s", errStalled, what, patience), err)
		}
	}
}
