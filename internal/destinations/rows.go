// Package destinations is the database's record of where an outbox's rows must
// go, and the SQL that reads a row against it.
//
// No forwarder deletes a row on its own list alone. The statement that deletes
// reads the record too, under a snapshot that is later than the row's commit.
// So it sees every destination that was recorded before the row was written,
// and nothing is asked of the transaction that writes.
//
// The functions of this file return SQL with {{schema}} in it. Their arguments
// o and d are the names of the tables outbox and destinations in the query.
package destinations

// Wants is the condition that a row is for a destination. A row without a
// service is for all of them, and a destination without one gets all rows.
func Wants(d, o string) string {
	return `(` + d + `.service = '' or ` + o + `.service in ('', ` + d + `.service))`
}

// Served is the condition that a running forwarder has the destination.
func Served(d string) string {
	return `exists (select from jsonb_each_text(` + d + `.servers) as server where server.value::timestamptz > now())`
}

// Progress is a row's progress as an object, also if it has none or is damaged.
func Progress(o string) string { return Object(o + `.progress`) }

// Object is a jsonb value if that is an object, and otherwise an empty one.
func Object(value string) string {
	return `(case when jsonb_typeof(` + value + `) = 'object' then ` + value + ` else '{}'::jsonb end)`
}

// Count is a jsonb value as an integer, or zero if it is not a count.
func Count(value string) string {
	return `(case when (` + value + `) between '0' and '2000000000' then (` + value + `)::int else 0 end)`
}

// Needs is what a row's progress contains once all its destinations have it. If
// it has none, no progress contains that.
func Needs(o string) string {
	const needs = `(select {{schema}}.outbox_needs())`
	return `coalesce(` + needs + `->` + o + `.service, ` + needs + `->'*')`
}

// Finished is the condition that a row can be deleted: it has destinations, all
// of them have it, and it is not parked for one that was removed.
func Finished(o string) string {
	return `coalesce(` + o + `.progress @> ` + Needs(o) + ` and not ` + o + `.progress @? '$.*.parked', false)`
}
