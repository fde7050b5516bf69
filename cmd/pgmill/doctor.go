package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/pgmqpubsub"
	"github.com/pgmill/pgmill/transport"
)

type doctorCmd struct {
	Role            given `placeholder:"NAME" help:"Check the grants of this role instead of the connection's."`
	LongTransaction age   `default:"5m" placeholder:"AGE" help:"Warn of transactions older than this (${default})."`
	Strict          bool  `help:"Exit with 1 on warnings too."`
}

type level string

const (
	fine    level = "ok"
	warning level = "warn"
	fault   level = "fail"
)

type finding struct {
	Check  string `json:"check"`
	Level  level  `json:"level"`
	Detail string `json:"detail"`
	// Fix is what to do: a sentence, or statements to run.
	Fix []string `json:"fix"`
}

// exam is one run of the checks.
type exam struct {
	*env
	doctorCmd
	schemas  []string
	check    string // The one in progress.
	findings []finding
}

func (x *exam) found(l level, detail string, fix ...string) {
	x.findings = append(x.findings, finding{x.check, l, detail, append([]string{}, fix...)})
}

func (c doctorCmd) Run(ctx context.Context, e *env) error {
	if err := e.connect(ctx); err != nil {
		return err
	}
	schemas, err := e.allSchemas(ctx)
	if err != nil {
		return err
	}
	x := &exam{env: e, doctorCmd: c, schemas: schemas}
	for _, check := range []struct {
		name string
		run  func(context.Context) error
	}{
		{"pgmq", x.checkPGMQ}, {"schema", x.checkSchemas}, {"grants", x.checkGrants},
		{"transactions", x.checkTransactions}, {"bloat", x.checkBloat}, {"backups", x.checkBackups},
	} {
		x.check = check.name
		if err := check.run(ctx); ctx.Err() != nil {
			return ctx.Err()
		} else if err != nil {
			x.found(fault, "cannot check: "+redact(err.Error()))
		}
	}
	if err := e.result(map[string][]finding{"findings": x.findings}, x.print); err != nil {
		return err
	}
	var problems int
	for _, f := range x.findings {
		if f.Level == fault || f.Level == warning && c.Strict {
			problems++
		}
	}
	if problems > 0 {
		return fmt.Errorf("found %s", counted(problems, "problem"))
	}
	return nil
}

func (x *exam) print() {
	const line = "%-4s  %-12s  %s"
	for _, f := range x.findings {
		x.say(line, f.Level, f.Check, oneLine(f.Detail))
		for _, step := range f.Fix {
			x.say(line, "", "", "  "+oneLine(step))
		}
	}
}

func (x *exam) checkPGMQ(ctx context.Context) error {
	in, err := pgmqpubsub.NewAdmin(x.pool).Installation(ctx)
	name, version := x.config.Transport, "pgmq "+cmp.Or(in.Version, "(SQL-only install)")
	// The transport has a default, which says nothing unless a service is configured.
	needed := name == transport.PGMQTopics || name == transport.PGMQQueue && (x.flags.Config != "" || x.config.Service != "")
	switch missing := errors.Is(err, pgmqpubsub.ErrNotInstalled); {
	case missing && needed:
		x.found(fault, "pgmq is not installed, and the "+name+" transport needs it", "create extension pgmq;")
	case missing && len(x.schemas) == 0:
		x.found(fault, "there is neither pgmq nor a schema of pgmill's", "Check the database URL, or run: pgmill migrate")
	case missing:
		x.found(fine, "pgmq is not installed; only the pgmq transports need it")
	case errors.Is(err, pgmqpubsub.ErrTooOld):
		x.found(fault, err.Error(), "alter extension pgmq update;")
	case err != nil:
		return err
	case in.Topics:
		x.found(fine, version+", with topics")
	case name == transport.PGMQTopics:
		x.found(fault, version+" has no topics", "Upgrade to pgmq 1.11, or choose the pgmq-queue transport.")
	default:
		x.found(fine, version+", without topics; only pgmq-topics and consumer groups need them")
	}
	return nil
}

func (x *exam) checkSchemas(ctx context.Context) error {
	if len(x.schemas) == 0 {
		x.found(warning, "there is no schema of pgmill's, which the outbox, the inbox and intents need", "pgmill migrate")
	}
	for _, schema := range x.schemas {
		pending, err := pendingSteps(ctx, x.env, schema)
		switch {
		case err != nil:
			x.found(fault, redact(err.Error()))
		case len(pending.Migrations) > 0:
			x.found(fault, schema+" lacks "+strings.Join(pending.Migrations, ", "), "pgmill migrate --schema "+schema)
		default:
			x.found(fine, schema+" is up to date")
		}
	}
	return nil
}

// warnOfEach makes a warning of each row of query, a detail and a fix, or says that all is well.
func (x *exam) warnOfEach(ctx context.Context, allWell, query string, args ...any) error {
	var detail, fix string
	rows, _ := x.pool.Query(ctx, query, args...)
	tag, err := pgx.ForEachRow(rows, []any{&detail, &fix}, func() error {
		x.found(warning, detail, fix)
		return nil
	})
	if err == nil && tag.RowsAffected() == 0 {
		x.found(fine, allWell)
	}
	return err
}

// checkTransactions leaves out their SQL, which may hold secrets.
func (x *exam) checkTransactions(ctx context.Context) error {
	var seesAll bool
	if err := x.pool.QueryRow(ctx, `select pg_has_role('pg_read_all_stats', 'usage')`).Scan(&seesAll); err != nil {
		return err
	}
	limit := time.Duration(x.LongTransaction)
	allWell := fmt.Sprintf("none is older than %v", limit)
	if !seesAll {
		allWell += ", among this role's own; seeing all takes pg_read_all_stats"
	}
	return x.warnOfEach(ctx, allWell, `
		(select format('process %s (%s, %s) has been in a transaction for %s, which holds back vacuum',
				pid, usename, coalesce(nullif(application_name, ''), 'no application name'), date_trunc('second', now() - xact_start)),
			format('Let it finish, or end it: select pg_terminate_backend(%s);', pid)
		from pg_stat_activity
		where datname = current_database() and backend_type = 'client backend' and pid <> pg_backend_pid()
			and xact_start < now() - make_interval(secs => $1::float8)
		order by xact_start)
		union all
		select format('transaction %L was prepared %s ago, and holds back vacuum', gid, date_trunc('second', now() - prepared)),
			'End it with commit prepared or rollback prepared.'
		from pg_prepared_xacts where database = current_database() and prepared < now() - make_interval(secs => $1::float8)`,
		limit.Seconds())
}

// A queue is mostly dead rows between two vacuums, so only a great many say anything.
const bloatRows = 100_000

func (x *exam) checkBloat(ctx context.Context) error {
	return x.warnOfEach(ctx, "no table is weighed down by dead rows", `
		select format('%I.%I has about %s dead rows beside %s live ones, in %s', schemaname, relname, n_dead_tup, n_live_tup,
				pg_size_pretty(pg_total_relation_size(relid))),
			format('End long transactions, then run: vacuum (analyze) %I.%I;', schemaname, relname)
		from pg_stat_user_tables
		where (schemaname = 'pgmq' or schemaname = any ($1::text[])) and n_dead_tup >= greatest($2::bigint, n_live_tup)
		order by n_dead_tup desc`, x.schemas, bloatRows)
}

// checkBackups looks for the cause instead of a version: pg_dump leaves out a
// table that belongs to an extension, unless the extension says otherwise.
func (x *exam) checkBackups(ctx context.Context) error {
	return x.warnOfEach(ctx, "pg_dump leaves out no queue", `
		select format('pg_dump leaves out %s tables of pgmq %s, with all their messages', count(*), e.extversion),
			'Rely on physical backups, or upgrade pgmq. See "Backups" in docs/operations.md.'
		from pg_extension e
			join pg_depend d on d.refclassid = 'pg_extension'::regclass and d.refobjid = e.oid and d.deptype = 'e'
			join pg_class c on d.classid = 'pg_class'::regclass and c.oid = d.objid
		where e.extname = 'pgmq' and c.relkind in ('r', 'p') and c.relname ~ '^[qa]_' and c.oid <> all (coalesce(e.extconfig, '{}'))
		group by e.extversion`)
}
