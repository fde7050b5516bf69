package transport_test

import (
	"context"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	wsql "github.com/ThreeDotsLabs/watermill-sql/v3/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/transport"
)

func sqlWorld(t *testing.T) *world {
	t.Parallel()
	return newWorld(t, transport.SQL)
}

func (w *world) logged() (ids []string) {
	require.NoError(w.t, w.pool.QueryRow(w.t.Context(), `select array(select uuid from pgmill.sql_messages order by "offset")`).Scan(&ids))
	return ids
}

func TestSQLHandlerMayOutlastTheLease(t *testing.T) {
	w := sqlWorld(t)
	const lease = 3 * time.Second
	w.tune = func(c *transport.Config) { c.SQL.Lease = lease }
	got := make(chan *message.Message, 4)
	handle := func(msg *message.Message) error {
		if got <- msg; msg.UUID == "slow" {
			select {
			case <-time.After(2 * lease):
			case <-msg.Context().Done():
			}
		}
		return msg.Context().Err()
	}
	w.open(w.service).on(w.topic, handle).consume()
	r := w.open(w.service).on(w.topic, handle).consume()

	require.NoError(t, r.Publisher().Publish(w.topic, event("slow", "k"), event("next", "k")))

	assert.Equal(t, "slow", receive(t, got).UUID)
	assert.Equal(t, "next", receive(t, got).UUID)
}

func TestSQLReplicaThatIsCutOffIsReplacedAndChangesNothing(t *testing.T) {
	w := sqlWorld(t)
	w.tune = func(c *transport.Config) { c.SQL.Lease, c.Consumer.MaxDeliveries = 2*time.Second, 1 }
	direct, proxy := w.pool, startProxy(t, w.pool.Config().ConnString())
	w.pool = testenv.Connect(t, proxy.URL())
	entered, cancelled := make(chan struct{}, 1), make(chan struct{}, 1)
	stale := w.open(w.service).on(w.topic, func(msg *message.Message) error {
		entered <- struct{}{}
		<-msg.Context().Done()
		cancelled <- struct{}{}
		return pgmill.Permanent(assert.AnError)
	}).consume()
	w.pool = direct
	r := w.open(w.service).on(w.topic, apply("book"), w.inbox.Middleware("book"))
	require.NoError(t, r.Publisher().Publish(w.topic, event("1", "k"), event("2", "k")))
	receive(t, entered)

	proxy.Cut()
	r.consume()
	receive(t, cancelled)
	w.awaitEffects("book", "1", "2")
	proxy.Resume()
	stale.stop()
	r.stop()

	var pending int
	require.NoError(t, w.pool.QueryRow(t.Context(), `select cardinality(pending) from pgmill.sql_positions where position = 2`).Scan(&pending))
	assert.Zero(t, pending)
	awaitEntries(t, r.DeadLetters(), 0)
}

func TestSQLIsNotHeldUpByAnOpenTransaction(t *testing.T) {
	w := sqlWorld(t)
	tx, err := w.pool.Begin(t.Context())
	require.NoError(t, err)
	defer tx.Rollback(context.Background())
	require.NoError(t, w.write(pgmill.WithTx(t.Context(), tx), w.topic, event("uncommitted", "a")))
	w.open(w.service).on(w.topic, apply("book"), w.inbox.Middleware("book")).start()

	w.commit(w.topic, event("later", "b"))

	w.awaitEffects("book", "later")
}

func TestSQLPrunesOnlyWhatEverySubscriberIsDoneWith(t *testing.T) {
	w := sqlWorld(t)
	w.tune = func(c *transport.Config) { c.SQL.Retention, c.Consumer.RetryDelay = time.Millisecond, time.Hour }
	failing := func(msg *message.Message) error {
		if msg.UUID == "pending" {
			return assert.AnError
		}
		return nil
	}
	w.open(w.service+"-billing").on(w.other, failing).consume().stop()
	r := w.open(w.service).on(w.topic, failing).on(w.other, failing).consume()

	require.NoError(t, r.Publisher().Publish("nobody.listens", event("unrouted", "")))
	require.NoError(t, r.Publisher().Publish(w.other, event("billing is away", "")))
	require.NoError(t, r.Publisher().Publish(w.topic, event("pending", ""), event("done", "")))

	testenv.Eventually(t, "pruning", func() bool { return len(w.logged()) < 4 })
	assert.Equal(t, []string{"unrouted", "billing is away", "pending"}, w.logged())
}

func TestSQLWorksBehindAPoolerAndInEveryQueryMode(t *testing.T) {
	t.Parallel()
	modes := []pgx.QueryExecMode{pgx.QueryExecModeCacheDescribe, pgx.QueryExecModeDescribeExec, pgx.QueryExecModeExec, pgx.QueryExecModeSimpleProtocol}
	for _, mode := range modes {
		t.Run(mode.String(), func(t *testing.T) {
			w := sqlWorld(t)
			url := w.pool.Config().ConnString()
			if mode == pgx.QueryExecModeExec {
				bouncer, err := testenv.StartPgBouncer(t.Context(), url)
				require.NoError(t, err)
				t.Cleanup(func() { assert.NoError(t, bouncer.Close()) })
				url = bouncer.URL()
			}
			w.pool = testenv.Connect(t, url, func(c *pgxpool.Config) { c.ConnConfig.DefaultQueryExecMode = mode })
			var mended atomic.Bool
			got := make(chan *message.Message, 1)
			r := w.open(w.service).on(w.topic, func(msg *message.Message) error {
				if !mended.Load() {
					return assert.AnError
				}
				return collect(got)(msg)
			}).consume()

			require.NoError(t, r.Publisher().Publish(w.topic, message.NewMessage(`a"b`, []byte("\x00\xff\\'"))))
			letter := awaitEntries(t, r.DeadLetters(), 1)[0]
			mended.Store(true)
			_, err := r.DeadLetters().Resend(t.Context(), transport.Selection{Refs: []string{letter.Ref}})
			require.NoError(t, err)

			msg := receive(t, got)
			assert.Equal(t, []string{`a"b`, "\x00\xff\\'"}, []string{msg.UUID, string(msg.Payload)})
			r.stop()
			assert.Len(t, r.log.Errors(), 1, "nothing but the dead letter")
		})
	}
}

func TestSQLLogIsReadableByWatermillSQL(t *testing.T) {
	w := sqlWorld(t)
	require.NoError(t, w.open(w.service).Publisher().Publish(w.topic, event("1", "k")))
	db := stdlib.OpenDBFromPool(w.pool)
	defer db.Close()
	offsets := wsql.DefaultPostgreSQLOffsetsAdapter{}
	_, err := db.Exec(offsets.SchemaInitializingQueries("log")[0].Query)
	require.NoError(t, err)
	stock, err := wsql.NewSubscriber(db, wsql.SubscriberConfig{
		SchemaAdapter:  wsql.DefaultPostgreSQLSchema{GenerateMessagesTableName: func(string) string { return "pgmill.sql_messages" }},
		OffsetsAdapter: offsets, PollInterval: 50 * time.Millisecond,
	}, nil)
	require.NoError(t, err)
	defer stock.Close()

	messages, err := stock.Subscribe(t.Context(), "log")
	require.NoError(t, err)

	msg := receive(t, messages)
	msg.Ack()
	assert.Equal(t, []string{"1", "k", `{}`}, []string{msg.UUID, msg.Metadata["aggregateId"], string(msg.Payload)})
}

func TestSQLSuccessorTakesUpWhatWasPending(t *testing.T) {
	w := sqlWorld(t)
	w.tune = func(c *transport.Config) { c.Consumer.RetryDelay = time.Hour }
	got := make(chan *message.Message, 4000)
	first := w.open(w.service).on(w.topic, func(msg *message.Message) error {
		if msg.Metadata["aggregateId"] == "failing" {
			return assert.AnError
		}
		return collect(got)(msg)
	}).consume()
	var backlog []*message.Message
	for n := range 3000 {
		backlog = append(backlog, event(strconv.Itoa(n), "failing"))
	}
	backlog[1500].Payload = make([]byte, 9<<20) // More than one read takes.
	require.NoError(t, first.Publisher().Publish(w.topic, append(backlog, event("done", "other"))...))
	receive(t, got)
	first.stop()
	// An operator deletes the message that fails, and more than one read's worth behind it.
	_, err := w.pool.Exec(t.Context(), `delete from pgmill.sql_messages where "offset" <= 1200`)
	require.NoError(t, err)

	second := w.open(w.service).on(w.topic, collect(got)).consume()
	require.NoError(t, second.Publisher().Publish(w.topic, event("3000", "failing")))

	for n := 1200; n <= 3000; n++ {
		require.Equal(t, strconv.Itoa(n), receive(t, got).UUID)
	}
	second.stop()
	var pending int
	require.NoError(t, w.pool.QueryRow(t.Context(), `select cardinality(pending) from pgmill.sql_positions`).Scan(&pending))
	assert.Zero(t, pending)
}
