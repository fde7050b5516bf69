package inboxmiddleware

import (
	"cmp"
	"context"
	"fmt"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/handlertx"
	"github.com/pgmill/pgmill/internal/pgerr"
)

// workspace is a transaction as far as running one handler goes.
type workspace interface {
	handlertx.Tx
	// Lost reports, after a failure, whether the connection has died.
	Lost(ctx context.Context) bool
}

// transaction holds a connection and the marks of one or more messages.
type transaction interface {
	workspace
	// mark begins the transaction, and returns the ids that were marked already.
	mark(ctx context.Context, c *consumer, ids []string) (repeats []string, err error)
	// Commit commits and runs the after-commit hooks.
	Commit(ctx context.Context) error
	// Close rolls back unless it has committed, and gives up the connection.
	Close(ctx context.Context)
}

const markAttempts = 10

// begin returns an open transaction that holds the marks of ids, but for repeats.
func (c *consumer) begin(ctx context.Context, ids []string) (tx transaction, repeats []string, err error) {
	for range markAttempts {
		if tx, err = c.connect(ctx); err != nil {
			if ctx.Err() == nil {
				err = failure.Outage(err)
			}
			return nil, nil, fmt.Errorf("inboxmiddleware: get a connection: %w", err)
		}
		if repeats, err = tx.mark(ctx, c, ids); err == nil {
			return tx, repeats, nil
		}
		if tx.Lost(ctx) {
			err = lostTo(ctx, err)
		}
		tx.Close(ctx)
		// Above read committed, this is what waiting for a copy that then commits
		// looks like. A new snapshot sees its mark.
		if pgerr.Code(err) != pgerrcode.SerializationFailure {
			break
		}
	}
	return nil, nil, fmt.Errorf("inboxmiddleware: write the mark: %w", err)
}

func (c *consumer) connect(ctx context.Context) (transaction, error) {
	if c.useSQL {
		conn, err := c.db.Conn(ctx)
		return &sqlTransaction{conn: conn}, err
	}
	conn, err := c.inbox.pool.Acquire(ctx)
	return &pgxTransaction{handlertx.Pgx{Conn: conn}}, err
}

type pgxTransaction struct{ handlertx.Pgx }

// A group's transaction holds every member's mark before any handler has run, so
// a COMMIT that got past the guard would lose messages. Postgres evaluates a
// held cursor when its transaction commits, and this one fails: only the inbox,
// which closes it first, can commit. It is gone too if the marks were rolled back.
const (
	sealGroupSQL   = `declare pgmill_group cursor with hold for select ('only the inbox may commit a group, at ' || clock_timestamp())::int`
	commitGroupSQL = `close pgmill_group; commit`
)

func (t *pgxTransaction) mark(ctx context.Context, c *consumer, ids []string) (repeats []string, err error) {
	b := pgx.Batch{QueuedQueries: make([]*pgx.QueuedQuery, 0, 2)}
	if len(ids) == 1 {
		b.BeginTx(pgx.TxOptions{IsoLevel: c.isolation})
		b.Queue(c.inbox.markOne, c.name, ids[0])
	} else {
		b.BeginTx(pgx.TxOptions{IsoLevel: c.isolation, CommitQuery: commitGroupSQL})
		b.Queue(c.inbox.markMany, c.name, ids)
		b.Queue(sealGroupSQL)
	}
	results := t.Begin(ctx, c.inbox.pool, &b)

	// Close returns the first error of the batch.
	_, _ = results.Exec()
	if len(ids) > 1 {
		rows, _ := results.Query()
		repeats, err = pgx.CollectRows(rows, pgx.RowTo[string])
	} else if tag, _ := results.Exec(); tag.RowsAffected() == 0 {
		repeats = ids
	}
	return repeats, cmp.Or(results.Close(), err)
}
