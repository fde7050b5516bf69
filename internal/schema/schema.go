// Package schema names, migrates and checks the Postgres schema that holds
// pgmill's own tables.
package schema

import (
	"regexp"
	"strings"

	"github.com/pgmill/pgmill/internal/failure"
)

// Default is the schema used when none is configured.
const Default = "pgmill"

// The name is written into function bodies, where quoting alone would not keep
// it from ending the body.
var validName = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_-]{0,62}$`)

// Schema is a schema name that is safe to put in SQL.
type Schema struct{ name string }

// Parse validates a schema name. The empty name means Default.
func Parse(name string) (Schema, error) {
	if name == "" {
		name = Default
	}
	if !validName.MatchString(name) || strings.HasPrefix(name, "pg_") {
		return Schema{}, failure.Config("Schema", "%.80q must be at most 63 letters, digits, _ or -, and start with a letter or _ but not with pg_", name)
	}
	return Schema{name}, nil
}

// String returns the name, unquoted.
func (s Schema) String() string { return s.name }

// SQL replaces each {{schema}} in query with the quoted name.
func (s Schema) SQL(query string) string {
	return strings.ReplaceAll(query, "{{schema}}", `"`+s.name+`"`)
}

// Paused returns the condition that an operator has paused something. kind is
// queue, destination, command or schedule, and name is an SQL expression.
func (s Schema) Paused(kind, name string) string {
	return s.SQL(`exists (select from {{schema}}.pauses as pause where pause.kind = '`+kind+`' and pause.name = `) + name + `)`
}
