package intentstore

import (
	"context"
	"fmt"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/gather"
	"github.com/pgmill/pgmill/internal/handlertx"
	"github.com/pgmill/pgmill/internal/lease"
	"github.com/pgmill/pgmill/internal/memo"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/telemetry"
	"github.com/pgmill/pgmill/internal/wire"
)

// Runner dispatches commands and resumes them until they complete or are kept.
// Any number of runners may serve one schema.
//
// It is the message.Publisher that dispatches and, unless Config.Transport is
// set, the message.Subscriber that commands arrive from. Either way, handlers
// run in [Runner.Handler] or, if they are a processor's, under [Runner.Middleware].
type Runner struct {
	id     string
	config Config
	logger watermill.LoggerAdapter
	store  *Store

	dispatches   gather.Gatherer[*recording]
	contested    gather.Gatherer[*recording] // Dispatches that wait for a lock.
	lookups      gather.Gatherer[*lookup]
	leases       lease.Keeper[*job]
	light, heavy *lane
	heavyPool    *pgxpool.Pool
	resumer      *resumer
	scheduler    scheduler
	places       memo.Map[string, *telemetry.Place] // By topic.

	// ctx ends when Close is called, and draining a CloseTimeout later.
	ctx, draining context.Context
	stop, abort   context.CancelCauseFunc
	// work counts the resumer, the scheduler, subscriptions and jobs. See enter.
	work   sync.WaitGroup
	closed chan struct{}

	registering  sync.Mutex  // Held while topics and policies are written. Taken before mu.
	unregistered atomic.Bool // They have changed since.

	mu            sync.Mutex // Guards the fields below, and orders enter and stop.
	subscriptions map[string][]*subscription
	received      map[string]bool // The topics that have come over a transport.
	policies      map[string]Policy
	running       map[*job]struct{}
}

var (
	_ message.Publisher  = (*Runner)(nil)
	_ message.Subscriber = (*Runner)(nil)
)

// NewRunner checks the schema and starts a runner, which works until Close. With
// a Config.Transport it hands over every command that is due, and otherwise
// those of the topics subscribed to.
func NewRunner(pool *pgxpool.Pool, config Config, logger watermill.LoggerAdapter) (*Runner, error) {
	store, err := NewStore(pool, StoreConfig{Schema: config.Schema})
	if err != nil {
		return nil, err
	}
	if err := config.setDefaults(int(pool.Config().MaxConns)); err != nil {
		_ = store.Close()
		return nil, err
	}
	// Handlers leave one connection of a pool free, which is then never opened.
	heavyPool, err := sidepool.Like(pool, config.HeavyConcurrency+1)
	if err != nil {
		_ = store.Close()
		return nil, err
	}
	if logger == nil {
		logger = watermill.NopLogger{}
	}
	r := &Runner{
		id: wire.NewID(), config: config, logger: logger, store: store, closed: make(chan struct{}), heavyPool: heavyPool,
		light: newLane(handlertx.Open(pool, store.schema, config.DB, logger), config.Concurrency),
		heavy: newLane(handlertx.Open(heavyPool, store.schema, config.DB, logger), config.HeavyConcurrency),

		subscriptions: map[string][]*subscription{}, received: map[string]bool{}, policies: map[string]Policy{}, running: map[*job]struct{}{},
	}
	maps.Copy(r.policies, config.Policies)
	r.unregistered.Store(true)
	r.ctx, r.stop = context.WithCancelCause(context.Background())
	r.draining, r.abort = context.WithCancelCause(context.Background())
	r.dispatches = gather.Gatherer[*recording]{Pool: pool, Lanes: dispatchLanes, MaxWeight: dispatchBytes, Flush: gather.Together(r.recordTogether)}
	r.contested = gather.Gatherer[*recording]{Pool: pool, Lanes: dispatchLanes, MaxWeight: dispatchBytes, Flush: gather.Together(r.recordContested)}
	r.lookups = gather.Gatherer[*lookup]{Pool: pool, Lanes: 1, MaxWeight: maxLookups, Flush: gather.Together(store.lookUp)}
	r.leases = lease.Keeper[*job]{Duration: config.Grace, Renew: r.renew, Lost: func(j *job) { j.cancel(lease.ErrLost) }, Logger: logger}
	r.resumer, r.scheduler.runner = newResumer(r), r
	r.work.Go(r.resumer.run)
	go r.live()
	return r, nil
}

// live keeps leases for as long as there is work, and then frees what the runner holds.
func (r *Runner) live() {
	defer close(r.closed)
	ctx, cancel := context.WithCancel(context.Background())
	var keeper sync.WaitGroup
	keeper.Go(func() { r.leases.Run(ctx) })

	<-r.ctx.Done()
	overdue := time.AfterFunc(r.config.CloseTimeout, func() { r.abort(failure.ErrClosed) })
	r.work.Wait()
	overdue.Stop()
	cancel()
	keeper.Wait()
	r.dispatches.Close()
	r.contested.Close()
	r.lookups.Close()
	r.resumer.close()
	r.light.db.Close()
	r.heavy.db.Close()
	r.heavyPool.Close()
	_ = r.store.Close()
}

// Store returns the runner's store, which closes with it.
func (r *Runner) Store() *Store { return r.store }

// Close starts no more commands, and lets those that are running finish. After the
// CloseTimeout it cancels them, and they get their attempt back. It may be called
// more than once, and a router that subscribes to the runner calls it too.
func (r *Runner) Close() error {
	r.mu.Lock()
	r.stop(failure.ErrClosed)
	r.mu.Unlock()
	select {
	case <-r.closed:
		return nil
	case <-time.After(max(r.config.CloseTimeout+cancelTimeout, r.config.CloseTimeout)):
		return fmt.Errorf("intentstore: work was still running %v after Close: %w", r.config.CloseTimeout, context.DeadlineExceeded)
	}
}

// cancelTimeout is how long Close waits for the handlers that it has cancelled.
const cancelTimeout = 5 * time.Second

// open returns ErrClosed once the runner has given up its connections.
func (r *Runner) open() error {
	select {
	case <-r.closed:
		return failure.ErrClosed
	default:
		return nil
	}
}

// enter adds one to r.work, unless the runner is closing.
func (r *Runner) enter() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.ctx.Err() != nil {
		return false
	}
	r.work.Add(1)
	return true
}

func (r *Runner) place(topic string) *telemetry.Place {
	return r.places.Get(topic, func() *telemetry.Place { return telemetry.At("pgmill.intents", topic) })
}
