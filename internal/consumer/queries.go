package consumer

import (
	"github.com/pgmill/pgmill/internal/feed"
	"github.com/pgmill/pgmill/internal/queue"
)

// statements are those of one queue. Each takes the fence of a feed.Group, as $1 to $3.
type statements struct {
	table feed.Table
	removal
	// renumbering archives rows under new ids, for when their own are taken: a
	// queue's ids can start over, as an unlogged one's do after a crash.
	renumbering removal
	// record takes a Record's headers, and leaves the lease.
	record string
	// postpone takes those and a wait in microseconds, and ends the lease.
	postpone string
	// keepUnrouted takes a Record's headers, and leaves rows to wait for a handler.
	keepUnrouted string
	// others takes nothing, and reads the handlers that this replica lacks.
	others string
}

// removal holds the statements that take rows out of a queue.
type removal struct {
	ack string
	// bury takes a Record's headers with a reason among them.
	bury string
}

// spareIDs is beyond the reach of a queue's sequence, and still exact in JSON.
const spareIDs = `1000000000000000`

// A first claim leaves the headers alone, which saves writing them for nearly every message.
const claimSQL = `vt = {{until}}, read_ct = read_ct + 1,
	headers = case when read_ct > 0 and headers->>'` + queue.SettledHeader + `' is distinct from read_ct::text
		then ` + queue.HeadersObject + ` || jsonb_build_object('` + queue.LapseHeader + `',
			case when headers->>'` + queue.LapseHeader + `' is null then '` + queue.Watched + `' else '` + queue.Lapsed + `' end)
		else headers end`

func prepare(c Config, paused string) statements {
	q := c.Queue
	t := feed.Table{
		Name: q.Table, ID: "msg_id", Key: "null::text", Pending: q.Mine, Due: "vt", Claims: "read_ct", Created: "enqueued_at",
		Holds:  `(read_ct > 0 or vt <= enqueued_at) and not ` + queue.IsUnrouted,
		Size:   q.BodySize + " + " + feed.SizeOf("headers"),
		Claim:  claimSQL + q.OnClaim,
		Extend: "vt = {{until}}", Columns: q.Columns(), Paused: paused,
	}
	if !c.Unordered {
		t.Key = feed.KeyIn(c.KeyHeader)
	}
	withRecord := queue.WithoutRecord + ` || $4::jsonb`
	update := `update ` + q.Table + ` set headers = ` + withRecord
	s := statements{
		record:       update + ` where ` + t.Fence(),
		postpone:     update + `, vt = clock_timestamp() + $5::bigint * interval '1 microsecond' where ` + t.Fence(),
		keepUnrouted: update + `, vt = 'infinity' where ` + t.Fence(),
	}
	if c.Service != nil {
		t.Due, s.others = c.Service.dueSQL(q), c.Service.othersSQL()
	}

	remove, copied := `delete from `+q.Table+` where `+t.Fence(), `read_ct, enqueued_at, vt, message`+q.Copied
	removalAs := func(idColumn, id string) removal {
		move := func(headers string) string {
			return `with gone as (` + remove + ` returning msg_id, headers, ` + copied + `)
				insert into ` + q.Archive + ` (` + idColumn + copied + `, headers) select ` + id + copied + `, ` + headers + ` from gone`
		}
		r := removal{ack: remove, bury: move(withRecord)}
		if c.Archive {
			// A client that copied a dead letter by hand may have copied its reason.
			r.ack = move(`case when ` + queue.IsDead + ` then headers - '` + queue.ReasonHeader + `' else headers end`)
		}
		return r
	}
	s.table, s.removal, s.renumbering = t, removalAs("", ""), removalAs("", "")
	if q.SharesIDs {
		s.removal = removalAs("msg_id, ", "msg_id, ")
		s.renumbering = removalAs("msg_id, ", `(select greatest(max(msg_id), `+spareIDs+`) from `+q.Archive+`) + row_number() over (order by msg_id), `)
	}
	return s
}
