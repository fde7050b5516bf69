package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/pgmq"
	"github.com/pgmill/pgmill/internal/queue"
	"github.com/pgmill/pgmill/transport"
)

// needsPGMQ reports whether a service on pgmq is configured. The transport has a
// default, which alone says nothing.
func (x *exam) needsPGMQ() bool {
	return x.config.Transport == transport.PGMQTopics || x.onPGMQ() && (x.flags.Config != "" || x.config.Service != "")
}

func (x *exam) checkPGMQ(ctx context.Context) error {
	in, err := pgmq.Check(ctx, x.side())
	version := "pgmq " + cmp.Or(in.Version, "(SQL-only install)")
	switch missing, old := errors.Is(err, pgmq.ErrNotInstalled), errors.Is(err, pgmq.ErrTooOld); {
	case missing && x.needsPGMQ():
		x.found(fault, "pgmq is not installed, and the "+x.config.Transport+" transport needs it", "create extension pgmq;")
	case missing && len(x.schemas) == 0:
		x.found(fault, "there is neither pgmq nor a schema of pgmill's", "Check the database URL, or run: pgmill migrate")
	case missing:
		x.found(fine, "pgmq is not installed; only the pgmq transports need it")
	case old && x.onPGMQ():
		x.found(fault, err.Error(), "alter extension pgmq update;")
	case old:
		x.found(fine, version+" is too old, but only the pgmq transports need it")
	case err != nil && x.onPGMQ():
		return err
	default:
		x.found(fine, version)
	}
	return nil
}

// queueFaults reports the faults that are about dumps, or the others. The queues are
// none of a service's business if it is on another transport.
func (x *exam) queueFaults(ctx context.Context, aboutDumps bool, allWell string) error {
	if !x.onPGMQ() {
		return nil
	}
	faults, err := pgmq.Faults(ctx, x.side())
	for _, f := range faults {
		if f.NotDumped == aboutDumps {
			x.found(fault, f.Problem, f.Fix)
		}
	}
	if err == nil && !aboutDumps {
		err = x.checkArchives(ctx)
	}
	if err == nil {
		x.otherwise(allWell)
	}
	return err
}

func (x *exam) checkQueues(ctx context.Context) error {
	return x.queueFaults(ctx, false, "no pgmq queue is broken or hidden")
}

func (x *exam) checkBackups(ctx context.Context) error {
	return x.queueFaults(ctx, true, "pg_dump leaves out no queue")
}

// largeArchive has too many rows to be searched for dead letters within a second.
const largeArchive = 100_000

// checkArchives looks for large archives of queues that pgmill did not create.
func (x *exam) checkArchives(ctx context.Context) error {
	rows, _ := x.pool.Query(ctx, `select relname::text, format('create index concurrently %I on pgmq.%I (msg_id) where %s;', index, relname, $2::text)
		from pg_class, concat('pgmill_dead_', substr(relname, 3)) as index
		where relnamespace = to_regnamespace('pgmq') and relkind = 'r' and not relispartition and relname ~ '^a_' and reltuples >= $1::int
			and not exists (select from pg_class i where i.relnamespace = to_regnamespace('pgmq') and i.relname = index)
		order by 1`, largeArchive, queue.IsDead)
	var archive, fix string
	_, err := pgx.ForEachRow(rows, []any{&archive, &fix}, func() error {
		x.found(warning, fmt.Sprintf("pgmq.%s is large and has no index of its dead letters, so their count is an estimate", archive), fix)
		return nil
	})
	return err
}

func (x *exam) checkRoutes(ctx context.Context) error {
	if !x.onPGMQ() {
		return nil
	}
	routes, err := pgmq.ReadRoutes(ctx, x.side())
	if err != nil {
		return err
	}
	var configured []pgmq.Publication
	if c := x.config; x.needsPGMQ() {
		p := pgmq.Publication{Service: c.Service}
		if c.Transport != transport.PGMQTopics {
			p.Queues = distinct(append([]string{c.PGMQ.Publisher.Queue}, c.PGMQ.Publisher.Queues...))
		}
		configured = append(configured, p)
	}
	for _, f := range routes.Unreachable(configured...) {
		x.found(warning, f.Problem, f.Fix)
	}
	x.otherwise("the publishers reach every subscription")
	return nil
}
