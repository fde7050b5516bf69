package schema

import (
	"context"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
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
		steps[i] = Migration{Version: version, Name: name, SQL: s.SQL(script)}
	}
	return steps
}

// Pending returns the steps that the database lacks. Steps of a newer pgmill
// are ignored, so that old instances keep starting during a rolling deploy.
func (s Schema) Pending(ctx context.Context, db Querier) ([]Migration, error) {
	// to_regclass would answer from a catalog cache that may predate the lock.
	const exists = `select exists (select from pg_catalog.pg_tables where schemaname = $1 and tablename = 'migrations')`
	var started bool
	var applied []int
	err := db.QueryRow(ctx, exists, s.name).Scan(&started)
	if err == nil && started {
		err = db.QueryRow(ctx, s.SQL(`select array(select version from {{schema}}.migrations)`)).Scan(&applied)
	}
	if err != nil {
		return nil, fmt.Errorf("pgmill: read the version of schema %q: %w", s.name, err)
	}
	return slices.DeleteFunc(s.Migrations(), func(m Migration) bool { return slices.Contains(applied, m.Version) }), nil
}

// Check returns ErrNotMigrated, with what to run, unless every step is applied.
func (s Schema) Check(ctx context.Context, db Querier) error {
	ctx, cancel := context.WithTimeout(ctx, StartTimeout)
	defer cancel()
	pending, err := s.Pending(ctx, db)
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
		if _, err := tx.Exec(ctx, `select pg_advisory_xact_lock(hashtextextended('pgmill.migrate.' || $1::text, 0))`, s.name); err != nil {
			return fmt.Errorf("pgmill: lock schema %q: %w", s.name, err)
		}
		pending, err := s.Pending(ctx, tx)
		if err != nil {
			return err
		}
		for _, step := range pending {
			if _, err := tx.Exec(ctx, step.SQL); err != nil {
				return fmt.Errorf("pgmill: apply migration %d (%s) to schema %q: %w", step.Version, step.Name, s.name, err)
			}
		}
		return nil
	})
}
