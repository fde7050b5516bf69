package outboxforwarder

import (
	"context"
	"encoding/json"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/feed"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/telemetry"
)

const (
	// maxOutageDelay caps the backoff of a message whose failures may be an outage.
	maxOutageDelay = 5 * time.Second
	// Such messages are retried at most this often, taken together.
	minRetrySpacing = 200 * time.Microsecond

	// A parked message may be the victim of an outage until this many of its refusals
	// are confirmed. So it is still tried, ever less often, up to maxParkedDelay apart.
	confirmations  = 3
	maxParkedDelay = time.Minute
	// forever is the wait of a message that is left to an operator.
	forever time.Duration = -time.Microsecond
)

// verdict is what becomes of a job that was not delivered.
type verdict struct {
	record
	blamed, parked bool
}

func (l *lane) judge(j *job) verdict {
	c := &j.Value
	if j.Outcome == feed.Released {
		return verdict{}
	}
	v := verdict{record: c.record, blamed: c.blame != blameless, parked: !c.Parked.IsZero()}
	v.Failures, v.Error = v.Failures+1, failure.Text(c.failure)
	if v.blamed && !v.parked {
		v.Attempts++
		v.parked = failure.IsPermanent(c.failure) || v.Attempts >= l.forwarder.config.MaxAttempts
	}
	switch c.blame {
	case confirmed:
		v.Confirmed++
	case certain:
		v.Confirmed = confirmations
	}
	return v
}

// wait returns how long a job waits for its next try.
func (l *lane) wait(j *job, v verdict) time.Duration {
	c := l.forwarder.config
	switch {
	case v.Failures == 0:
		return 0
	case v.parked && v.Confirmed >= confirmations:
		return forever
	case v.parked && v.Parked.IsZero():
		return maxOutageDelay
	case v.parked:
		return min(max(j.Value.claimed.Sub(v.Parked), maxOutageDelay), maxParkedDelay)
	case v.blamed:
		return retry.Delay(v.Attempts, c.RetryDelay, c.MaxRetryDelay)
	}
	// The oldest due rows go first. However many are failing, their retries must
	// leave the workers time to reach the rows behind them.
	spacing := max(minRetrySpacing, 2*doubtPause/time.Duration(c.Concurrency*c.BatchSize))
	backoff := retry.Delay(v.Failures, c.RetryDelay, min(c.MaxRetryDelay, maxOutageDelay))
	return max(backoff, time.Duration(l.health.failing())*spacing)
}

func (r record) json() string {
	text, _ := json.Marshal(r) // Its fields always marshal.
	return string(text)
}

// settle records deliveries, failures and hand-backs in one round trip.
func (l *lane) settle(ctx context.Context, jobs []*job) (matched bool, err error) {
	b := sidepool.NewBatch()
	l.queueLock(b, jobs)
	done := make([]*job, 0, len(jobs))
	postponed := map[verdict][]*job{}
	parked := map[*job]*int64{}
	for _, j := range jobs {
		if j.Outcome == feed.Done {
			done = append(done, j)
		} else if v := l.judge(j); v.parked {
			wait := l.wait(j, v)
			if wait == forever {
				l.health.forget(j)
			}
			parked[j] = new(int64)
			feed.Group[claim]{j}.Queue(b, l.sql.park, wait.Microseconds(), v.json()).Exec(sidepool.Affected(parked[j]))
		} else {
			postponed[v] = append(postponed[v], j)
		}
	}
	acked := l.queueAcks(b, done)
	for v, alike := range postponed {
		for _, g := range feed.Groups(alike) {
			g.Queue(b, l.sql.postpone, l.wait(g[0], v).Microseconds(), v.json())
		}
	}
	if err := l.side.Send(ctx, b); err != nil {
		return false, err
	}

	for _, j := range jobs {
		if j.Outcome != feed.Failed {
			continue
		}
		if rows := parked[j]; rows == nil || !j.Value.Parked.IsZero() {
			l.place.Retried(ctx)
		} else if *rows > 0 {
			l.place.SetAside(ctx, telemetry.Parked, 1)
			l.logger.Error("Message is now parked, and holds back its key", j.Value.failure, watermill.LogFields{"message_uuid": j.Value.id, "id": j.ID})
		}
	}
	return *acked == int64(len(done)), nil
}

// queueLock prevents a deadlock with whoever may write the same rows: another
// destination's lane, or a forwarder that read them without a lease. The latter
// needs no lock if one kind of statement takes them all, since that goes by id.
func (l *lane) queueLock(b *pgx.Batch, jobs []*job) {
	apart := func(j *job) bool {
		return j.Claims != jobs[0].Claims || j.Outcome != jobs[0].Outcome || j.Outcome == feed.Failed
	}
	if l.sql.table.Shared || l.joins && slices.ContainsFunc(jobs, apart) {
		b.Queue(l.sql.lock, feed.IDs(jobs))
	}
}

// queueAcks returns where the number of rows that matched will be.
func (l *lane) queueAcks(b *pgx.Batch, jobs []*job) *int64 {
	var total int64
	for _, g := range feed.Groups(jobs) {
		newest := slices.MaxFunc(g, func(a, b *job) int { return a.Value.created.Compare(b.Value.created) })
		g.Queue(b, l.sql.ack, newest.Value.created).QueryRow(func(row pgx.Row) error {
			var n int64
			err := row.Scan(&n)
			total += n
			return err
		})
	}
	return &total
}
