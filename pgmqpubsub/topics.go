package pgmqpubsub

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill"

	"github.com/pgmill/pgmill/internal/memo"
	"github.com/pgmill/pgmill/internal/pgmq"
	"github.com/pgmill/pgmill/internal/telemetry"
	"github.com/pgmill/pgmill/internal/txctx"
)

// Sending by topic is sending to named queues, which the publisher chooses from
// the bindings as it last read them. A guard in the same transaction makes sure
// that they still hold.

// errStale means that nothing was sent, and the queues must be chosen again.
var errStale = errors.New("the bindings have changed")

// view is one reading of the bindings.
type view struct {
	*pgmq.Routes
	// readAt is when the reading began.
	readAt time.Time
	// home is the zero Queue unless the service's own gets a copy of everything.
	home          pgmq.Queue
	expectsReader bool
	choices       memo.Map[string, *choice]
	usable        sync.Map // The queues that have been looked at.

	// caughtUp says that no message which these bindings match can still turn up
	// as unrouted.
	caughtUp atomic.Bool
	// writers were open when the view was read.
	writers []pgmq.Writer
}

// choice is the queues of one topic.
type choice struct {
	queues   []pgmq.Queue
	unrouted bool
	guard    pgmq.Guard
}

// forget has the bindings read again, unless they have been since v.
func (p *Publisher) forget(v *view) { p.view.CompareAndSwap(v, nil) }

func (p *Publisher) currentView(ctx context.Context) (v *view, err error) {
	expectsReader := p.expectsReader.Load()
	if v = p.view.Load(); v != nil && v.expectsReader == expectsReader {
		return v, nil
	}
	select {
	case p.reading <- struct{}{}:
		defer func() { <-p.reading }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if newer := p.view.Load(); newer != nil && newer != v {
		return newer, nil
	}
	readAt := time.Now()
	routes, err := pgmq.ReadRoutes(ctx, p.side)
	if err != nil {
		return nil, err
	}
	v = &view{Routes: routes, readAt: readAt, expectsReader: expectsReader}
	if p.home != (pgmq.Queue{}) && !routes.Knows(p.home) {
		if _, err := p.home.Ensure(ctx, p.side, pgmq.Writing, expectsReader && !p.config.DisableQueueCreation); err == nil {
			v.home = p.home
		} else if expectsReader || !errors.Is(err, ErrQueueMissing) {
			return nil, err
		}
	}
	v.caughtUp.Store(!routes.CanMove())
	if routes.CanMove() {
		if v.writers, err = pgmq.UnroutedWriters(ctx, p.side); err != nil {
			return nil, err
		}
	}
	p.view.Store(v)
	return v, nil
}

// catchUp sends on the unrouted messages that are bound by now, which must stay
// ahead of what is published next. It has work until the transactions that may
// not know of the bindings have ended, and returns those that have not.
func (p *Publisher) catchUp(ctx context.Context, v *view) (open []pgmq.Writer, err error) {
	if v.caughtUp.Load() {
		return nil, nil
	}
	if len(v.writers) > 0 {
		if open, err = pgmq.UnroutedWriters(ctx, p.side); err != nil {
			return nil, err
		}
		open = slices.DeleteFunc(open, func(w pgmq.Writer) bool { return !slices.Contains(v.writers, w) })
	}
	// What this role cannot move is left to the subscribers.
	if _, err := v.MoveUnrouted(ctx, p.side, nil); err != nil && !errors.Is(err, ErrUnusable) {
		p.forget(v)
		return nil, fmt.Errorf("send on the unrouted messages that come first: %w", err)
	}
	if len(open) == 0 {
		v.caughtUp.Store(true)
	}
	return open, nil
}

func (p *Publisher) choose(v *view, bound []pgmq.Queue) *choice {
	ch := &choice{queues: bound, unrouted: len(bound) == 0}
	if ch.unrouted && p.config.Unrouted == KeepUnrouted {
		ch.queues = append(ch.queues, pgmq.Unrouted)
	}
	if v.home != (pgmq.Queue{}) && !slices.Contains(bound, v.home) {
		ch.queues = append(ch.queues, v.home)
	}
	ch.guard = v.Guard(ch.queues)
	return ch
}

// chooseQueues gives a call the queues that are bound to its topic.
func (p *Publisher) chooseQueues(ctx context.Context, tx *txctx.Tx, c *call) (err error) {
	if c.view, err = p.currentView(ctx); err != nil {
		return err
	}
	v := c.view
	open, err := p.catchUp(ctx, v)
	if err != nil {
		return err
	}
	ch := v.choices.Get(c.route.topic, func() *choice { return p.choose(v, v.Match(pgmq.RoutingKey(c.route.topic))) })
	if err := p.ensureChosen(ctx, v, ch); err != nil {
		return err
	}
	if tx != nil {
		behind, err := p.ask(ctx, tx, c, ch, open)
		if err != nil {
			return err
		}
		if behind {
			ch = p.choose(v, nil)
		}
	}
	c.guard, c.unrouted, c.parts = &ch.guard, ch.unrouted, nil
	for _, q := range ch.queues {
		rows := c.rows
		if q == pgmq.Unrouted {
			rows = pgmq.AsUnrouted(rows, c.route.topic, v.home)
		}
		c.parts = append(c.parts, part{p.target(q), rows})
	}
	return nil
}

// ensureChosen never brings back a queue that was dropped, since its bindings
// went with it.
func (p *Publisher) ensureChosen(ctx context.Context, v *view, ch *choice) error {
	for _, q := range ch.queues {
		if _, known := v.usable.Load(q); known {
			continue
		}
		needed := q == pgmq.Unrouted || v.Gone(q)
		if _, err := q.Ensure(ctx, p.side, pgmq.Writing, needed && !p.config.DisableQueueCreation); err != nil {
			if !needed && errors.Is(err, ErrQueueMissing) {
				return errStale
			}
			// The queue may be unbound before the next call.
			p.forget(v)
			return err
		}
		v.usable.Store(q, true)
	}
	return nil
}

// ask runs a choice's guard in the caller's transaction. It also reports whether
// that transaction has unrouted messages of its own which are bound by now.
// Nobody can move those before it commits, so the next ones go behind them.
func (p *Publisher) ask(ctx context.Context, tx *txctx.Tx, c *call, ch *choice, open []pgmq.Writer) (behind bool, err error) {
	var exist bool
	var current *bool
	var process int64
	if err := tx.QueryRow(ctx, ch.guard.Ask.SQL, ch.guard.Ask.Args...).Scan(&exist, &current, &process); err != nil {
		return false, err
	}
	// A view that was read during this call will do, whatever has changed since.
	v, since := c.view, &c.asked
	if ch.unrouted {
		since = &c.locked
	}
	if since.IsZero() {
		*since = time.Now()
	}
	if v.readAt.After(*since) {
		current = new(true)
	} else if current == nil {
		current = new(false)
		if *current, err = v.Current(ctx, p.side); err != nil {
			return false, err
		}
	}
	if !exist || !*current {
		return false, errStale
	}
	if ch.unrouted || p.config.Unrouted != KeepUnrouted || !slices.ContainsFunc(open, func(w pgmq.Writer) bool { return w.Process == process }) {
		return false, nil
	}
	return v.WaitingIn(ctx, tx)
}

// result is what a call returns once it has been sent.
func (p *Publisher) result(ctx context.Context, c *call) error {
	switch r := c.route; {
	case !c.unrouted:
	case p.config.Unrouted == RefuseUnrouted && len(c.parts) == 0:
		return ErrUnrouted
	case p.config.Unrouted == KeepUnrouted:
		r.place.SetAside(ctx, telemetry.Unrouted, len(c.rows))
		if r.warned.CompareAndSwap(false, true) {
			p.logger.Info("No queue is bound to the topic, keeping its messages for the first that is", watermill.LogFields{"topic": r.topic})
		}
	}
	return nil
}
