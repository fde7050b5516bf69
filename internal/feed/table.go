package feed

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/pgmill/pgmill/internal/sidepool"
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
	// Created is when the row was written, which never changes. It tells a row
	// from an earlier one that had its id.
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
	// id. A claim then waits a little for a locked row. Otherwise it skips it, since the
	// lock may be anyone's.
	Shared bool
}

// Fence is the condition that matches the rows of a Group, as $1, $2 and $3.
func (t Table) Fence() string { return t.expand(fenceSQL) }

type statements struct {
	scan, look, created, locked, status, securedStatus string
	read, claim, claimUnlocked, claimAlone, claimKeys  string
	renew, endLease                                    string
	file, secured, hidden                              string // Expressions.
	// identity is the same for feeds that compete for the same rows.
	identity string
}

func prepare(t Table) statements {
	return statements{
		scan: t.expand(scanSQL), look: t.expand(lookSQL), created: t.expand(createdSQL), locked: t.expand(lockedSQL),
		status: t.expand(statusSQL), securedStatus: t.expand(securedStatusSQL),
		read: t.expand(readSQL), claim: t.expand(claimSQL), claimUnlocked: t.expand(claimUnlockedSQL),
		claimAlone: t.expand(claimAloneSQL), claimKeys: t.expand(claimKeysSQL),
		file: t.expand(fileSQL), secured: t.expand(securedSQL), hidden: t.expand(`{{hidden}}`),
		renew: t.expand(renewSQL), endLease: t.expand(endLeaseSQL), identity: t.Name + " " + t.Pending,
	}
}

func quote(text string) string {
	return `E'` + strings.NewReplacer(`\`, `\\`, `'`, `''`).Replace(text) + `'`
}

// micros returns a time in microseconds. Any value will do, infinity included.
func micros(at string) string {
	return `(least(greatest(date_part('epoch', ` + at + `), 0), 1e12) * 1e6)::bigint`
}

func (t Table) expand(query string) string {
	lock := `for update skip locked`
	if t.Shared {
		lock = `order by ` + t.ID + ` for update`
	}
	lease := func(set, param string) string {
		return strings.ReplaceAll(set, "{{until}}", `(select clock_timestamp() + `+param+`::bigint * interval '1 microsecond')`)
	}
	paused, oid := "("+cmp.Or(t.Paused, "false")+")", quote(t.Name)+`::regclass::oid`
	// One pass, so that nothing inside a field is taken for a placeholder.
	return strings.NewReplacer(
		"{{table}}", t.Name, "{{id}}", t.ID, "{{pending}}", "("+t.Pending+")", "{{due}}", "("+t.Due+")",
		// "is true" keeps the planner off an index on the due time.
		"{{free}}", "(("+t.Pending+") and ("+t.Due+") <= (select clock_timestamp())) is true and not "+paused,
		"{{paused}}", paused, "{{created}}", micros(t.Created), "{{due micros}}", micros(t.Due), "{{now}}", micros("clock_timestamp()"),
		"{{holds}}", "("+t.Holds+")", "{{claims}}", "("+t.Claims+")", "{{size}}", "("+t.Size+")",
		"{{far}}", fmt.Sprintf(`interval '%d seconds'`, farAhead/time.Second),
		"{{columns}}", t.Columns, "{{lock}}", lock, "{{claim}}", lease(t.Claim, "$2"), "{{extend}}", lease(t.Extend, "$4"),
		"{{oid}}", oid, "{{hidden}}", sidepool.HidesRows(oid),
		"{{sequence}}", `pg_get_serial_sequence(`+quote(t.Name)+`, `+quote(strings.Trim(t.ID, `"`))+`)::regclass`,
		"{{key}}", `coalesce(hashtextextended(nullif(`+t.Key+`, ''), 0) | (1::bigint << 63), `+t.ID+`)`,
	).Replace(query)
}
