package service

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/semaphore"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/intents"
	"github.com/pgmill/pgmill/internal/txctx"
)

// share keeps handlers from taking all of a pool. The consumer's and the runner's
// concurrency cannot do that alone: an event takes a connection for each of its
// handlers, and several services may be on one pool.
//
// Handlers get three quarters of the pool, and the application the rest. Where a
// service has both events and commands, each gets at most three quarters of
// that, so that slow ones of one kind leave room for the other. A kind whose
// concurrency the user has set is left alone.
type share struct {
	life   context.Context
	pool   *pgxpool.Pool
	slots  *slots
	size   int
	events *semaphore.Weighted // Nil unless the service has commands too.

	limitEvents, limitCommands bool
	policies                   map[string]policy
	heavyTopics                []string
}

// slots are the connections for the handlers of all services on one pool.
type slots struct {
	*semaphore.Weighted
	users int
}

var pools = struct {
	sync.Mutex
	slots map[*pgxpool.Pool]*slots
}{slots: map[*pgxpool.Pool]*slots{}}

func threeQuarters(n int) int { return max(n*3/4, 1) }

// newShare also sets the concurrency that the config leaves open.
func (s *Service) newShare() *share {
	c := &s.config
	connections := int(s.pool.Stat().MaxConns())
	if s.db != nil && s.db.Stats().MaxOpenConnections > 0 {
		connections = s.db.Stats().MaxOpenConnections
	}
	sh := &share{
		life: s.life, pool: s.pool, size: threeQuarters(connections), heavyTopics: c.Intents.HeavyTopics,
		limitEvents: c.Consumer.Concurrency == 0 && c.PGMQ.Subscriber.Concurrency == 0, limitCommands: c.Intents.Concurrency == 0,
	}
	if sh.limitEvents {
		c.Consumer.Concurrency = sh.size
	}
	if sh.limitCommands {
		c.Intents.Concurrency = threeQuarters(sh.size)
	}
	pools.Lock()
	defer pools.Unlock()
	if sh.slots = pools.slots[s.pool]; sh.slots == nil {
		sh.slots = &slots{Weighted: semaphore.NewWeighted(int64(sh.size))}
		pools.slots[s.pool] = sh.slots
	}
	sh.slots.users++
	return sh
}

func (sh *share) close() error {
	pools.Lock()
	defer pools.Unlock()
	if sh.slots.users--; sh.slots.users == 0 {
		delete(pools.slots, sh.pool)
	}
	return nil
}

// divide is told the service's commands, before any handler runs.
func (sh *share) divide(commands map[string]policy) {
	if sh.policies = commands; len(commands) > 0 {
		sh.events = semaphore.NewWeighted(int64(threeQuarters(sh.size)))
	}
}

// holding runs a handler while it holds a slot of each semaphore that is not nil.
func (sh *share) holding(ctx context.Context, run func(), semaphores ...*semaphore.Weighted) error {
	for _, held := range semaphores {
		if held == nil {
			continue
		}
		if !held.TryAcquire(1) {
			if err := sh.wait(ctx, held); err != nil {
				return failure.Unhandled(fmt.Errorf("wait for a connection: %w", err))
			}
		}
		defer held.Release(1)
	}
	run()
	return nil
}

// wait gives up when the service stops, since a handler that started then could be cut short.
func (sh *share) wait(ctx context.Context, slots *semaphore.Weighted) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(sh.life, cancel)()
	return slots.Acquire(ctx, 1)
}

func (sh *share) event(ctx context.Context, run func()) error {
	if !sh.limitEvents {
		return sh.holding(ctx, run)
	}
	return sh.holding(ctx, run, sh.events, sh.slots.Weighted)
}

func (sh *share) command(ctx context.Context, run func()) error {
	topic := message.SubscribeTopicFromCtx(ctx)
	if !sh.limitCommands || sh.policies[topic].Heavy || slices.Contains(sh.heavyTopics, topic) {
		return sh.holding(ctx, run)
	}
	return sh.holding(ctx, run, sh.slots.Weighted)
}

func (sh *share) middleware(next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) (produced []*message.Message, err error) {
		if txctx.From(msg.Context()) != nil {
			return next(msg) // It has its connection already.
		}
		admit := sh.event
		if intents.IsCommand(msg) {
			admit = sh.command
		}
		if refused := admit(msg.Context(), func() { produced, err = next(msg) }); refused != nil {
			return nil, refused
		}
		return produced, err
	}
}

func (sh *share) batches(apply batchFunc) batchFunc {
	return func(msgs []*message.Message) (results []error) {
		if refused := sh.event(msgs[0].Context(), func() { results = apply(msgs) }); refused != nil {
			return slices.Repeat([]error{refused}, len(msgs))
		}
		return results
	}
}
