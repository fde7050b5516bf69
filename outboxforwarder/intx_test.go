package outboxforwarder_test

import (
	"context"
	"fmt"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/testenv"
)

// inTx runs steps in pgmill.InTx. publish writes the message with an id.
func (o *outbox) inTx(steps func(ctx context.Context, tx pgx.Tx, publish func(id string)) error) error {
	return pgmill.InTx(o.t.Context(), o.pool, func(ctx context.Context, tx pgx.Tx) error {
		return steps(ctx, tx, func(id string) { assert.NoError(o.t, publishUnder(ctx, o.publisher, topic, keyed("a", id))) })
	})
}

func (o *outbox) storedIDs() (ids []string) {
	require.NoError(o.t, o.pool.QueryRow(o.t.Context(), `select array(select headers->>'messageId' from pgmill.outbox order by id)`).Scan(&ids))
	return ids
}

func inEachMode(t *testing.T, test func(t *testing.T, o *outbox, writes *counter)) {
	t.Parallel()
	for mode := pgx.QueryExecModeCacheStatement; mode <= pgx.QueryExecModeSimpleProtocol; mode++ {
		t.Run(mode.String(), func(t *testing.T) {
			t.Parallel()
			var writes counter
			o := outboxIn(t, testenv.Pool(t, writes.watch, func(c *pgxpool.Config) {
				c.MaxConns, c.ConnConfig.DefaultQueryExecMode = 1, mode
			}), "")
			o.exec(`create table orders (id int primary key)`)
			test(t, o, &writes)
		})
	}
}

const insertOrder = `insert into orders values ($1::int)`

func TestAnOrderAndItsEventsTakeTwoRoundTrips(t *testing.T) {
	inEachMode(t, func(t *testing.T, o *outbox, writes *counter) {
		// The first time prepares statements, and some of the others notify or ping.
		const times = 20
		fewest := int64(100)
		for order := range times {
			before := writes.Load()
			require.NoError(t, o.inTx(func(ctx context.Context, tx pgx.Tx, publish func(string)) error {
				tag, err := tx.Exec(ctx, insertOrder, order)
				assert.EqualValues(t, 1, tag.RowsAffected())
				publish("placed")
				publish("priced")
				return err
			}))
			fewest = min(fewest, writes.Load()-before)
		}
		assert.Len(t, o.storedIDs(), 2*times)
		if o.pool.Config().ConnConfig.DefaultQueryExecMode != pgx.QueryExecModeDescribeExec {
			assert.LessOrEqual(t, fewest, int64(3))
		}
	})
}

func TestEveryStatementOfATransactionComesAfterItsEarlierMessages(t *testing.T) {
	inEachMode(t, func(t *testing.T, o *outbox, _ *counter) {
		const fromSQL = `select pgmill.publish('orders', '1', jsonb_build_object('messageId', $1::text))`
		require.NoError(t, o.inTx(func(ctx context.Context, tx pgx.Tx, publish func(string)) error {
			exec := func(sql string, args ...any) {
				_, err := tx.Exec(ctx, sql, args...)
				require.NoError(t, err)
			}
			publish("1")
			exec(fromSQL, "2")
			publish("3")
			require.NoError(t, tx.QueryRow(ctx, fromSQL, "4").Scan(nil))
			publish("5")
			require.NoError(t, publishUnder(ctx, o.publisher, topic, keyed("a", "6"), keyed("a", "7")))
			publish("8")
			exec(`savepoint by_hand`)
			publish("undone by hand")
			exec(`rollback to by_hand`)
			publish("9")
			require.ErrorIs(t, o.nested(ctx, "undone", errRefused), errRefused)
			publish("10")
			return o.nested(ctx, "11", nil)
		}))
		assert.Equal(t, []string{"1", "2", "3", "4", "5", "6", "7", "8", "9", "10", "11"}, o.storedIDs())
	})
}

func (o *outbox) nested(ctx context.Context, id string, result error) error {
	return pgmill.InTx(ctx, o.pool, func(ctx context.Context, _ pgx.Tx) error {
		require.NoError(o.t, publishUnder(ctx, o.publisher, topic, keyed("a", id)))
		return result
	})
}

func TestNothingCommitsIfPostgresRefusesAMessage(t *testing.T) {
	inEachMode(t, func(t *testing.T, o *outbox, _ *counter) {
		o.exec(`alter table pgmill.outbox add constraint picky check (headers->>'messageId' <> 'bad')`)
		for _, afterwards := range []string{"", `select 1`, `commit`} {
			err := o.inTx(func(ctx context.Context, tx pgx.Tx, publish func(string)) error {
				_, err := tx.Exec(ctx, insertOrder, 1)
				publish("good")
				publish("bad")
				if afterwards != "" {
					_, ignored := tx.Exec(ctx, afterwards)
					assert.Error(t, ignored)
				}
				return err
			})
			var refusal *pgconn.PgError
			require.ErrorAs(t, err, &refusal)
			assert.Equal(t, "picky", refusal.ConstraintName)
			assert.Zero(t, o.count(`select count(*) from orders`))
			assert.Empty(t, o.storedIDs())
		}
	})
}

func TestAFirstStatementThatFailsAbortsTheTransaction(t *testing.T) {
	inEachMode(t, func(t *testing.T, o *outbox, _ *counter) {
		for _, first := range []string{`insert into nowhere values ($1::int)`, `insert into orders values (1 / ($1::int - 1))`} {
			err := o.inTx(func(ctx context.Context, tx pgx.Tx, _ func(string)) error {
				_, ignored := tx.Exec(ctx, first, 1)
				assert.Error(t, ignored)
				assert.Error(t, publishUnder(ctx, o.publisher, topic, keyed("a", "a1")))
				return nil
			})
			require.ErrorIs(t, err, pgx.ErrTxCommitRollback)
			assert.Empty(t, o.storedIDs())
		}
	})
}

func TestAMessageIsStoredAsItWasPublishedOrRefused(t *testing.T) {
	o := newOutbox(t)
	var leaked context.Context
	require.NoError(t, o.inTx(func(ctx context.Context, _ pgx.Tx, publish func(string)) error {
		reused := keyed("a", "reused")
		err := publishUnder(ctx, o.publisher, topic, reused)
		clear(reused.Payload)
		var all sync.WaitGroup
		for i := range 20 {
			all.Go(func() { publish(fmt.Sprint(i)) })
		}
		all.Wait()
		leaked = ctx
		return err
	}))
	require.ErrorIs(t, publishUnder(leaked, o.publisher, topic, keyed("a", "late")), pgx.ErrTxClosed)
	assert.Len(t, o.storedIDs(), 21)
	assert.Equal(t, 1, o.count(`select count(*) from pgmill.outbox where payload = '"reused"'`))
}
