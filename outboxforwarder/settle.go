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
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/telemetry"
)

const (
	// A parked message is tried again after between these two waits, the longer the
	// older it is. After an outage the first is the longest.
	shortestWait = 5 * time.Second
	longestWait  = 45 * time.Second
	// forever is the wait of a message that is left to an operator.
	forever time.Duration = -time.Microsecond
)

// verdict is what becomes of a job that was not delivered. The zero verdict
// hands it back as it was.
type verdict struct {
	record
	parked bool
	wait   time.Duration
}

// decide returns the verdict on a claim that failed.
func (l *lane) decide(c *claim, outage bool) verdict {
	decided := l.forwarder.policy.Decide(c.failure, c.Attempts, outage)
	v := verdict{record: c.record, parked: decided.GiveUp || c.parked, wait: decided.Wait}
	v.Failures, v.Error, v.Permanent = v.Failures+1, failure.Text(c.failure), failure.IsPermanent(c.failure)
	if !c.parked {
		v.Attempts = decided.Attempts
	}
	switch _, asked := failure.Wait(c.failure); {
	case v.Permanent:
		v.wait = forever
	case asked:
	case v.parked:
		v.wait = min(max(c.age()/2, shortestWait), longestWait)
	case outage && c.crowded:
		v.wait = max(v.wait, min(c.age()/2, shortestWait))
	case c.crowded:
		// The oldest due rows go first, so they must stand back for the others.
		v.wait = max(v.wait, min(c.age()/2, longestWait))
	}
	return v
}

// alike returns what verdicts have in common if one statement can record them.
// Waits that pgmill chose need only be near each other.
func (c *claim) alike() verdict {
	v := c.verdict
	if _, asked := failure.Wait(c.failure); !asked && v.wait > 0 {
		v.wait = v.wait.Truncate(time.Second)
	}
	return v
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
	for _, j := range jobs {
		if j.Outcome == feed.Done {
			done = append(done, j)
		} else {
			key := j.Value.alike()
			postponed[key] = append(postponed[key], j)
		}
	}
	acked := l.queueAcks(b, done)
	written := map[*job]*int64{}
	for _, alike := range postponed {
		v, query := alike[0].Value.verdict, l.sql.postpone
		if v.parked {
			query = l.sql.park
		}
		written[alike[0]] = new(int64)
		for _, g := range feed.Groups(alike) {
			g.Queue(b, query, v.wait.Microseconds(), v.json()).Exec(sidepool.Affected(written[alike[0]]))
		}
	}
	if err := l.side.Send(ctx, b); err != nil {
		return false, err
	}
	for first, rows := range written {
		l.report(ctx, first, int(*rows))
	}
	return *acked == int64(len(done)), nil
}

// report counts and logs rows that met the same fate as j.
func (l *lane) report(ctx context.Context, j *job, rows int) {
	switch c := &j.Value; {
	case j.Outcome != feed.Failed || rows == 0:
	case c.verdict.parked && !c.parked:
		l.place.SetAside(ctx, telemetry.Parked, rows)
		l.logger.Error("Message is now parked, and holds back its key", c.failure, watermill.LogFields{"message_uuid": c.id, "id": j.ID, "others_alike": rows - 1})
	default:
		for range rows {
			l.place.Retried(ctx)
		}
	}
}

// queueLock prevents a deadlock with whoever may write the same rows: another
// destination's lane, or a forwarder that read them without a lease. The latter
// needs no lock if one kind of statement takes them all, since that goes by id.
func (l *lane) queueLock(b *pgx.Batch, jobs []*job) {
	apart := func(j *job) bool {
		return j.Claims != jobs[0].Claims || j.Outcome != jobs[0].Outcome || j.Outcome == feed.Failed
	}
	if l.sql.table.Shared || slices.ContainsFunc(jobs, apart) {
		b.Queue(l.sql.lock, feed.IDs(jobs))
	}
}

// queueAcks returns where the number of rows that matched will be.
func (l *lane) queueAcks(b *pgx.Batch, jobs []*job) *int64 {
	var total int64
	for _, g := range feed.Groups(jobs) {
		g.Queue(b, l.sql.mark).Exec(sidepool.Affected(&total))
		g.Queue(b, l.sql.remove).Exec(sidepool.Affected(&total))
	}
	return &total
}
