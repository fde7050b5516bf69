package inboxmiddleware

import (
	"context"
	"database/sql"
	"sync"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/handlertx"
	"github.com/pgmill/pgmill/internal/prune"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/sidepool"
)

// Inbox is the table of marks in one schema. It serves any number of consumers.
type Inbox struct {
	pool   *pgxpool.Pool
	side   *sidepool.Pool
	schema schema.Schema
	config Config
	logger watermill.LoggerAdapter

	markOne, markMany string

	// life ends at Close.
	life   context.Context
	cancel context.CancelFunc
	pruner sync.WaitGroup

	mu      sync.Mutex // Guards the fields below, and lets one Close run at a time.
	groups  []*groups
	sources map[*sql.DB]*handlertx.DB // That of nil gives pgx transactions.
}

// NewInbox checks the schema and, if Config.Retention is set, starts pruning.
// The pool stays the caller's. The logger may be nil.
func NewInbox(pool *pgxpool.Pool, config Config, logger watermill.LoggerAdapter) (*Inbox, error) {
	if pool == nil {
		return nil, failure.Config("pool", "it is nil")
	}
	if err := config.setDefaults(); err != nil {
		return nil, err
	}
	s, err := schema.Parse(config.Schema)
	if err != nil {
		return nil, err
	}
	if err := s.Check(context.Background(), pool); err != nil {
		return nil, err
	}
	if logger == nil {
		logger = watermill.NopLogger{}
	}
	in := &Inbox{
		pool: pool, side: sidepool.Open(pool), schema: s, config: config, logger: logger,
		markOne: s.SQL(markOneSQL), markMany: s.SQL(markManySQL), sources: map[*sql.DB]*handlertx.DB{},
	}
	in.life, in.cancel = context.WithCancel(context.Background())
	if config.Retention > 0 {
		in.pruner.Go(func() {
			prune.Loop(in.life, config.Retention, logger, func(ctx context.Context) (int64, error) {
				return in.Prune(ctx, config.Retention)
			})
		})
	}
	return in, nil
}

// Close stops pruning and waits for groups in progress. Call it after the
// router has closed: later messages fail with pgmill.ErrClosed.
func (in *Inbox) Close() error {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.life.Err() != nil {
		return nil
	}
	in.cancel()
	for _, g := range in.groups {
		g.Close()
	}
	for _, source := range in.sources {
		source.Close()
	}
	in.pruner.Wait()
	in.side.Close()
	return nil
}
