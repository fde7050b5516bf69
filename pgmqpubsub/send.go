package pgmqpubsub

import (
	"context"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/pgmq"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/telemetry"
	"github.com/pgmill/pgmill/internal/txctx"
)

// sendTimeout bounds a send outside a transaction, the wait for a connection included.
const sendTimeout = 30 * time.Second

// plan is the statements for some calls, merged by queue or by topic.
type plan struct {
	statements []pgmq.Statement
	written    []*target
	// With Topics, each statement has a route and returns the queues it reached.
	routes  []*route
	reached []string
}

func (p *Publisher) plan(calls ...*call) *plan {
	pl := &plan{}
	if p.config.Topics {
		rows := map[*route][]pgmq.Row{}
		for _, c := range calls {
			rows[c.route] = append(rows[c.route], c.rows...)
		}
		for r := range rows {
			pl.statements = pgmq.AppendTopic(pl.statements, r.topic, rows[r], len(r.targets) > 0)
			pl.routes = append(pl.routes, slices.Repeat([]*route{r}, len(pl.statements)-len(pl.routes))...)
		}
		pl.reached = make([]string, len(pl.routes))
		return pl
	}
	var parts []part
	for _, c := range calls {
		for _, part := range c.parts {
			parts = addRows(parts, part.target, part.rows...)
		}
	}
	for _, part := range parts {
		pl.statements = part.target.sender.Append(pl.statements, part.rows)
		pl.written = append(pl.written, part.target)
	}
	return pl
}

// targets returns the queues that the plan wrote to, once it has run.
func (p *Publisher) targets(pl *plan) []*target {
	for _, result := range pl.reached {
		for _, q := range pgmq.Reached(result) {
			pl.written = append(pl.written, p.target(q))
		}
	}
	return pl.written
}

// result is what a call returns once its plan has run.
func (p *Publisher) result(ctx context.Context, c *call) error {
	pl := c.sentBy
	for i, r := range pl.routes {
		if r != c.route || pl.reached[i] != "" {
			continue
		}
		switch p.config.Unrouted {
		case RefuseUnrouted:
			return ErrUnrouted
		case KeepUnrouted:
			r.place.SetAside(ctx, telemetry.Unrouted, len(c.rows))
			if r.warned.CompareAndSwap(false, true) {
				p.logger.Info("No queue is bound to the topic, keeping its messages as unrouted", watermill.LogFields{"topic": r.topic})
			}
		}
		break
	}
	return nil
}

func (p *Publisher) sendIn(ctx context.Context, tx *txctx.Tx, c *call) (err error) {
	pl := p.plan(c)
	for i, s := range pl.statements {
		if pl.reached != nil {
			err = tx.QueryRow(ctx, s.SQL, s.Args...).Scan(&pl.reached[i])
		} else {
			_, err = tx.Exec(ctx, s.SQL, s.Args...)
		}
		if err != nil {
			return err
		}
	}
	for _, t := range p.targets(pl) {
		t.hinter.AfterCommit(tx)
	}
	c.sentBy = pl
	return nil
}

// flush sends gathered calls in one transaction.
func (p *Publisher) flush(ctx context.Context, calls []*call) error {
	pl := p.plan(calls...)
	for _, c := range calls {
		c.sentBy = pl
	}
	return p.send(ctx, pl)
}

func (p *Publisher) send(ctx context.Context, pl *plan) error {
	bounded, cancel := context.WithTimeout(ctx, sendTimeout)
	defer cancel()
	conn, err := p.pool.Acquire(bounded)
	if err == nil {
		defer conn.Release()
		if err = pl.run(bounded, conn); err == nil {
			for _, t := range p.targets(pl) {
				t.hinter.Committed(ctx, txctx.ExecOn(conn))
			}
			return nil
		}
	}
	if ctx.Err() == nil && (conn == nil || conn.Conn().IsClosed()) {
		return failure.Outage(err)
	}
	return err
}

// run relies on a batch being one implicit transaction.
func (pl *plan) run(ctx context.Context, conn *pgxpool.Conn) error {
	if s := pl.statements[0]; len(pl.statements) == 1 && pl.reached == nil {
		_, err := conn.Exec(ctx, s.SQL, s.Args...)
		return err
	}
	b := &pgx.Batch{}
	for i, s := range pl.statements {
		if queued := b.Queue(s.SQL, s.Args...); pl.reached != nil {
			queued.QueryRow(sidepool.Into(&pl.reached[i]))
		}
	}
	return conn.SendBatch(ctx, b).Close()
}
