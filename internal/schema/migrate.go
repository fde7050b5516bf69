package schema

import (
	"cmp"
	"context"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/pgerr"
)

// ErrNotMigrated means that the schema is missing or too old.
var ErrNotMigrated = errors.New("pgmill: schema is not migrated")

// StartTimeout bounds the checks that constructors run.
const StartTimeout = 30 * time.Second

//go:embed migrations/*.sql
var files embed.FS

// Migration is one step, rendered for a schema.
type Migration struct {
	Version int
	Name    string
	SQL     string
}

// Querier is a pool, connection or transaction.
type Querier interface {
	QueryRow(ctx context.Context, sql string, args ...any) pgx.Row
}

// Migrations returns every step, oldest first.
func (s Schema) Migrations() []Migration {
	// The files are compiled in, so reading them cannot fail.
	entries, _ := fs.ReadDir(files, "migrations")
	steps := make([]Migration, len(entries))
	for i, entry := range entries {
		body, _ := files.ReadFile("migrations/" + entry.Name())
		number, name, _ := strings.Cut(strings.TrimSuffix(entry.Name(), ".sql"), "_")
		version, _ := strconv.Atoi(number)
		script := fmt.Sprintf("%s\ninsert into {{schema}}.migrations (version, name) values (%d, '%s');\n", body, version, name)
		if version > lastUnmarked {
			script += fmt.Sprintf(markSQL, version)
		}
		steps[i] = Migration{Version: version, Name: name, SQL: s.SQL(script)}
	}
	return steps
}

// A restore of the schema alone brings back the tables but not the rows that say
// which steps made them. So each step also leaves its version in the schema, as
// the default of a column. The steps up to lastUnmarked left none, and are known
// by the column that the last of them added.
const (
	lastUnmarked = 7
	markSQL      = "alter table {{schema}}.migrations alter column version set default %d;\n"

	// to_regclass would answer from a catalog cache that may predate Migrate's lock.
	markedSQL = `with columns as (
			select relname, attname, pg_get_expr(adbin, adrelid) as mark
			from pg_catalog.pg_class c
			join pg_catalog.pg_namespace n on n.oid = relnamespace
			join pg_catalog.pg_attribute on attrelid = c.oid
			left join pg_catalog.pg_attrdef on adrelid = attrelid and adnum = attnum
			where nspname = $1::text and (relname, attname) in (('migrations', 'version'), ('intents', 'taken_by')))
		select exists (select from columns where relname = 'migrations'),
			coalesce((select substring(mark from '^[0-9]+$')::int from columns where relname = 'migrations'),
				(select $2::int from columns where relname = 'intents'), 0)`

	recordSQL = `insert into {{schema}}.migrations (version, name) select $1::int, $2::text on conflict do nothing`
)

// Pending returns the steps that the database lacks. Steps of a newer pgmill
// are ignored, so that old instances keep starting during a rolling deploy.
func (s Schema) Pending(ctx context.Context, db Querier) ([]Migration, error) {
	_, pending, err := s.unrecorded(ctx, db)
	return pending, err
}

// unrecorded returns the steps that have no row: those whose work a restore has
// brought back, and those that are yet to be applied.
func (s Schema) unrecorded(ctx context.Context, db Querier) (restored, pending []Migration, err error) {
	var started bool
	var marked int
	var recorded []int
	err = db.QueryRow(ctx, markedSQL, s.name, lastUnmarked).Scan(&started, &marked)
	if err == nil && started {
		err = db.QueryRow(ctx, s.SQL(`select array(select version from {{schema}}.migrations)`)).Scan(&recorded)
	}
	if err != nil {
		return nil, nil, fmt.Errorf("pgmill: read the version of schema %q: %w", s.name, err)
	}
	rowsLost := started && !slices.Contains(recorded, 1)
	for _, step := range s.Migrations() {
		switch {
		case slices.Contains(recorded, step.Version):
		case rowsLost && step.Version <= marked:
			restored = append(restored, step)
		default:
			pending = append(pending, step)
		}
	}
	return restored, pending, nil
}

// Check returns ErrNotMigrated, with what to run, unless every step is applied.
// It starts with CheckServer.
func (s Schema) Check(ctx context.Context, db Querier) error {
	ctx, cancel := context.WithTimeout(ctx, StartTimeout)
	defer cancel()
	if err := CheckServer(ctx, db); err != nil {
		return err
	}
	pending, err := s.Pending(ctx, db)
	if pgerr.Code(err) == pgerrcode.InsufficientPrivilege {
		return cmp.Or(s.Require(ctx, db), err)
	}
	if err != nil || len(pending) == 0 {
		return err
	}
	return fmt.Errorf("%w: %q lacks migration %d (%s); run `pgmill migrate --schema %s` or call pgmill.Migrate",
		ErrNotMigrated, s.name, pending[0].Version, pending[0].Name, s.name)
}

// Migrate applies the pending steps in one transaction. Its lock ends with the
// transaction, because a session lock would leak behind a transaction pooler.
func (s Schema) Migrate(ctx context.Context, pool *pgxpool.Pool) error {
	return pgx.BeginTxFunc(ctx, pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
		if err := CheckServer(ctx, tx); err != nil {
			return err
		}
		if _, err := tx.Exec(ctx, `select pg_advisory_xact_lock(hashtextextended('pgmill.migrate.' || $1::text, 0))`, s.name); err != nil {
			return fmt.Errorf("pgmill: lock schema %q: %w", s.name, err)
		}
		restored, pending, err := s.unrecorded(ctx, tx)
		if err != nil {
			return err
		}
		for _, step := range restored {
			if _, err := tx.Exec(ctx, s.SQL(recordSQL), step.Version, step.Name); err != nil {
				return fmt.Errorf("pgmill: record migration %d (%s) of restored schema %q: %w", step.Version, step.Name, s.name, err)
			}
		}
		for _, step := range pending {
			if _, err := tx.Exec(ctx, step.SQL); err != nil {
				return fmt.Errorf("pgmill: apply migration %d (%s) to schema %q: %w", step.Version, step.Name, s.name, err)
			}
		}
		return nil
	})
}
