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
	if conn := p.conn.PgConn(); p.direct || p.size+size > maxDeferred || conn.IsClosed() || conn.IsBusy() || p.begun && conn.TxStatus() != inTransaction {
		return false
	}
	p.deferred, p.size = append(p.deferred, &pgx.QueuedQuery{SQL: query, Arguments: args()}), p.size+size
	return true
}

// Postgres's transaction statuses.
const idle, inTransaction = 'I', 'T'

// pipelined is the pgx.Tx of the transactions that pgmill commits: those of Run,
// and those lent to handlers. It saves two round trips, which are half of a short
// transaction: BEGIN goes with a first Exec, and deferred writes go with COMMIT.
// Every statement still sees all that came before it.
type pipelined struct {
	ctx     context.Context // Of the transaction. One statement's deadline must not fail another.
	pool    *pgxpool.Pool
	options pgx.TxOptions
	loan    *Loan      // Nil in Run.
	parent  *pipelined // The transaction in which this is a savepoint, if any.

	mu sync.Mutex // Guards the fields below.
	// Tx refuses all use before the beginning and after the end. It is embedded
	// because pgx may add methods to the interface.
	pgx.Tx
	begun    bool
	pooled   *pgxpool.Conn // Nil if lent.
	conn     *pgx.Conn
	deferred []*pgx.QueuedQuery
	size     int
	direct   bool  // Nothing may wait or be batched, as when the connection can be reached past this wrapper.
	err      error // Why the transaction was closed early: BEGIN or a deferred write failed, or its borrower ended it.
}

// closed is a transaction that refuses all use.
var closed = func() pgx.Tx {
	b := &pgx.Batch{}
	b.BeginTx(pgx.TxOptions{})
	return pgx.FailedBatchResults(b, pgx.ErrTxClosed).Tx()
}()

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
	if !p.begun {
		b.BeginTx(p.options)
	}
	b.QueuedQueries = append(append(b.QueuedQueries, p.deferred...), more...)
	p.deferred, p.size = nil, 0
	results := p.conn.SendBatch(ctx, b)
	if !p.begun {
		p.Tx, p.begun = results.Tx(), true
	}
	return results.Close()
}

// ready returns the transaction, with nothing waiting.
func (p *pipelined) ready(direct bool) pgx.Tx {
	if p.parent != nil && p.parent.ready(true) == closed {
		return closed
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	var err error
	switch {
	case p.loan != nil && p.Tx != closed && p.conn.PgConn().TxStatus() == idle:
		// It was ended in SQL. pgx would carry on, and each statement would commit by itself.
		err = p.loan.Refusal
	case len(p.deferred) > 0:
		err = p.send(p.ctx)
	case !p.begun:
		var tx pgx.Tx
		if tx, err = p.conn.BeginTx(p.ctx, p.options); err == nil {
			p.Tx, p.begun = tx, true
		}
	}
	if err != nil {
		p.err = err
		_ = p.end(p.ctx)
		// Conn has no way to fail, and a statement on it would commit by itself.
		_ = p.conn.Close(p.ctx)
	}
	p.direct = p.direct || direct
	return p.Tx
}

// end rolls back whatever is open, and leaves a transaction that refuses all use.
func (p *pipelined) end(ctx context.Context) (err error) {
	if p.begun && p.conn.PgConn().TxStatus() != idle {
		err = p.Tx.Rollback(ctx)
	}
	p.Tx, p.begun, p.deferred, p.direct = closed, true, nil, true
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
	if p.loan == nil && len(args) > 0 && !strings.Contains(sql, ";") && !slices.ContainsFunc(args, isMode) {
		first := &pgx.QueuedQuery{SQL: sql, Arguments: args}
		first.Exec(func(result pgconn.CommandTag) error {
			tag = result
			return nil
		})
		if sent, err := p.beginWith(ctx, first); sent {
			return tag, err
		}
	}
	tag, err = p.ready(false).Exec(ctx, sql, args...)
	if p.loan != nil && err == nil && tag.String() == "ROLLBACK" {
		// That is also the tag of a rollback to a savepoint, which is allowed.
		if _, gone := p.ready(false).Exec(ctx, p.loan.Proof); gone != nil {
			return tag, p.refuse()
		}
	}
	return tag, err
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
	if p.begun || len(p.deferred) > 0 || p.direct {
		return false, nil
	}
	err = p.send(ctx, first)
	switch {
	case err == nil:
	case !p.conn.IsClosed() && p.conn.PgConn().TxStatus() == idle:
		p.Tx, p.begun = closed, false
		return false, nil
	case p.conn.IsClosed() && ctx.Err() == nil && errors.As(err, new(pgx.ErrPreprocessingBatch)):
		// pgx drops the connection of a batch whose arguments it cannot encode,
		// where a plain transaction would carry on.
		p.Tx, p.begun = closed, false
		p.pooled.Release()
		if p.err = p.acquire(); p.err == nil {
			return false, nil
		}
		_ = p.end(ctx)
	}
	return true, err
}

func (p *pipelined) Commit(ctx context.Context) error {
	switch {
	case p.parent != nil:
		return p.ready(false).Commit(ctx)
	case p.loan != nil:
		return p.refuse()
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.direct = true
	if p.begun && len(p.deferred) == 0 {
		return p.Tx.Commit(ctx)
	}
	err := p.send(ctx, &pgx.QueuedQuery{SQL: "commit"})
	_ = p.end(ctx) // A failed rollback closes the connection.
	return err
}

func (p *pipelined) Rollback(ctx context.Context) error {
	switch {
	case p.parent != nil:
		return p.ready(false).Rollback(ctx)
	case p.loan != nil:
		return p.refuse()
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.begun {
		return p.end(ctx)
	}
	p.deferred, p.direct = nil, true
	return p.Tx.Rollback(ctx)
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

func (p *pipelined) Begin(ctx context.Context) (pgx.Tx, error) {
	savepoint, err := p.ready(true).Begin(ctx)
	if err != nil || p.loan == nil {
		return savepoint, err
	}
	return &pipelined{ctx: p.ctx, loan: p.loan, parent: p, Tx: savepoint, begun: true, conn: p.conn, direct: true}, nil
}

func (p *pipelined) LargeObjects() pgx.LargeObjects { return p.ready(true).LargeObjects() }

func (p *pipelined) Conn() *pgx.Conn {
	p.ready(true)
	return p.conn
}
