package broadcast

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/prune"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/wake"
	"github.com/pgmill/pgmill/internal/wire"
)

const (
	// round is the least time for which a message is kept after its commit.
	round     = time.Minute
	pruneRows = 5000
)

// Config configures a [PubSub]. A zero field means its default.
type Config struct {
	// Schema holds the table. The default is "pgmill".
	Schema string
	// Service keeps apart those who share a schema. A message reaches only the
	// subscribers with its publisher's Service, which may be empty.
	Service string
	// MaxMessageBytes limits a message's payload and metadata together. The
	// default is 16 MiB, and the most is 64 MiB.
	MaxMessageBytes int
}

// PubSub publishes and subscribes to broadcasts. One serves a whole program, and
// it is safe for concurrent use.
type PubSub struct {
	pool   *pgxpool.Pool
	side   *sidepool.Pool
	schema schema.Schema
	config Config
	logger watermill.LoggerAdapter
	hinter *wake.Hinter

	life       context.Context // Ends at Close.
	end        context.CancelFunc
	goroutines sync.WaitGroup
	closed     sync.Once

	mu     sync.Mutex // Guards reader, and orders end against new goroutines. Taken before reader.mu.
	reader *reader    // Nil while there is no subscription.
}

var (
	_ message.Publisher  = (*PubSub)(nil)
	_ message.Subscriber = (*PubSub)(nil)
)

// New checks that the schema is migrated, and deletes old messages until Close.
// The pool stays the caller's. The logger may be nil.
func New(pool *pgxpool.Pool, config Config, logger watermill.LoggerAdapter) (*PubSub, error) {
	if pool == nil {
		return nil, failure.Config("pool", "is nil")
	}
	if !wire.IsText(config.Service) {
		return nil, failure.Config("Service", "%.80q must be UTF-8 without NUL", config.Service)
	}
	if err := wire.Limit(&config.MaxMessageBytes); err != nil {
		return nil, err
	}
	s, err := schema.Parse(config.Schema)
	if err != nil {
		return nil, err
	}
	if err := s.Check(context.Background(), pool); err != nil {
		return nil, err
	}
	p := &PubSub{
		pool: pool, side: sidepool.Open(pool), schema: s, config: config, hinter: wake.NewHinter(pool, s.SQL(table)),
		logger: cmp.Or[watermill.LoggerAdapter](logger, watermill.NopLogger{}),
	}
	p.life, p.end = context.WithCancel(context.Background())
	// The loop runs ten times in the period that it is given, so twice in a round.
	p.goroutines.Go(func() { prune.Loop(p.life, 5*round, p.logger, p.prune) })
	return p, nil
}

func (p *PubSub) prune(ctx context.Context) (total int64, err error) {
	for {
		var deleted int64
		b := sidepool.NewBatch()
		b.Queue(p.schema.SQL(nextRoundSQL), int(round.Seconds()))
		b.Queue(p.schema.SQL(pruneSQL), pruneRows).Exec(sidepool.Affected(&deleted))
		if err := p.side.Send(ctx, b); err != nil {
			return total, err
		}
		if total += deleted; deleted < pruneRows {
			return total, nil
		}
	}
}

// Close ends every subscription, and returns when their channels are closed. It
// leaves the pool open, and may be called more than once.
func (p *PubSub) Close() error {
	p.closed.Do(func() {
		p.mu.Lock()
		p.end()
		p.mu.Unlock()
		p.goroutines.Wait()
		p.side.Close()
	})
	return nil
}
