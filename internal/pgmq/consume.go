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
	Removal
	// Renumbering archives rows under new ids, for when their own are taken: a
	// queue's ids can start over, as an unlogged one's do after a crash.
	Renumbering Removal
	// Postpone ends the lease and records a Tally. See PostponeArgs.
	Postpone string
	// Count records a Tally and leaves the lease. See TallyArgs.
	Count string
}

// Removal holds the statements that take rows out of a queue.
type Removal struct {
	// Ack removes rows. Its row count says how many matched.
	Ack string
	// Bury makes dead letters. See BuryArgs.
	Bury string
}

const (
	isDead = `headers->>'` + hReason + `' is not null`

	// spareIDs is beyond the reach of a queue's sequence, and still exact in JSON.
	spareIDs = `1000000000000000`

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
	kept := "read_ct, enqueued_at, vt, message"
	if shape.LastRead {
		t.Claim += ", last_read_at = now()"
		kept += ", last_read_at"
	}
	remove := `delete from ` + q.Table() + ` where ` + t.Fence()
	removal := func(id string) Removal {
		move := `with gone as (` + remove + ` returning msg_id, ` + kept + `, headers)
			insert into ` + q.archive() + ` (msg_id, ` + kept + `, headers) select ` + id + `, ` + kept + `, `
		r := Removal{
			Ack:  remove,
			Bury: move + withTally + ` || jsonb_build_object('` + hReason + `', $6::text, '` + hID + `', $7::text) from gone`,
		}
		if archive {
			// A client that copied a dead letter by hand may have copied its reason.
			r.Ack = move + `case when ` + isDead + ` then headers - '` + hReason + `' else headers end from gone`
		}
		return r
	}
	update := `update ` + q.Table() + ` set headers = ` + withTally
	return Consumer{
		Table:       t,
		Removal:     removal("msg_id"),
		Renumbering: removal(`(select greatest(max(msg_id), ` + spareIDs + `) from ` + q.archive() + `) + row_number() over (order by msg_id)`),
		Postpone:    update + `, vt = clock_timestamp() + $6::bigint * interval '1 microsecond' where ` + t.Fence(),
		Count:       update + ` where ` + t.Fence(),
	}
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
