package inboxmiddleware

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgmill/pgmill/internal/gather"
	"github.com/pgmill/pgmill/internal/txctx"
)

// pipeline runs a group's handlers side by side and sends their statements
// together, which saves each a round trip.
//
// If every handler makes at most one Exec, the outcome is that of running them
// in turn. If one does more, they may have interleaved, and row locks do not
// keep the users of one transaction apart. Such a run is never committed.
type pipeline struct {
	gather.Gatherer[*statement]
	tx pgx.Tx
	// conn is held to send a batch, and by a handler from when it does more than
	// one Exec until it returns.
	conn sync.Mutex

	// interleaved records that a handler did more, and failed that a batch failed.
	interleaved, failed atomic.Bool
}

type statement struct {
	ctx  context.Context
	sql  string
	args []any
	tag  pgconn.CommandTag
}

var errNeighbour = errors.New("inboxmiddleware: another message of the group failed; this one will run again")

// pipelined runs the handlers, and reports whether tx may commit.
func (g *groups) pipelined(calls []*call, tx transaction) bool {
	shared := tx.Shared()
	p := &pipeline{tx: shared.Pgx}
	p.Lanes, p.MaxWeight, p.Flush = 1, len(calls), p.send

	seats := make([]seat, len(calls))
	var handlers sync.WaitGroup
	var succeeded atomic.Int64
	for i, c := range calls {
		s := &seats[i]
		s.pipeline, s.inContext = p, txctx.Tx{Pgx: s, Pool: shared.Pool, Owned: true}
		handlers.Go(func() {
			defer s.leave()
			if c.Item.whileWaiting(func() error { return g.consumer.run(&c.Item.job, s) }) == nil {
				succeeded.Add(1)
			}
		})
	}
	handlers.Wait()
	p.Close()

	if p.interleaved.Load() {
		g.inTurnOnly.Store(true)
		return false
	}
	shared.AfterCommit(nil, func(ctx context.Context, exec txctx.Exec) {
		for i := range seats {
			seats[i].inContext.Committed(ctx, exec)
		}
	})
	return succeeded.Load() == int64(len(calls)) && !p.failed.Load() && tx.Usable() == nil
}

func (p *pipeline) send(_ context.Context, calls []*gather.Call[*statement]) {
	// Any handler's context ends the batch, as it would end its own statement.
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	b := pgx.Batch{QueuedQueries: make([]*pgx.QueuedQuery, 0, len(calls))}
	for _, c := range calls {
		defer context.AfterFunc(c.Item.ctx, cancel)()
		b.Queue(c.Item.sql, c.Item.args...)
		c.Err = errNeighbour
	}

	p.conn.Lock()
	defer p.conn.Unlock()
	if p.failed.Load() {
		return
	}
	results := p.tx.SendBatch(ctx, &b)
	var err error
	for i := 0; i < len(calls) && err == nil; i++ {
		calls[i].Item.tag, err = results.Exec()
		calls[i].Err = err
	}
	if cmp.Or(err, results.Close()) != nil {
		p.failed.Store(true)
	}
}

// seat is one handler's view of a pipelined transaction.
type seat struct {
	pipeline        *pipeline
	inContext       txctx.Tx
	used, holdsConn bool
}

func (s *seat) Shared() *txctx.Tx { return &s.inContext }

// A failure is judged when the group runs again in turn.
func (s *seat) Usable() error             { return nil }
func (s *seat) Lost(context.Context) bool { return false }

// direct lets a handler that does more than one Exec run to its end undisturbed.
func (s *seat) direct() pgx.Tx {
	if !s.holdsConn {
		s.pipeline.interleaved.Store(true)
		s.pipeline.conn.Lock()
		s.used, s.holdsConn = true, true
	}
	return s.pipeline.tx
}

func (s *seat) leave() {
	if s.holdsConn {
		s.pipeline.conn.Unlock()
	}
}

func (s *seat) Exec(ctx context.Context, sql string, args ...any) (pgconn.CommandTag, error) {
	if s.used || !batchable(args) {
		return s.direct().Exec(ctx, sql, args...)
	}
	s.used = true
	st := &statement{ctx: ctx, sql: sql, args: args}
	err := s.pipeline.Do(context.Background(), st, 1)
	return st.tag, err
}

// batchable reports whether a batch treats a statement as Exec would. One
// without arguments may be a whole script, and a batch has one query mode.
func batchable(args []any) bool {
	if len(args) == 0 {
		return false
	}
	_, ownMode := args[0].(pgx.QueryExecMode)
	return !ownMode
}

func (s *seat) Begin(ctx context.Context) (pgx.Tx, error) { return s.direct().Begin(ctx) }
func (s *seat) Commit(ctx context.Context) error          { return s.direct().Commit(ctx) }
func (s *seat) Rollback(ctx context.Context) error        { return s.direct().Rollback(ctx) }
func (s *seat) LargeObjects() pgx.LargeObjects            { return s.direct().LargeObjects() }
func (s *seat) Conn() *pgx.Conn                           { return s.direct().Conn() }

func (s *seat) Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error) {
	return s.direct().Query(ctx, sql, args...)
}

func (s *seat) QueryRow(ctx context.Context, sql string, args ...any) pgx.Row {
	return s.direct().QueryRow(ctx, sql, args...)
}

func (s *seat) SendBatch(ctx context.Context, b *pgx.Batch) pgx.BatchResults {
	return s.direct().SendBatch(ctx, b)
}

func (s *seat) Prepare(ctx context.Context, name, sql string) (*pgconn.StatementDescription, error) {
	return s.direct().Prepare(ctx, name, sql)
}

func (s *seat) CopyFrom(ctx context.Context, table pgx.Identifier, columns []string, rows pgx.CopyFromSource) (int64, error) {
	return s.direct().CopyFrom(ctx, table, columns, rows)
}
