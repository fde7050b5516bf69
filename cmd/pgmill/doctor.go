package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/admin"
	"github.com/pgmill/pgmill/internal/display"
	"github.com/pgmill/pgmill/internal/schema"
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
	fix = slices.DeleteFunc(fix, func(step string) bool { return step == "" })
	x.findings = append(x.findings, finding{x.check, l, display.Redact(detail), orEmpty(fix)})
}

// otherwise says that all is well, unless the check in progress has found something.
func (x *exam) otherwise(allWell string) {
	if n := len(x.findings); n == 0 || x.findings[n-1].Check != x.check {
		x.found(fine, allWell)
	}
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
		{"server", x.checkServer}, {"pgmq", x.checkPGMQ}, {"schema", x.checkSchemas}, {"grants", x.checkGrants},
		{"policies", x.checkPolicies}, {"queues", x.checkQueues}, {"backups", x.checkBackups}, {"routes", x.checkRoutes},
		{"work", x.checkWork}, {"transactions", x.checkTransactions}, {"bloat", x.checkBloat},
	} {
		x.check = check.name
		if err := check.run(ctx); ctx.Err() != nil {
			return ctx.Err()
		} else if err != nil {
			x.found(fault, "cannot check: "+err.Error())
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

func (x *exam) checkServer(ctx context.Context) error {
	var version string
	var readOnly bool
	err := x.pool.QueryRow(ctx, `select current_setting('server_version'), current_setting('transaction_read_only')::bool`).Scan(&version, &readOnly)
	if err != nil {
		return err
	}
	if err := schema.CheckServer(ctx, x.pool); err != nil {
		x.found(fault, err.Error())
	} else if readOnly {
		x.found(warning, "the database is read-only, so nothing is delivered", "Connect to the primary, or reset default_transaction_read_only.")
	}
	x.otherwise("Postgres " + version)
	return nil
}

// checkWork looks for work that nobody does. What was set aside is for status to show,
// and so is an outbox that no forwarder has come to yet.
func (x *exam) checkWork(ctx context.Context) error {
	a, err := admin.New(ctx, x.pool, admin.Config{})
	if err != nil {
		return err
	}
	o, err := a.Overview(ctx, admin.Filter{})
	for _, p := range o.Problems {
		switch {
		case p.Kind == admin.SetAside, errors.Is(p.Err, pgmill.ErrNotMigrated), p.Filter.Store == admin.Outbox && p.Filter.Place == "":
		case p.Filter.Schema != "" && !slices.Contains(x.schemas, p.Filter.Schema):
		case p.Kind == admin.Unreadable:
			x.found(warning, p.Text)
		default:
			x.found(warning, p.Text, p.Fix)
		}
	}
	if err == nil {
		x.otherwise("nothing waits for a destination, service, handler or command that is not running")
	}
	return err
}

func (x *exam) checkSchemas(ctx context.Context) error {
	if len(x.schemas) == 0 {
		x.found(warning, "there is no schema of pgmill's, which the outbox, the inbox and intents need", "pgmill migrate")
	}
	for _, name := range x.schemas {
		pending, err := pendingSteps(ctx, x.env, name)
		switch {
		case err != nil:
			x.found(fault, err.Error())
		case len(pending.Migrations) > 0:
			x.found(fault, name+" lacks "+strings.Join(pending.Migrations, ", "), "pgmill migrate --schema "+name)
		default:
			x.found(fine, name+" is up to date")
		}
	}
	return nil
}

// warnOfEach makes a warning of each row of query, a detail and a fix, or says that all is well.
func (x *exam) warnOfEach(ctx context.Context, allWell, query string, args ...any) error {
	var detail, fix string
	rows, _ := x.pool.Query(ctx, query, args...)
	_, err := pgx.ForEachRow(rows, []any{&detail, &fix}, func() error {
		x.found(warning, detail, fix)
		return nil
	})
	if err == nil {
		x.otherwise(allWell)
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
				pg_size_pretty((select relpages::bigint from pg_class where oid = relid) * current_setting('block_size')::int)),
			format('End long transactions, then run: vacuum (analyze) %I.%I;', schemaname, relname)
		from pg_stat_user_tables
		where (schemaname = 'pgmq' or schemaname = any ($1::text[])) and n_dead_tup >= greatest($2::bigint, n_live_tup)
		order by n_dead_tup desc`, x.schemas, bloatRows)
}
