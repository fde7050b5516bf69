package main

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/pgmq"
)

type migrateCmd struct {
	Apply  migrateApplyCmd  `cmd:"" default:"1" help:"Apply the pending migrations. This is the default."`
	Status migrateStatusCmd `cmd:"" help:"List the pending migrations, and exit with 1 if there are any."`
	SQL    migrateSQLCmd    `cmd:"" help:"Print the migrations, for a migration tool of your own."`
	Files  migrateFilesCmd  `cmd:"" help:"Write the migrations that a Supabase migrations folder lacks."`
}

// steps names some of a schema's migrations.
type steps struct {
	Schema     string   `json:"schema"`
	Migrations []string `json:"migrations"`
}

func pendingSteps(ctx context.Context, e *env, schema string) (steps, error) {
	pending, err := pgmill.PendingMigrations(ctx, e.pool, schema)
	s := steps{schema, []string{}}
	for _, m := range pending {
		s.Migrations = append(s.Migrations, stepName(m))
	}
	return s, err
}

func stepName(m pgmill.Migration) string { return fmt.Sprintf("%04d_%s", m.Version, m.Name) }

// pendingIn connects, and returns what each named schema lacks.
func pendingIn(ctx context.Context, e *env) (all []steps, err error) {
	if err := e.connect(ctx); err != nil {
		return nil, err
	}
	for _, schema := range orDefaultSchema(e.namedSchemas()) {
		pending, err := pendingSteps(ctx, e, schema)
		if err != nil {
			return nil, err
		}
		all = append(all, pending)
	}
	return all, nil
}

func printSteps(e *env, verb string, all []steps) error {
	return e.result(map[string][]steps{verb: all}, func() {
		for _, s := range all {
			if len(s.Migrations) == 0 {
				e.say("%s: up to date", s.Schema)
			} else {
				e.say("%s: %s %s", s.Schema, verb, strings.Join(s.Migrations, ", "))
			}
		}
	})
}

type migrateApplyCmd struct{}

func (migrateApplyCmd) Run(ctx context.Context, e *env) error {
	pending, err := pendingIn(ctx, e)
	if err != nil {
		return err
	}
	stop := e.progress(func() string { return "Migrating" })
	err = pgmill.Migrate(ctx, e.pool, e.namedSchemas()...)
	stop()
	if err != nil {
		return err
	}
	if e.onPGMQ() {
		// A role that may not do this can still migrate, and the doctor says what is left.
		mended, err := pgmq.MendAll(ctx, e.side())
		for _, q := range mended {
			e.note("Mended pgmq queue %s.", oneLine(q.String()))
		}
		e.warn(err)
	}
	return printSteps(e, "applied", pending)
}

type migrateStatusCmd struct{}

func (migrateStatusCmd) Run(ctx context.Context, e *env) error {
	pending, err := pendingIn(ctx, e)
	if err == nil {
		err = printSteps(e, "pending", pending)
	}
	if err == nil && slices.ContainsFunc(pending, func(s steps) bool { return len(s.Migrations) > 0 }) {
		return pgmill.ErrNotMigrated
	}
	return err
}

type migrateSQLCmd struct {
	After uint16 `placeholder:"VERSION" help:"Leave out the migrations up to this version."`
}

// script is one migration of one schema.
type script struct {
	Schema string `json:"schema"`
	Name   string `json:"name"`
	SQL    string `json:"sql"`
}

func (c migrateSQLCmd) scripts(e *env) (scripts []script, err error) {
	for _, schema := range orDefaultSchema(e.namedSchemas()) {
		migrations, err := pgmill.Migrations(schema)
		if err != nil {
			return nil, err
		}
		for _, m := range migrations {
			if m.Version > int(c.After) {
				scripts = append(scripts, script{schema, stepName(m), m.SQL})
			}
		}
	}
	return scripts, nil
}

func (c migrateSQLCmd) Run(e *env) error {
	scripts, err := c.scripts(e)
	if err != nil {
		return err
	}
	return e.result(map[string][]script{"migrations": orEmpty(scripts)}, func() {
		for _, s := range scripts {
			e.say("-- %s: %s\n%s", s.Schema, s.Name, s.SQL)
		}
	})
}
