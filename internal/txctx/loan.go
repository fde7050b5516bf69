package txctx

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// Loan is the terms on which a handler gets a transaction that it must not end.
type Loan struct {
	// Refusal is the error of a try to commit or roll back.
	Refusal error
	// Proof is a statement that fails in any transaction but the lent one.
	Proof string
	// Direct sends each write at once, so that its error reaches whoever made it.
	Direct bool
}

// Lend wraps tx, which has begun on pool's database. ctx lasts as long as it does.
func Lend(ctx context.Context, tx pgx.Tx, pool *pgxpool.Pool, loan *Loan) *Tx {
	conn := tx.Conn()
	return &Tx{Pool: pool, Owned: true, Pgx: &pipelined{
		ctx: ctx, loan: loan, Tx: tx, begun: true, conn: conn, direct: loan.Direct || hidesBatches(conn),
	}}
}

// Spoiled returns why a lent transaction must not commit, if its wrapper knows.
func (t *Tx) Spoiled() error {
	p, ok := t.Pgx.(*pipelined)
	if !ok {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.err
}

// Reclaim ends a loan, and returns the deferred writes, which the lender must
// send before it commits. The borrower's handle then refuses all use.
func (t *Tx) Reclaim() (deferred []*pgx.QueuedQuery) {
	p, ok := t.Pgx.(*pipelined)
	if !ok {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	deferred, p.deferred, p.Tx, p.direct = p.deferred, nil, closed, true
	return deferred
}

// refuse records that the borrower has tried to end the transaction.
func (p *pipelined) refuse() error {
	if p.parent != nil {
		return p.parent.refuse()
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.err == nil {
		p.err = p.loan.Refusal
	}
	return p.loan.Refusal
}
