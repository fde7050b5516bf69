package feed

import (
	"fmt"
	"strings"
	"time"
)

// Table describes a table of messages. Its fields are SQL.
type Table struct {
	// Name is qualified and quoted. ID is its primary key, drawn from a sequence.
	Name, ID string
	// Key is a row's key as text. Null or empty means none.
	Key string
	// Pending says that the row is still to be delivered by this feed.
	Pending string
	// Due is when the row can next be claimed, never null.
	Due string
	// Holds says that the row holds back its key while it is not due.
	Holds string
	// Claims is the integer that Claim raises.
	Claims string
	// Created is when the row was written, which never changes.
	Created string
	// Paused, if set, is a condition under which nothing is claimed. It names no column.
	Paused string
	// Size estimates the bytes that Columns would return.
	Size string
	// Claim and Extend are SET lists that lease a row {{until}} some time.
	Claim, Extend string
	// Columns are returned by a claim.
	Columns string
	// Shared says that other feeds lock the same rows, briefly and in order of
	// id. A claim then waits for a locked row. Otherwise it skips it, since the
	// lock may be anyone's.
	Shared bool
}

// Fence is the condition that matches the rows of a Group, as $1, $2 and $3.
func (t Table) Fence() string {
	return t.expand(`{{id}} = any($1::bigint[]) and {{claims}} = $2::int and {{oid}} = $3::bigint`)
}

func (t Table) expand(query string) string {
	lock := `for update skip locked`
	if t.Shared {
		lock = `order by ` + t.ID + ` for update`
	}
	lease := func(set, param string) string {
		return strings.ReplaceAll(set, "{{until}}", `(select clock_timestamp() + `+param+`::bigint * interval '1 microsecond')`)
	}
	// One pass, so that nothing inside a field is taken for a placeholder.
	return strings.NewReplacer(
		"{{table}}", t.Name, "{{id}}", t.ID, "{{pending}}", "("+t.Pending+")", "{{due}}", "("+t.Due+")",
		// "is true" keeps the planner off an index on the due time.
		"{{free}}", "(("+t.Pending+") and ("+t.Due+") <= (select clock_timestamp())) is true",
		"{{holds}}", "("+t.Holds+")", "{{claims}}", "("+t.Claims+")", "{{size}}", "("+t.Size+")",
		"{{far}}", fmt.Sprintf(`interval '%d seconds'`, farAhead/time.Second),
		"{{columns}}", t.Columns, "{{lock}}", lock, "{{claim}}", lease(t.Claim, "$2"), "{{extend}}", lease(t.Extend, "$4"),
		"{{oid}}", `'`+strings.ReplaceAll(t.Name, "'", "''")+`'::regclass::oid::bigint`,
		"{{key}}", `coalesce(hashtextextended(nullif(`+t.Key+`, ''), 0) | (1::bigint << 63), `+t.ID+`)`,
	).Replace(query)
}

// The clock is read once, and after the snapshot is taken. So a row that was due
// when written is due here, and rows that are due together ripen together.
const (
	withClock = `with clock as materialized (select clock_timestamp() as now) `

	// wanted is false for a row that is not pending, and null for one delayed beyond
	// farAhead. Those give only their ids, so that they leave no gap.
	rowState = `*, case when {{pending}} is not true then false
		when {{holds}} or {{due}} < (select now + {{far}} from clock) then true end as wanted from {{table}}`

	rowArrays = `select {{oid}}, (select (date_part('epoch', now) * 1e6)::bigint from clock),
		array_agg({{id}}) filter (where wanted is not true), coalesce(bool_or(wanted is null), false),
		array_agg({{id}}) filter (where wanted), array_agg({{key}}) filter (where wanted),
		array_agg(case when {{due}} > (select now from clock)
			then (date_part('epoch', least({{due}}, (select now from clock) + interval '1 day')) * 1e6)::bigint
			else 0 end) filter (where wanted),
		array_agg({{holds}}) filter (where wanted), array_agg(least({{size}}, 2147483647)::int) filter (where wanted)`
)

// An insert takes its RowExclusiveLock before it draws an id, and keeps it until
// after its rows become visible. So pg_locks lists everyone who could fill a gap.
const scanSQL = withClock + rowArrays + `,
	case when $5::bool then array(
		select virtualtransaction from pg_catalog.pg_locks
		where relation::bigint = {{oid}} and mode = 'RowExclusiveLock'
			and database = (select oid from pg_catalog.pg_database where datname = current_database())
		order by 1) end
	from (
		(select ` + rowState + ` where {{id}} > $1::bigint order by {{id}} limit $2::int)
		union all
		select found.* from unnest($3::bigint[], $4::bigint[]) as gap (first_id, last_id),
			lateral (select ` + rowState + ` where {{id}} between gap.first_id and gap.last_id offset 0) as found
	) as state`

const lookSQL = withClock + rowArrays + `, null::text[]
	from (select ` + rowState + ` where {{id}} = any($1::bigint[]) offset 0) as state`

const (
	claimHead = `update {{table}} set {{claim}}
		where {{oid}} = $3::bigint and {{id}} = any(array(
			select {{id}} from {{table}}
			where {{id}} = any($1::bigint[]) and {{free}} `
	claimTail = ` {{lock}}))
		returning {{id}}, {{claims}}, {{columns}}`

	claimSQL = claimHead + claimTail

	// Locking before updating costs a sixth more. A feed that has met no other
	// reader does without, and gives up at the first row that turns out locked.
	claimAloneSQL = `update {{table}} set {{claim}}
		where {{oid}} = $3::bigint and {{id}} = any($1::bigint[]) and {{free}}
		returning {{id}}, {{claims}}, {{columns}}`

	// For an Atomic feed. The lease is named so that all claims take the same arguments.
	readSQL = `select {{id}}, {{claims}}, {{columns}} from {{table}}
		where {{oid}} = $3::bigint and {{id}} = any($1::bigint[]) and {{free}} and $2::bigint > 0`

	// Among competing feeds, a claim waits its turn and leaves alone the keys
	// that another has begun. Neither is needed for safety: they save claiming
	// rows only to hand them back.
	turnSQL      = `select pg_advisory_xact_lock(hashtext('pgmill.claim'), hashtext($1::text))`
	claimKeysSQL = claimHead + `and {{key}} not in (
		select {{key}} from {{table}} where {{id}} = any($1::bigint[]) and {{pending}} and {{due}} > (select clock_timestamp()))` + claimTail
)

// A row that is locked is most likely being settled. It is neither renewed nor lost.
func renewSQL(t Table) string {
	return t.expand(`with renewed as (
		update {{table}} set {{extend}}
		where {{id}} = any(array(select {{id}} from {{table}} where `) + t.Fence() + t.expand(` and {{pending}} for update skip locked))
		returning {{id}})
		select array(select {{id}} from renewed), array(select {{id}} from {{table}} where `) + t.Fence() + `)`
}
