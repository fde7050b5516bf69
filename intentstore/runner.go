package intentstore

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/gather"
	"github.com/pgmill/pgmill/internal/lease"
	"github.com/pgmill/pgmill/internal/memo"
	"github.com/pgmill/pgmill/internal/telemetry"
)

// Runner dispatches commands and resumes them until they complete or are kept.
// Any number of runners may serve one schema.
//
// It is the message.Publisher that dispatches and, unless Config.Transport is
// set, the message.Subscriber that commands arrive from. Either way, handlers
// run under [Runner.Middleware] or [Runner.CommandMiddleware].
type Runner struct {
	config Config
	logger watermill.LoggerAdapter
	store  *Store

	dispatches   gather.Gatherer[[]Command]
	contested    gather.Gatherer[[]Command] // Dispatches that wait for a lock.
	leases       lease.Keeper[*job]
	light, heavy *lane
	resumer      *resumer
	places       memo.Map[string, *telemetry.Place] // By topic.

	// ctx ends when Close is called.
	ctx  context.Context
	stop context.CancelCauseFunc
	// work counts the resumer, subscriptions and jobs. See enter.
	work   sync.WaitGroup
	closed chan struct{}

	mu            sync.Mutex // Guards the fields below, and orders enter and stop.
	subscriptions map[string][]*subscription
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
	heavyPool, err := poolLike(pool, config.HeavyConcurrency)
	if err != nil {
		_ = store.Close()
		return nil, err
	}
	if logger == nil {
		logger = watermill.NopLogger{}
	}
	r := &Runner{
		config: config, logger: logger, store: store, closed: make(chan struct{}),
		light: newLane(pool, config.Concurrency), heavy: newLane(heavyPool, config.HeavyConcurrency),
		subscriptions: map[string][]*subscription{}, running: map[*job]struct{}{},
	}
	r.ctx, r.stop = context.WithCancelCause(context.Background())
	r.dispatches = gather.Gatherer[[]Command]{Lanes: dispatchLanes, MaxWeight: dispatchBytes, Flush: gather.Together(r.recordTogether)}
	r.contested = gather.Gatherer[[]Command]{Lanes: dispatchLanes, MaxWeight: dispatchBytes, Flush: gather.Together(r.recordContested)}
	r.leases = lease.Keeper[*job]{Duration: config.Grace, Renew: r.renew, Lost: func(j *job) { j.cancel(lease.ErrLost) }, Logger: logger}
	r.resumer = newResumer(r)
	r.work.Go(r.resumer.run)
	go r.live()
	return r, nil
}

// poolLike returns a pool that connects as origin does, when it is first used.
func poolLike(origin *pgxpool.Pool, size int) (*pgxpool.Pool, error) {
	c := origin.Config()
	c.MaxConns, c.MinConns, c.MinIdleConns = int32(size), 0, 0
	c.MaxConnIdleTime = min(c.MaxConnIdleTime, time.Minute)
	return pgxpool.NewWithConfig(context.Background(), c)
}

// live keeps leases for as long as there is work, and then frees what the runner holds.
func (r *Runner) live() {
	defer close(r.closed)
	ctx, cancel := context.WithCancel(context.Background())
	var keeper sync.WaitGroup
	keeper.Go(func() { r.leases.Run(ctx) })

	<-r.ctx.Done()
	r.work.Wait()
	cancel()
	keeper.Wait()
	r.dispatches.Close()
	r.contested.Close()
	r.resumer.close()
	r.heavy.pool.Close()
	_ = r.store.Close()
}

// Store returns the runner's store, which closes with it.
func (r *Runner) Store() *Store { return r.store }

// Close stops the runner, cancels running handlers and waits for them. Commands
// that it stops get their attempt back and are due at once. It may be called
// more than once, and a router that subscribes to the runner calls it too.
func (r *Runner) Close() error {
	r.mu.Lock()
	r.stop(failure.ErrClosed)
	r.mu.Unlock()
	select {
	case <-r.closed:
		return nil
	case <-time.After(r.config.CloseTimeout):
		return fmt.Errorf("intentstore: work was still running %v after Close: %w", r.config.CloseTimeout, context.DeadlineExceeded)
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
