package main

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/sidepool"
)

// need is the privileges that a job takes on the tables whose names match a pattern.
type need struct {
	job, schema, tables, privileges string
}

// ownSchema stands for each schema of pgmill's.
const ownSchema = ""

const everything = "select, insert, update, delete"

var needs = []need{
	{"write to the outbox", ownSchema, "migrations", "select"},
	{"write to the outbox", ownSchema, "outbox", "insert"},
	{"forward", ownSchema, "migrations|pauses", "select"},
	{"forward", ownSchema, "outbox", "select, update, delete"},
	{"forward", ownSchema, "outbox_sent|destinations", everything},
	{"use the inbox", ownSchema, "migrations", "select"},
	{"use the inbox", ownSchema, "inbox|heartbeats", everything},
	{"run intents", ownSchema, "migrations|pauses", "select"},
	{"run intents", ownSchema, "intents|intent_.*|heartbeats", everything},
	{"broadcast", ownSchema, "migrations", "select"},
	{"broadcast", ownSchema, "broadcasts|broadcast_round", everything},
	{"use the sql transport", ownSchema, "migrations|pauses", "select"},
	{"use the sql transport", ownSchema, "sql_.*|" + serviceTables + "|" + queueTables, everything},
	{"use another transport", ownSchema, "migrations|pauses", "select"},
	{"use another transport", ownSchema, "outbox", "select, update"},
	{"use another transport", ownSchema, "amqp_unrouted|" + serviceTables + "|" + queueTables, everything},
	{"publish to pgmq", "pgmq", "meta|topic_bindings", "select"},
	{"publish to pgmq", "pgmq", "q_.*", "select, insert"},
	{"publish to pgmq", "pgmq", "q_unrouted", "delete"},
	{"publish to pgmq", "pgmq", "a_pgmill_subscriptions", everything},
	{"consume from pgmq", ownSchema, "migrations|pauses", "select"},
	{"consume from pgmq", ownSchema, serviceTables, everything},
	{"consume from pgmq", "pgmq", "meta", "select"},
	{"consume from pgmq", "pgmq", "topic_bindings", "select, insert, delete"},
	{"consume from pgmq", "pgmq", "[qa]_.*", everything},
}

const (
	serviceTables = "services|replicas|handlers|intakes"
	queueTables   = "queue|queue_archive"
)

// lacking returns the statements that would give role what it lacks of n.
func (n need) lacking(ctx context.Context, e *env, role string, schemas []string) ([]string, error) {
	if n.schema != ownSchema {
		schemas = []string{n.schema}
	}
	rows, _ := e.pool.Query(ctx, `
		select format('grant usage on schema %I to %I;', nspname, $1::text)
		from pg_namespace where nspname = any ($2::text[]) and not has_schema_privilege($1::text, oid, 'usage')
		union all
		(select format('grant %s on %I.%I to %I;', string_agg(privilege, ', '), nspname, relname, $1::text)
		from pg_class c join pg_namespace s on s.oid = c.relnamespace, unnest(string_to_array($4::text, ', ')) as privilege
		where nspname = any ($2::text[]) and relkind in ('r', 'p') and relname ~ ('^(' || $3::text || ')$')
			and not has_table_privilege($1::text, c.oid, privilege)
		group by nspname, relname order by nspname, relname)`, role, schemas, n.tables, n.privileges)
	return pgx.CollectRows(rows, pgx.RowTo[string])
}

// checkGrants only warns, since a role may well be meant for some jobs alone.
func (x *exam) checkGrants(ctx context.Context) error {
	var role string
	err := x.pool.QueryRow(ctx, `select pg_get_userbyid(quote_ident(coalesce(nullif($1::text, ''), current_user))::regrole)::text`, string(x.Role)).Scan(&role)
	if err != nil {
		return err
	}
	var jobs []string
	fixes := map[string][]string{}
	for _, n := range needs {
		statements, err := n.lacking(ctx, x.env, role, x.schemas)
		if err != nil {
			return err
		}
		for _, statement := range statements {
			if fixes[n.job] == nil {
				jobs = append(jobs, n.job)
			}
			if !slices.Contains(fixes[n.job], statement) {
				fixes[n.job] = append(fixes[n.job], statement)
			}
		}
	}
	for _, job := range jobs {
		x.found(warning, fmt.Sprintf("%s lacks grants to %s", role, job), fixes[job]...)
	}
	x.otherwise(role + " has every grant")
	return nil
}

// checkPolicies looks for tables whose rows the role cannot see. Those of pgmq are
// checked with the queues, unless another role is asked about.
func (x *exam) checkPolicies(ctx context.Context) error {
	schemas := x.schemas
	if x.Role != "" {
		schemas = append([]string{"pgmq"}, schemas...)
	}
	const secured = `select format('%I.%I', nspname, relname) from pg_class c join pg_namespace s on s.oid = relnamespace
		where nspname = any ($1::text[]) and relrowsecurity`
	return pgx.BeginFunc(ctx, x.pool, func(tx pgx.Tx) error {
		find := func(query string) ([]string, error) {
			rows, _ := tx.Query(ctx, query+` order by 1`, schemas)
			return pgx.CollectRows(rows, pgx.RowTo[string])
		}
		tables, err := find(secured)
		if err == nil && len(tables) > 0 && x.Role != "" {
			_, err = tx.Exec(ctx, `select set_config('role', $1::text, true)`, string(x.Role))
		}
		if err == nil && len(tables) > 0 {
			tables, err = find(secured + ` and ` + sidepool.HidesRows("c.oid"))
		}
		if err != nil {
			return err
		}
		for _, table := range tables {
			x.found(fault, "row-level security keeps the role from rows of "+table,
				"Give it a policy for all commands with using (true), or run: alter table "+table+" disable row level security;")
		}
		x.otherwise("row-level security hides nothing in " + listed(schemas))
		return nil
	})
}
