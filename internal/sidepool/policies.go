package sidepool

import "context"

// ObeyPolicies is a column to follow the Settings in a transaction that should
// run under row-level security. HidesRows then says whether that is safe.
const ObeyPolicies = `set_config('row_security', 'on', true)`

type policiesKey struct{}

// WithPolicies returns a context under which Send does as ObeyPolicies does.
func WithPolicies(ctx context.Context) context.Context {
	return context.WithValue(ctx, policiesKey{}, true)
}

// HidesRows returns the condition that row-level security may keep the role from
// selecting, updating or deleting some row of a table. table is SQL for its oid.
// Only a policy that says "true" is known to allow every row.
func HidesRows(table string) string {
	return `(row_security_active(` + table + `) and exists (
		select from unnest(array['r', 'w', 'd']) as command, lateral (
			select bool_or(polpermissive and allows_all) and bool_and(polpermissive or allows_all) as allowed
			from pg_catalog.pg_policy, lateral (select pg_get_expr(polqual, polrelid) = 'true') as policy (allows_all)
			where polrelid = ` + table + ` and polcmd::text in ('*', command) and polqual is not null
				and exists (select from unnest(polroles) as role where role = 0 or pg_has_role(nullif(role, 0), 'usage'))) as policies
		where allowed is not true))`
}
