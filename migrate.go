package pgmill

import (
	"context"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/schema"
)

// DefaultSchema is the Postgres schema that holds pgmill's tables unless
// another is configured.
const DefaultSchema = schema.Default

// Migrate creates or upgrades pgmill's tables in each of the schemas, or in
// [DefaultSchema] if none is given. Any number of instances may call it at
// once, and when there is nothing to do it needs no right to create anything.
func Migrate(ctx context.Context, pool *pgxpool.Pool, schemas ...string) error {
	if len(schemas) == 0 {
		schemas = []string{DefaultSchema}
	}
	for _, name := range schemas {
		s, err := schema.Parse(name)
		if err != nil {
			return err
		}
		if err := s.Migrate(ctx, pool); err != nil {
			return err
		}
	}
	return nil
}

// Migration is one forward-only step of pgmill's schema.
type Migration struct {
	Version int
	Name    string
	// SQL is a plain script, to be run in one transaction. It records its own
	// version, so any migration tool can apply it in place of [Migrate].
	SQL string
}

// Migrations returns every migration of a schema, oldest first. An empty name
// means [DefaultSchema].
func Migrations(schemaName string) ([]Migration, error) {
	s, err := schema.Parse(schemaName)
	if err != nil {
		return nil, err
	}
	return exported(s.Migrations()), nil
}

// PendingMigrations returns the migrations that [Migrate] would apply to a schema.
func PendingMigrations(ctx context.Context, pool *pgxpool.Pool, schemaName string) ([]Migration, error) {
	s, err := schema.Parse(schemaName)
	if err != nil {
		return nil, err
	}
	pending, err := s.Pending(ctx, pool)
	return exported(pending), err
}

func exported(steps []schema.Migration) []Migration {
	migrations := make([]Migration, len(steps))
	for i, step := range steps {
		migrations[i] = Migration(step)
	}
	return migrations
}
