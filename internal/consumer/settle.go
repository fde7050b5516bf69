package consumer

import (
	"cmp"
	"context"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/jackc/pgerrcode"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/feed"
	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/queue"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/telemetry"
)

// verdict is what is written for a message that was not acked.
type verdict struct {
	queue.Record
	wait           time.Duration
	dead, unrouted bool
}

func (c *Consumer) judge(j *job) verdict {
	cl := &j.Value
	v := verdict{Record: cl.Record}
	if j.Outcome == feed.Released {
		// Earlier claims that lapsed stay on record.
		if v.Settled++; v.Lapse == queue.Watched {
			v.Lapse = ""
		}
		return v
	}
	v.Settled, v.Lapse = int(j.Claims), ""
	switch cl.fate {
	case failed:
		decided := c.Retry.Decide(cl.failure, v.Attempts, cl.outage || j.Outage)
		v.Attempts, v.wait, v.dead, v.Error = decided.Attempts, decided.Wait, decided.GiveUp, failure.Text(cl.failure)
	case awaiting:
	case unrouted:
		v.unrouted = true
	case owed:
		v.dead = true
	}
	return v
}

func (c *Consumer) settle(ctx context.Context, jobs []*job) (matched bool, err error) {
	matched, err = c.write(ctx, jobs, c.sql.removal)
	if pgerr.Code(err) == pgerrcode.UniqueViolation {
		return c.write(ctx, jobs, c.sql.renumbering)
	}
	return matched, err
}

// write records acks, nacks and hand-backs in one round trip.
func (c *Consumer) write(ctx context.Context, jobs []*job, removal removal) (matched bool, err error) {
	b := sidepool.NewBatch()
	acked := make([]*job, 0, len(jobs))
	staying := map[verdict][]*job{}
	buried := map[*job]*int64{}
	for _, j := range jobs {
		if j.Outcome == feed.Done && j.Value.fate != owed {
			acked = append(acked, j)
		} else if v := c.judge(j); v.dead {
			buried[j], v.Error = new(int64), ""
			// Only a header that is not empty marks a dead letter.
			reason := cmp.Or(failure.Text(j.Value.failure), "an error without a message")
			headers := v.Headers(queue.ReasonHeader, reason, queue.IDHeader, j.Value.id)
			feed.Group[claim]{j}.Queue(b, removal.bury, headers).Exec(sidepool.Affected(buried[j]))
		} else {
			staying[v] = append(staying[v], j)
		}
	}
	var removed int64
	for _, g := range feed.Groups(acked) {
		g.Queue(b, removal.ack).Exec(sidepool.Affected(&removed))
	}
	for v, alike := range staying {
		for _, g := range feed.Groups(alike) {
			if v.unrouted {
				g.Queue(b, c.sql.keepUnrouted, v.Headers())
			} else {
				g.Queue(b, c.sql.postpone, v.Headers(), v.wait.Microseconds())
			}
		}
	}
	if err := c.DB.Send(ctx, b); err != nil {
		return false, err
	}
	matched = removed == int64(len(acked))
	for _, j := range jobs {
		c.report(ctx, j, buried[j])
		matched = matched && (j.Value.fate != owed || *buried[j] > 0)
	}
	return matched, nil
}

// report logs and counts a settled job. buried is nil unless it was to be a dead letter.
func (c *Consumer) report(ctx context.Context, j *job, buried *int64) {
	switch {
	case buried != nil && *buried > 0:
		c.place.SetAside(ctx, telemetry.DeadLetter, 1)
		c.Logger.Error("Message is now a dead letter", j.Value.failure, watermill.LogFields{"message_uuid": j.Value.id, "id": j.ID})
	case j.Outcome != feed.Failed:
	case j.Value.fate == unrouted:
		c.place.SetAside(ctx, telemetry.Unrouted, 1)
	case j.Value.fate == failed && buried == nil:
		c.place.Retried(ctx)
	}
}
