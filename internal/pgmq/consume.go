package pgmq

import (
	"strconv"
	"time"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/feed"
)

// Consumer holds the statements for reading one queue. Each takes the fence of
// a feed.Group first, and then what its Args function returns.
type Consumer struct {
	Table feed.Table
	// Ack removes rows. Its row count says how many matched.
	Ack string
	// Postpone ends the lease and records a Tally. See PostponeArgs.
	Postpone string
	// Count records a Tally and leaves the lease. See TallyArgs.
	Count string
	// Bury makes dead letters. See BuryArgs.
	Bury string
}

const (
	isDead = `headers->>'` + hReason + `' is not null`

	// headersObject is a row's headers as an object, with nothing lost.
	headersObject = `case when jsonb_typeof(headers) = 'object' then headers
		when coalesce(jsonb_typeof(headers), 'null') = 'null' then '{}'
		else jsonb_build_object('` + hHeaders + `', headers::text) end`

	withTally = headersObject + ` || jsonb_build_object('` + hAttempts + `', $4::text, '` + hSettled + `', $5::text)`
)

// Consumer returns the statements for a queue. An empty keyHeader means no order.
func (q Queue) Consumer(shape Shape, keyHeader string, archive bool) Consumer {
	t := feed.Table{
		Name: q.Table(), ID: "msg_id", Key: "null::text", Pending: "true", Due: "vt", Claims: "read_ct",
		Holds:   "read_ct > 0 or vt <= enqueued_at",
		Size:    feed.SizeOf("message") + " + " + feed.SizeOf("headers"),
		Claim:   "vt = {{until}}, read_ct = read_ct + 1",
		Extend:  "vt = {{until}}",
		Columns: storedColumns,
	}
	if keyHeader != "" {
		t.Key = feed.KeyIn(keyHeader)
	}
	kept := "msg_id, read_ct, enqueued_at, vt, message"
	if shape.LastRead {
		t.Claim += ", last_read_at = clock_timestamp()"
		kept += ", last_read_at"
	}
	remove := `delete from ` + q.Table() + ` where ` + t.Fence()
	move := `with gone as (` + remove + ` returning ` + kept + `, headers)
		insert into ` + q.archive() + ` (` + kept + `, headers) select ` + kept + `, `
	update := `update ` + q.Table() + ` set headers = ` + withTally
	c := Consumer{
		Table:    t,
		Ack:      remove,
		Postpone: update + `, vt = clock_timestamp() + $6::bigint * interval '1 microsecond' where ` + t.Fence(),
		Count:    update + ` where ` + t.Fence(),
		Bury:     move + withTally + ` || jsonb_build_object('` + hReason + `', $6::text, '` + hID + `', $7::text) from gone`,
	}
	if archive {
		// A client that copied a dead letter by hand may have copied its reason.
		c.Ack = move + `case when ` + isDead + ` then headers - '` + hReason + `' else headers end from gone`
	}
	return c
}

// TallyArgs are the further arguments of Consumer.Count.
func TallyArgs(t Tally) []any { return []any{strconv.Itoa(t.Attempts), strconv.Itoa(t.Settled)} }

// PostponeArgs are the further arguments of Consumer.Postpone.
func PostponeArgs(t Tally, wait time.Duration) []any {
	return append(TallyArgs(t), wait.Microseconds())
}

// BuryArgs are the further arguments of Consumer.Bury.
func BuryArgs(t Tally, reason error, id string) []any {
	return append(TallyArgs(t), failure.Text(reason), failure.Storable(id))
}
