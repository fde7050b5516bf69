package pgmqpubsub

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/gather"
	"github.com/pgmill/pgmill/internal/memo"
	"github.com/pgmill/pgmill/internal/pgmq"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/txctx"
	"github.com/pgmill/pgmill/internal/wire"
)

// Publisher is a Watermill publisher on pgmq. It is safe for concurrent use.
type Publisher struct {
	pool   *pgxpool.Pool
	side   *sidepool.Pool
	config PublisherConfig
	logger watermill.LoggerAdapter
	fixed  []pgmq.Queue
	calls  gather.Gatherer[*call]

	// database is the installation's Address. service and home are set by ForService.
	database, service string
	home              pgmq.Queue
	expectsReader     atomic.Bool
	noted             atomic.Int64

	view    atomic.Pointer[view]
	reading chan struct{} // Holds a value while the view is read.
	topics  memo.Map[string, *route]
	queues  memo.Map[pgmq.Queue, *target]

	// Each Publish holds mu for reading, so that Close can wait for them.
	mu     sync.RWMutex
	closed bool
}

var _ message.Publisher = (*Publisher)(nil)

// NewPublisher returns a publisher on pool's database, after checking that pgmq
// is there. The logger may be nil.
func NewPublisher(pool *pgxpool.Pool, config PublisherConfig, logger watermill.LoggerAdapter) (*Publisher, error) {
	fixed, err := config.prepare()
	if err != nil {
		return nil, err
	}
	side, in, err := open(pool, config.DisableStartupCheck)
	if err != nil {
		return nil, err
	}
	p := &Publisher{pool: pool, side: side, database: in.Address, config: config, logger: orNop(logger), fixed: fixed, reading: make(chan struct{}, 1)}
	p.calls = gather.Gatherer[*call]{Lanes: 2, MaxWeight: 4 << 20, Pool: pool, Flush: gather.Together(p.flush)}
	if !config.DisableStartupCheck {
		if err := p.verify(context.Background()); err != nil {
			side.Close()
			return nil, err
		}
	}
	return p, nil
}

// verify returns what is known to keep the publisher from its queues.
func (p *Publisher) verify(ctx context.Context) (err error) {
	if p.config.Topics {
		_, err = pgmq.ReadRoutes(ctx, p.side)
	}
	for _, q := range p.fixed {
		err = errors.Join(err, q.Verify(ctx, p.side, pgmq.Writing))
	}
	return err
}

// Pool returns the pool that the publisher was made with. An outbox forwarder
// on the same database uses it to hand messages over exactly once.
func (p *Publisher) Pool() *pgxpool.Pool { return p.pool }

// Address is equal for publishers that send a message to the same queues, so
// that forwarders which share an outbox deliver it there once. It is empty where
// that is not known, as with QueuesFor or DisableStartupCheck.
func (p *Publisher) Address() string {
	if p.config.QueuesFor != nil || p.database == "" {
		return ""
	}
	queues := slices.Sorted(slices.Values(names(p.fixed)))
	if p.config.Topics {
		queues = []string{"#"}
	}
	return "pgmq:" + p.database + ":" + strings.Join(queues, ",")
}

// Publish sends the messages to all their queues, or to none.
//
// If their context carries a transaction they are written in it. Otherwise
// Publish returns once they are durable, and concurrent calls share a commit.
// After a lost connection or a cancelled context they may have been sent all
// the same.
func (p *Publisher) Publish(topic string, msgs ...*message.Message) error {
	p.mu.RLock()
	defer p.mu.RUnlock()
	if p.closed {
		return failure.ErrClosed
	}
	if len(msgs) == 0 {
		return nil
	}
	ctx, tx, err := txctx.OfMessages(msgs)
	if err != nil {
		return err
	}
	r := p.route(topic)
	op := r.place.Send(ctx, len(msgs))
	if err = p.publish(ctx, tx, r, op.Carry(msgs)); err != nil {
		err = fmt.Errorf("publish to %.80q: %w", topic, err)
	}
	op.End(ctx, err)
	return err
}

func (p *Publisher) publish(ctx context.Context, tx *txctx.Tx, r *route, msgs []*message.Message) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	c, size, err := p.prepare(r, msgs)
	if err != nil {
		return err
	}
	if tx != nil {
		if err := tx.Require(ctx, p.pool); err != nil {
			return err
		}
	}
	p.note(ctx, r)
	if err := p.send(ctx, tx, c, size); err != nil {
		return err
	}
	return p.result(ctx, c)
}

// prepare checks and encodes everything before the database sees any of it.
func (p *Publisher) prepare(r *route, msgs []*message.Message) (c *call, size int, err error) {
	encoder := pgmq.Encoder{Bare: p.config.DisableHeaders}
	if r.mixed {
		encoder.Topic = r.topic
	}
	c = &call{route: r, rows: make([]pgmq.Row, len(msgs))}
	for i, msg := range msgs {
		if err := wire.CheckSize(msg, p.config.MaxMessageBytes); err != nil {
			return nil, 0, err
		}
		if c.rows[i], err = encoder.Encode(msg); err != nil {
			return nil, 0, err
		}
		size += len(c.rows[i].Body) + len(c.rows[i].Headers)
		if p.config.QueuesFor != nil {
			if err := p.routeOne(c, msg, c.rows[i]); err != nil {
				return nil, 0, err
			}
		}
	}
	for _, t := range r.targets {
		c.parts = append(c.parts, part{t, c.rows})
	}
	return c, size, nil
}

// Close waits for the calls in progress and refuses later ones. It leaves the
// pool open, and may be called more than once.
func (p *Publisher) Close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.closed {
		p.closed = true
		p.calls.Close()
		p.side.Close()
	}
	return nil
}
