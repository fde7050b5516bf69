package outboxforwarder

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/destinations"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/prune"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/wake"
)

// Forwarder moves an outbox's rows to their destinations.
type Forwarder struct {
	pool         *pgxpool.Pool
	schema       schema.Schema
	config       Config
	policy       retry.Policy
	logger       watermill.LoggerAdapter
	destinations []*destination

	running chan struct{}
	started atomic.Bool

	closing context.Context
	stop    context.CancelFunc
	mu      sync.Mutex     // Orders stop against calls.Add.
	calls   sync.WaitGroup // Run and ForwardOnce.
}

// NewForwarder returns a forwarder of the outbox in pool's database, after
// checking that the schema is migrated. It records the destinations, so every
// row written from then on waits for them. The logger may be nil.
func NewForwarder(pool *pgxpool.Pool, config Config, logger watermill.LoggerAdapter) (*Forwarder, error) {
	if err := config.prepare(); err != nil {
		return nil, err
	}
	s, err := migrated(pool, config.Schema)
	if err != nil {
		return nil, err
	}
	f := &Forwarder{
		pool: pool, schema: s, config: config, running: make(chan struct{}),
		logger: cmp.Or[watermill.LoggerAdapter](logger, watermill.NopLogger{}),
	}
	for _, d := range config.Destinations {
		dest, err := f.newDestination(d)
		if err != nil {
			return nil, fmt.Errorf("outboxforwarder: destination %q: %w", d.Name, err)
		}
		f.destinations = append(f.destinations, dest)
	}
	f.policy, _ = config.policy() // prepare has checked it.
	side := sidepool.Open(pool)
	defer side.Close()
	// Run records them again, and waits for a database that cannot write just now.
	if err := f.newServer().Register(context.Background(), side, 0); err != nil && !pgerr.IsOutage(err) {
		return nil, fmt.Errorf("outboxforwarder: record the destinations: %w", err)
	}
	f.closing, f.stop = context.WithCancel(context.Background())
	return f, nil
}

// Run forwards until ctx ends or the forwarder is closed, and then returns nil.
// It outlasts any outage of the database or a destination. It can be called once.
func (f *Forwarder) Run(ctx context.Context) error {
	if f.started.Swap(true) {
		return failure.Config("Forwarder.Run", "was called twice")
	}
	return f.with(ctx, func(ctx context.Context, side *sidepool.Pool) error {
		server := f.newServer()
		if !f.announce(ctx, server, side) {
			close(f.running)
			return nil
		}
		lanes := f.newLanes(server, side)
		defer closeLanes(lanes)
		var all sync.WaitGroup
		defer all.Wait()
		all.Go(func() { f.keepServing(ctx, server, side) })
		for _, l := range lanes {
			watcher := wake.Watch(f.pool, l.sql.table.Name, l.sql.table.ID)
			all.Go(func() {
				defer watcher.Close()
				l.feed.Run(ctx, watcher, f.config.BatchSize, l.work)
			})
		}
		if age := f.config.Retention; age > 0 {
			all.Go(func() {
				prune.Loop(ctx, age, f.logger, func(ctx context.Context) (int64, error) { return f.prune(ctx, side) })
			})
		}
		close(f.running)
		return nil
	})
}

// prune leaves the kept rows of other services to their own Retention.
func (f *Forwarder) prune(ctx context.Context, side *sidepool.Pool) (int64, error) {
	own := `true`
	if f.config.Service != "" {
		own = `service in ('', ` + literal(f.config.Service) + `)`
	}
	return prune.Rows(ctx, side, f.schema.SQL(sentTable), "sent_at", own, f.config.Retention)
}

// Running is closed once Run has started.
func (f *Forwarder) Running() <-chan struct{} { return f.running }

// ForwardOnce offers each destination one batch of the rows that are due,
// without waiting for any. It returns how many deliveries succeeded, and the
// first failure of each destination. It is meant for tests.
func (f *Forwarder) ForwardOnce(ctx context.Context) (delivered int, err error) {
	err = f.with(ctx, func(ctx context.Context, side *sidepool.Pool) (err error) {
		server := f.newServer()
		if err := server.Register(ctx, side, 0); err != nil {
			return fmt.Errorf("outboxforwarder: record the destinations: %w", err)
		}
		lanes := f.newLanes(server, side)
		defer closeLanes(lanes)
		for _, l := range lanes {
			n, failed := l.once(ctx)
			delivered, err = delivered+n, errors.Join(err, failed)
		}
		return err
	})
	return delivered, err
}

// with calls run under a context that Close ends, and has Close wait for it.
func (f *Forwarder) with(ctx context.Context, run func(context.Context, *sidepool.Pool) error) error {
	f.mu.Lock()
	if f.closing.Err() != nil {
		f.mu.Unlock()
		return failure.ErrClosed
	}
	f.calls.Add(1)
	f.mu.Unlock()
	defer f.calls.Done()

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(f.closing, cancel)()
	side := sidepool.Open(f.pool)
	defer side.Close()
	return run(ctx, side)
}

// newLanes returns a lane for each destination. The server has registered.
func (f *Forwarder) newLanes(server *destinations.Server, side *sidepool.Pool) (lanes []*lane) {
	slots := map[string]string{}
	for _, r := range server.Records {
		slots[r.Name] = r.Slot
	}
	// A best-effort destination is not recorded, and never stands for one that is.
	var taps []string
	for _, d := range f.destinations {
		if d.BestEffort {
			slots[d.Name] = "~" + destinations.Label(f.config.Service, d.Name)
			taps = append(taps, slots[d.Name])
		}
	}
	for _, d := range f.destinations {
		lanes = append(lanes, f.newLane(d, f.newLaneSQL(d, slots[d.Name], taps), side))
	}
	return lanes
}

func closeLanes(lanes []*lane) {
	var all sync.WaitGroup
	for _, l := range lanes {
		all.Go(l.close)
	}
	all.Wait()
}

// Stats counts the outbox's rows. It is short for [Admin.Stats].
func (f *Forwarder) Stats(ctx context.Context) (Stats, error) {
	return (&Admin{f.pool, f.schema}).Stats(ctx)
}

// Close stops the forwarder and waits for Run to return. Calls in progress get
// CloseTimeout, and rows that were not delivered stay in the outbox. It leaves
// the pool and the destinations open, and may be called more than once.
func (f *Forwarder) Close() error {
	f.mu.Lock()
	f.stop()
	f.mu.Unlock()
	f.calls.Wait()
	return nil
}
