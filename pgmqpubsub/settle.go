package pgmqpubsub

import (
	"context"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/jackc/pgerrcode"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/feed"
	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/pgmq"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/telemetry"
)

// verdict is what becomes of a message that was not acked.
type verdict struct {
	pgmq.Tally
	wait time.Duration
	dead bool
}

func (s *subscription) judge(j *job) verdict {
	v := verdict{Tally: j.Value.Tally}
	if j.Outcome == feed.Released {
		v.Settled++
		return v
	}
	v.Settled = int(j.Claims)
	permanent := failure.IsPermanent(j.Value.failure)
	if permanent || !j.Outage && !pgerr.IsOutage(j.Value.failure) {
		v.Attempts++
		v.dead = permanent || v.Attempts >= s.config.MaxDeliveries
	}
	v.wait = retry.Delay(v.Attempts, s.config.RetryDelay, s.config.MaxRetryDelay)
	return v
}

func (s *subscription) settle(ctx context.Context, jobs []*job) (matched bool, err error) {
	matched, err = s.record(ctx, jobs, s.sql.Removal)
	if pgerr.Code(err) == pgerrcode.UniqueViolation {
		return s.record(ctx, jobs, s.sql.Renumbering)
	}
	return matched, err
}

// record writes acks, nacks and hand-backs in one round trip.
func (s *subscription) record(ctx context.Context, jobs []*job, removal pgmq.Removal) (matched bool, err error) {
	b := sidepool.NewBatch()
	acked := make([]*job, 0, len(jobs))
	postponed := map[verdict][]*job{}
	buried := map[*job]*int64{}
	for _, j := range jobs {
		if j.Outcome == feed.Done {
			acked = append(acked, j)
		} else if v := s.judge(j); v.dead {
			buried[j] = new(int64)
			feed.Group[claim]{j}.Queue(b, removal.Bury, pgmq.BuryArgs(v.Tally, j.Value.failure, j.Value.id)...).Exec(sidepool.Affected(buried[j]))
		} else {
			postponed[v] = append(postponed[v], j)
		}
	}
	var removed int64
	for _, g := range feed.Groups(acked) {
		g.Queue(b, removal.Ack).Exec(sidepool.Affected(&removed))
	}
	for v, alike := range postponed {
		for _, g := range feed.Groups(alike) {
			g.Queue(b, s.sql.Postpone, pgmq.PostponeArgs(v.Tally, v.wait)...)
		}
	}
	if err := s.side.Send(ctx, b); err != nil {
		return false, err
	}

	for _, j := range jobs {
		if j.Outcome != feed.Failed {
			continue
		}
		if rows := buried[j]; rows == nil {
			s.place.Retried(ctx)
		} else if *rows > 0 {
			s.place.SetAside(ctx, telemetry.DeadLetter, 1)
			s.logger.Error("Message is now a dead letter", j.Value.failure, watermill.LogFields{"message_uuid": j.Value.id, "id": j.ID})
		}
	}
	return removed == int64(len(acked)), nil
}
