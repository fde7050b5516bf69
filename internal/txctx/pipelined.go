package txctx

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

// maxDeferred bounds the bytes of deferred writes. Beside more, a round trip is nothing.
const maxDeferred = 64 << 10

// Defer offers a write of about size bytes whose result is not needed, and
// reports whether it was taken. It is then sent before anything else that the
// transaction does, or with its commit. args is called only if it was, and must
// return values that do not change.
func (t *Tx) Defer(size int, query string, args func() []any) bool {
	p, ok := t.Pgx.(*pipelined)
	if !ok {
		return false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	// In any other state the write fails, and should say so at once.
	if conn := p.conn.PgConn(); p.direct || p.size+size > maxDeferred || conn.IsClosed() || conn.IsBusy() || p.tx != nil && conn.TxStatus() != inTransaction {
		return false
	}
	p.deferred, p.size = append(p.deferred, &pgx.QueuedQuery{SQL: query, Arguments: args()}), p.size+size
	return true
}

// Postgres's transaction statuses.
const idle, inTransaction = 'I', 'T'

// pipelined is the pgx.Tx of Run. It saves two round trips, which are half of a
// short transaction: BEGIN goes with a first Exec, and deferred writes go with
// COMMIT. Every statement still sees all that came before it.
type pipelined struct {
	ctx     context.Context // Of Run. One statement's deadline must not fail another.
	pool    *pgxpool.Pool
	options pgx.TxOptions

	mu       sync.Mutex // Guards the fields below.
	pooled   *pgxpool.Conn
	conn     *pgx.Conn // Of pooled.
	tx       pgx.Tx    // Nil until begun.
	deferred []*pgx.QueuedQuery
	size     int
	direct   bool  // Nothing may wait or be batched, as when the connection can be reached past this wrapper.
	err      error // Of a BEGIN or a deferred write. It has closed the transaction.
}

// acquire takes a connection, on which nothing has begun.
func (p *pipelined) acquire() error {
	pooled, err := p.pool.Acquire(p.ctx)
	if err == nil {
		p.pooled, p.conn, p.direct = pooled, pooled.Conn(), hidesBatches(pooled.Conn())
	}
	return err
}

// hidesBatches reports whether conn has a tracer that would miss a batch.
func hidesBatches(conn *pgx.Conn) bool {
	const key = "pgmill.hidesBatches" // Config makes a deep copy.
	hides, known := conn.PgConn().CustomData()[key].(bool)
	if !known {
		tracer := conn.Config().Tracer
		_, sees := tracer.(pgx.BatchTracer)
		hides = tracer != nil && !sees
		conn.PgConn().CustomData()[key] = hides
	}
	return hides
}

// send sends whatever waits and then more, in one round trip.
func (p *pipelined) send(ctx context.Context, more ...*pgx.QueuedQuery) error {
	b := &pgx.Batch{}
	if p.tx == nil {
		b.BeginTx(p.options)
	}
	b.QueuedQueries = append(append(b.QueuedQueries, p.deferred...), more...)
	p.deferred, p.size = nil, 0
	results := p.conn.SendBatch(ctx, b)
	if p.tx == nil {
		p.tx = results.Tx()
	}
	return results.Close()
}

// ready returns the transaction, with nothing waiting.
func (p *pipelined) ready(direct bool) pgx.Tx {
	p.mu.Lock()
	defer p.mu.Unlock()
	var err error
	if len(p.deferred) > 0 {
		err = p.send(p.ctx)
	} else if p.tx == nil {
		p.tx, err = p.conn.BeginTx(p.ctx, p.options)
	}
	if err != nil {
		p.err = err
		_ = p.end(p.ctx)
		// Conn has no way to fail, and a statement on it would commit by itself.
		_ = p.conn.Close(p.ctx)
	}
	p.direct = p.direct || direct
	return p.tx
}

// end rolls back whatever is open, and leaves a transaction that refuses all use.
func (p *pipelined) end(ctx context.Context) (err error) {
	if p.tx != nil && p.conn.PgConn().TxStatus() != idle {
		err = p.tx.Rollback(ctx)
	}
	b := &pgx.Batch{}
	b.BeginTx(p.options)
	p.tx, p.deferred, p.direct = pgx.FailedBatchResults(b, pgx.ErrTxClosed).Tx(), nil, true
	return err
}

// explain puts the cause in front of an error that only says the transaction is closed.
func (p *pipelined) explain(err error) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.err != nil && err != nil {
		return fmt.Errorf("%w (and then: %w)", p.err, err)
	}
	return err
}

func (p *pipelined) Exec(ctx context.Context, sql string, args ...any) (tag pgconn.CommandTag, err error) {
	// A batch takes neither a script nor options.
	if len(args) > 0 && !strings.Contains(sql, ";") && !slices.ContainsFunc(args, isMode) {
		first := &pgx.QueuedQuery{SQL: sql, Arguments: args}
		first.Exec(func(result pgconn.CommandTag) error {
			tag = result
			return nil
		})
		if sent, err := p.beginWith(ctx, first); sent {
			return tag, err
		}
	}
	return p.ready(false).Exec(ctx, sql, args...)
}

func isMode(arg any) bool {
	_, is := arg.(pgx.QueryExecMode)
	return is
}

// beginWith sends BEGIN and first together, if nothing has come before. It reports
// false if neither has run, as when first cannot be prepared.
func (p *pipelined) beginWith(ctx context.Context, first *pgx.QueuedQuery) (sent bool, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.tx != nil || len(p.deferred) > 0 || p.direct {
		return false, nil
	}
	err = p.send(ctx, first)
	switch {
	case err == nil:
	case !p.conn.IsClosed() && p.conn.PgConn().TxStatus() == idle:
		p.tx = nil
		return false, nil
	case p.conn.IsClosed() && ctx.Err() == nil && errors.As(err, new(pgx.ErrPreprocessingBatch)):
		// pgx drops the connection of a batch whose arguments it cannot encode,
		// where a plain transaction would carry on.
		p.tx = nil
		p.pooled.Release()
		if p.err = p.acquire(); p.err == nil {
			return false, nil
		}
		_ = p.end(ctx)
	}
	return true, err
}

func (p *pipelined) Commit(ctx context.Context) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.direct = true
	if p.tx != nil && len(p.deferred) == 0 {
		return p.tx.Commit(ctx)
	}
	err := p.send(ctx, &pgx.QueuedQuery{SQL: "commit"})
	_ = p.end(ctx) // A failed rollback closes the connection.
	return err
}

func (p *pipelined) Rollback(ctx context.Context) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.tx == nil {
		return p.end(ctx)
	}
	p.deferred, p.direct = nil, true
	return p.tx.Rollback(ctx)
}

func (p *pipelined) Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error) {
	return p.ready(false).Query(ctx, sql, args...)
}

func (p *pipelined) QueryRow(ctx context.Context, sql string, args ...any) pgx.Row {
	return p.ready(false).QueryRow(ctx, sql, args...)
}

func (p *pipelined) SendBatch(ctx context.Context, b *pgx.Batch) pgx.BatchResults {
	return p.ready(false).SendBatch(ctx, b)
}

func (p *pipelined) CopyFrom(ctx context.Context, table pgx.Identifier, columns []string, rows pgx.CopyFromSource) (int64, error) {
	return p.ready(false).CopyFrom(ctx, table, columns, rows)
}

func (p *pipelined) Prepare(ctx context.Context, name, sql string) (*pgconn.StatementDescription, error) {
	return p.ready(false).Prepare(ctx, name, sql)
}

func (p *pipelined) Begin(ctx context.Context) (pgx.Tx, error) { return p.ready(true).Begin(ctx) }

func (p *pipelined) LargeObjects() pgx.LargeObjects { return p.ready(true).LargeObjects() }

func (p *pipelined) Conn() *pgx.Conn {
	p.ready(true)
	return p.conn
}
