package sqlroad

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/lease"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/telemetry"
	"github.com/pgmill/pgmill/internal/wire"
	"github.com/pgmill/pgmill/transport/internal/dispatch"
)

// standbyPoll is how often a replica asks for the lease that another holds.
const standbyPoll = 500 * time.Millisecond

// consumer competes with the service's other replicas for its lease.
type consumer struct {
	*Road
	topics     []string
	place      *telemetry.Place
	dispatcher *dispatch.Dispatcher
}

func (c *consumer) run(ctx context.Context) {
	outage := retry.Outage{Logger: c.logger, What: "take the service's lease"}
	for ctx.Err() == nil {
		asked := time.Now()
		s, err := c.acquire(ctx)
		if err != nil {
			outage.Wait(ctx, err)
			continue
		}
		outage.Over()
		if s != nil {
			s.serve(ctx, asked)
		}
		retry.Sleep(ctx, standbyPoll)
	}
}

// acquire returns a session, or nil if another replica holds the lease.
func (c *consumer) acquire(ctx context.Context) (*session, error) {
	s := &session{consumer: c, owner: wire.NewID(), progress: newProgress()}
	var acquired int64
	b := sidepool.NewBatch()
	b.Queue(c.schema.SQL(acquireSQL), c.service, s.owner, c.config.Lease.Microseconds()).Exec(sidepool.Affected(&acquired))
	b.Queue(c.schema.SQL(positionsSQL), c.service, c.topics).Query(func(rows pgx.Rows) error {
		var at position
		_, err := pgx.ForEachRow(rows, []any{&at.topic, &at.offset, &at.pending}, func() error {
			s.progress.resume(at)
			return nil
		})
		return err
	})
	// A shutdown must not cut off the answer, or nobody would give the lease up.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), farewell)
	defer cancel()
	if err := c.side.Send(ctx, b); err != nil || acquired == 0 {
		return nil, err
	}
	return s, nil
}

// keeper renews the session's lease, and calls lose when it cannot.
func (s *session) keeper(asked time.Time, lose context.CancelFunc) *lease.Keeper[string] {
	k := &lease.Keeper[string]{
		Duration: s.config.Lease,
		Logger:   s.logger,
		Lost: func(string) {
			s.logger.Error("Stopping the service's handlers", lease.ErrLost, nil)
			lose()
		},
		Renew: func(ctx context.Context, owner []string) (renewed, lost []string, err error) {
			var held int64
			b := sidepool.NewBatch()
			b.Queue(s.schema.SQL(renewSQL), s.service, s.owner, s.config.Lease.Microseconds()).Exec(sidepool.Affected(&held))
			if err := s.side.Send(ctx, b); err != nil || held == 0 {
				return nil, owner, err
			}
			return owner, nil, nil
		},
	}
	k.Add(s.owner, asked)
	return k
}
