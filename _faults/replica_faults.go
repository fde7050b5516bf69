package faults

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/pgmill/pgmill/internal/retry"
)

func (r *run) kill(ctx context.Context, f fault) error {
	r.replicas[f.victim].kill()
	retry.Sleep(ctx, f.length-r.Lease)
	return r.replicas[f.victim].start(ctx)
}

func (r *run) pause(ctx context.Context, f fault) error {
	err := r.replicas[f.victim].signal(syscall.SIGSTOP)
	retry.Sleep(ctx, f.length)
	return errors.Join(err, r.replicas[f.victim].signal(syscall.SIGCONT))
}

func (r *run) exhaust(ctx context.Context, f fault) error {
	_, err := r.replicas[f.victim].ask(ctx, fmt.Sprintf(orderHoard, f.length))
	return err
}

func (r *run) silence(ctx context.Context, f fault) error {
	proxies := r.replicas[f.victim].proxies
	for _, proxy := range proxies {
		proxy.Silence()
	}
	retry.Sleep(ctx, f.length)
	for _, proxy := range proxies {
		if f.harsh {
			proxy.Cut()
		}
		proxy.Resume()
	}
	return nil
}

func (r *run) cutCommits(ctx context.Context, f fault) error {
	for range 5 {
		select {
		case <-r.replicas[f.victim].proxies[0].CutAtCommit():
		case <-time.After(patience):
			return fmt.Errorf("it has sent no COMMIT for %s", patience)
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}

func (r *run) terminate(ctx context.Context, f fault) error {
	return r.awaitSQL(ctx, "a backend to end",
		`select count(pg_terminate_backend(pid)) > 0 from pg_stat_activity where application_name = $1`, r.replicas[f.victim].Name)
}

// deploy takes every replica to the next release, which swaps a handler and a destination for others.
func (r *run) deploy(ctx context.Context, f fault) error {
	old := r.replicas[0].Release
	return inTurn(
		func() error { return r.introduce(ctx, f, old.next()) },
		func() error { return r.replace(ctx, f, 1, old.next()) },
		func() error { return r.withdraw(ctx, f, 0, old.next()) },
	)
}

// rollBack takes one replica to the next release and back. An old one restarts in between.
func (r *run) rollBack(ctx context.Context, f fault) error {
	old := r.replicas[0].Release
	return inTurn(
		func() error { return r.introduce(ctx, f, old.next()) },
		func() error { return r.replace(ctx, f, 1, old) },
		func() error { return r.withdraw(ctx, f, replicas-1, old) },
	)
}

func (r *run) replace(ctx context.Context, f fault, number int, with release) error {
	replica := r.replicas[number]
	if f.harsh {
		replica.kill()
	} else if err := replica.stop(); err != nil {
		return err
	}
	replica.Release = with
	return replica.start(ctx)
}

// introduce starts the first replica of a release. Every later note is owed to its handler and destination.
func (r *run) introduce(ctx context.Context, f fault, next release) error {
	if err := r.replace(ctx, f, replicas-1, next); err != nil || next == 0 {
		return err
	}
	handlers := []string{next.handler(), next.destination()}
	if err := r.exec(ctx, `insert into duties select key, unnest($1::text[]), version from keys where stream = 'mixed'`, handlers); err != nil {
		return err
	}
	return r.expectMoving(ctx, f, `stream = 'mixed'`, handlers...)
}

// withdraw replaces the last replica of a release, once that has had its turn at the notes so far.
func (r *run) withdraw(ctx context.Context, f fault, number int, with release) error {
	leaving := r.replicas[number].Release
	handlers := []string{mainHandler}
	if leaving > 0 {
		handlers = []string{leaving.handler(), leaving.destination()}
	}
	r.removed[leaving.handler()] = true
	return inTurn(
		func() error {
			return r.exec(ctx, `update duties d set upto = version from keys k where k.key = d.key and upto is null and handler = any($1)`, handlers)
		},
		func() error { return r.expectMoving(ctx, f, `stream = 'mixed'`, handlers...) },
		func() error { return r.replace(ctx, f, number, with) },
	)
}
