package pgmq

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/sidepool"
)

// Shape is what the catalog says of a queue. After a restore or a schema diff
// its parts can disagree.
type Shape struct {
	// Exists, Archive and Listed say that it has its table, its archive and its
	// row in pgmq.meta.
	Exists, Archive, Listed bool
	// LastRead says that it has the last_read_at column of newer versions.
	LastRead bool
	// NotDumped says that pg_dump leaves it out, as a part of the extension.
	NotDumped bool
	// DeadIndex says that it has pgmill's index of dead letters.
	DeadIndex bool

	queue, archive table
}

// table is what the catalog says of one table, for the current role.
type table struct {
	Kind      string
	NotDumped bool
	// Columns has each column's type.
	Columns map[string]string
	// Required has the columns that an insert cannot leave out.
	Required []string
	// Indexed says that an index starts with msg_id.
	Indexed bool
	// Denied has the privileges that the role lacks.
	Denied []string
	// HidesRows and BarsInserts say what row-level security does to the role.
	HidesRows, BarsInserts bool
}

// describe returns the SQL for a table, as JSON, whose name is the given expression.
func describe(name string) string {
	const columns = `pg_catalog.pg_attribute where attrelid = c.oid and attnum > 0 and not attisdropped`
	return `coalesce((select json_build_object(
		'kind', c.relkind,
		'notDumped', exists (select from pg_catalog.pg_depend
			where classid = 'pg_catalog.pg_class'::regclass and objid = c.oid and deptype = 'e'),
		'columns', (select json_object_agg(attname, format_type(atttypid, null)) from ` + columns + `),
		'required', array(select attname from ` + columns + ` and attnotnull and not atthasdef and attidentity = ''),
		'indexed', exists (select from pg_catalog.pg_index join pg_catalog.pg_attribute on attrelid = indrelid and attnum = indkey[0]
			where indrelid = c.oid and attname = 'msg_id' and indisvalid and indpred is null),
		'denied', array(select verb from unnest(array['select', 'insert', 'update', 'delete']) as verb where not has_table_privilege(c.oid, verb)
			and case when verb = 'insert' then not has_any_column_privilege(c.oid, verb) else true end),
		'hidesRows', ` + sidepool.HidesRows(`c.oid`) + `,
		'barsInserts', row_security_active(c.oid) and not exists (
			select from pg_catalog.pg_policy, unnest(polroles) as role
			where polrelid = c.oid and polcmd in ('*', 'a') and polpermissive and (role = 0 or pg_has_role(nullif(role, 0), 'usage'))))
		from pg_catalog.pg_class c where c.oid = to_regclass('pgmq.' || quote_ident(` + name + `))), '{}')`
}

var shapesSQL = `select name, ` + describe(`'q_' || lower(name)`) + `, ` + describe(`'a_' || lower(name)`) + `,
		to_regclass('pgmq.' || quote_ident('pgmill_dead_' || lower(name))) is not null,
		has_table_privilege('pgmq.meta', 'select')
	from unnest($1::text[]) as name`

// Found is a queue with its shape.
type Found struct {
	Queue Queue
	Shape
	// Unusable says why this role cannot see or consume the messages, grants apart.
	Unusable error
}

// look reads the shapes of the named queues, and takes no lock on them.
func look(ctx context.Context, db *sidepool.Pool, names ...string) (found []Found, err error) {
	var seesMeta bool
	b := sidepool.NewBatch()
	b.Queue(shapesSQL, names).Query(func(rows pgx.Rows) (err error) {
		found, err = pgx.CollectRows(rows, func(row pgx.CollectableRow) (f Found, err error) {
			err = row.Scan(&f.Queue.name, &f.queue, &f.archive, &f.DeadIndex, &seesMeta)
			return f, err
		})
		return err
	})
	if err := send(ctx, db, b); err != nil {
		return nil, err
	}
	listed := names
	if seesMeta {
		if listed, err = texts(ctx, db, `select queue_name::text from pgmq.meta where queue_name = any($1::text[])`, names); err != nil {
			return nil, err
		}
	}
	for i := range found {
		f := &found[i]
		f.Exists, f.Archive, f.Listed = f.queue.Kind != "", f.archive.Kind != "", slices.Contains(listed, f.Queue.name)
		f.LastRead = f.queue.Columns["last_read_at"] != "" && f.archive.Columns["last_read_at"] != ""
		f.NotDumped = f.queue.NotDumped || f.archive.NotDumped
		f.Unusable = cmp.Or(f.queue.readable(f.Queue.Table()), f.archive.readable(f.Queue.archive()))
	}
	return found, nil
}

// send runs a batch under row-level security, which is known by then to hide nothing.
func send(ctx context.Context, db *sidepool.Pool, b *pgx.Batch) error {
	return db.Send(sidepool.WithPolicies(ctx), b)
}

// texts runs a query for one column of text.
func texts(ctx context.Context, db *sidepool.Pool, sql string, args ...any) (values []string, err error) {
	b := sidepool.NewBatch()
	b.Queue(sql, args...).Query(func(rows pgx.Rows) (err error) {
		values, err = pgx.CollectRows(rows, pgx.RowTo[string])
		return err
	})
	err = send(ctx, db, b)
	return values, err
}

// Look returns the queue's shape.
func (q Queue) Look(ctx context.Context, db *sidepool.Pool) (Shape, error) {
	found, err := look(ctx, db, q.name)
	if err != nil {
		return Shape{}, err
	}
	return found[0].Shape, nil
}

// Survey returns, by name, every queue that has a table, an archive or a row in
// pgmq.meta. It leaves out Record, which holds no messages.
func Survey(ctx context.Context, db *sidepool.Pool) ([]Found, error) {
	found, err := surveyAll(ctx, db)
	return slices.DeleteFunc(found, func(f Found) bool { return f.Queue == Record }), err
}

func surveyAll(ctx context.Context, db *sidepool.Pool) ([]Found, error) {
	if in, err := Inspect(ctx, db); err != nil || !in.Installed {
		return nil, err
	}
	names, err := texts(ctx, db, `select queue_name::text collate "C" from pgmq.meta
		union select substr(relname, 3) from pg_catalog.pg_class c
		where relnamespace = 'pgmq'::regnamespace and relkind in ('r', 'p') and not relispartition and relname ~ '^[qa]_'
			and exists (select from pg_catalog.pg_attribute where attrelid = c.oid and attname = 'read_ct')
			and substr(relname, 3) not in (select lower(queue_name) from pgmq.meta)
		order by 1`)
	if err != nil {
		return nil, err
	}
	return look(ctx, db, names...)
}

// Use is what is to be done with a queue.
type Use int

// The uses of a queue.
const (
	Writing Use = iota
	Reading
)

// allows returns why the queue cannot serve a use, if it cannot.
func (f Found) allows(use Use) error {
	name := f.Queue.Table()
	if use == Reading {
		return cmp.Or(f.Unusable, f.queue.grants(name, "select", "update", "delete"), f.archive.grants(f.Queue.archive(), "insert"))
	}
	if f.queue.BarsInserts {
		return errRowSecurity(name)
	}
	return cmp.Or(f.queue.fits(name, "vt"), f.queue.grants(name, "insert"))
}

func unusable(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrUnusable, fmt.Sprintf(format, args...))
}

func errRowSecurity(name string) error {
	return unusable("row-level security keeps this role from rows of %s; give the role a policy for all commands with using (true), or run: alter table %[1]s disable row level security", name)
}

func (t table) grants(name string, privileges ...string) error {
	lacking := slices.DeleteFunc(privileges, func(p string) bool { return !slices.Contains(t.Denied, p) })
	if len(lacking) == 0 {
		return nil
	}
	return unusable("permission denied; as its owner run: grant %s on %s to <this role>", strings.Join(lacking, ", "), name)
}

// readable returns why a table, if it exists, cannot be consumed or archived to.
func (t table) readable(name string) error {
	filled := []string{"vt"}
	if t.Columns["archived_at"] != "" {
		filled = append(filled, "msg_id")
	}
	switch {
	case t.Kind == "":
		return nil
	case t.Kind == "p":
		return unusable("%s is partitioned, and pg_partman's retention would drop waiting messages and dead letters; use a queue from pgmq.create", name)
	case t.Kind != "r":
		return unusable("%s is not an ordinary table; use a queue from pgmq.create", name)
	case t.HidesRows || t.BarsInserts && t.Columns["archived_at"] != "":
		return errRowSecurity(name)
	case !t.Indexed && t.Columns["msg_id"] != "":
		return unusable("%s has no index on msg_id; run: alter table %[1]s add primary key (msg_id)", name)
	}
	return t.fits(name, filled...)
}

var pgmqColumns = []struct{ name, kind string }{
	{"msg_id", "bigint"}, {"read_ct", "integer"}, {"enqueued_at", "timestamp with time zone"},
	{"vt", "timestamp with time zone"}, {"message", "jsonb"}, {"headers", "jsonb"},
}

// fits checks the columns, for inserts that fill the given ones and the message.
func (t table) fits(name string, filled ...string) error {
	for _, column := range pgmqColumns {
		if t.Columns[column.name] != column.kind {
			return unusable("%s lacks pgmq's column %s of type %s", name, column.name, column.kind)
		}
	}
	for _, column := range t.Required {
		if !slices.Contains(filled, column) && column != "message" && column != "headers" {
			return unusable("column %q of %s needs a value that pgmill does not have; give it a default", column, name)
		}
	}
	return nil
}

// open returns why the role cannot use the privileges on every row.
func (t table) open(name string, privileges ...string) error {
	if t.HidesRows {
		return errRowSecurity(name)
	}
	return t.grants(name, privileges...)
}
