package schema

import (
	"context"
	"fmt"
)

// lackingSQL returns the statements that would give the role what it lacks. It
// goes by the catalog, since a name cannot be looked up in a schema that is closed.
const lackingSQL = `
	with needed as (
		select unnest($2::text[]) as name, 'select, insert, update, delete' as privileges
		union all select unnest(array['migrations', 'pauses']), 'select')
	select current_user::text, concat(
		(select format('grant usage on schema %I to %I; ', nspname, current_user) from pg_catalog.pg_namespace
			where nspname = $1::text and not has_schema_privilege(oid, 'usage')),
		(select string_agg(format('grant %s on %s to %I;', privileges, tables, current_user), ' ' order by privileges) from (
			select privileges, string_agg(format('%I.%I', nspname, relname), ', ' order by relname) as tables
			from needed
			join pg_catalog.pg_class c on relname = name
			join pg_catalog.pg_namespace n on n.oid = relnamespace and nspname = $1::text
			where exists (select from unnest(string_to_array(privileges, ', ')) as one where not has_table_privilege(c.oid, one))
			group by privileges) as lacking))`

// Require returns an error, with the statements to run, unless the role can read
// the schema's version and its pauses, and both read and change the tables.
func (s Schema) Require(ctx context.Context, db Querier, tables ...string) error {
	var role, fix string
	if err := db.QueryRow(ctx, lackingSQL, s.name, tables).Scan(&role, &fix); err != nil {
		return fmt.Errorf("pgmill: read the grants on schema %q: %w", s.name, err)
	}
	if fix != "" {
		return fmt.Errorf("pgmill: permission denied for role %q; as the owner of schema %q run: %s", role, s.name, fix)
	}
	return nil
}
