package transport_test

import (
	"context"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/testenv"
	tt "github.com/pgmill/pgmill/internal/transporttest"
	"github.com/pgmill/pgmill/transport"
)

func (w scene) logged() (ids []string) {
	require.NoError(w.T, w.Pool.QueryRow(w.T.Context(), `select array(select uuid from pgmill.sql_messages order by "offset")`).Scan(&ids))
	return ids
}

func TestSQLSkipsNothingWhenALaggingStandbyIsPromoted(t *testing.T) {
	w := onSQL(t)
	primary, err := testenv.StartPrivatePostgres(t.Context())
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, primary.Close()) })
	url, err := primary.CreateBareDatabase(t.Context())
	require.NoError(t, err)
	standby, err := primary.StartStandby(t.Context())
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, standby.Close()) })
	w.Pool = testenv.Connect(t, url)
	require.NoError(t, pgmill.Migrate(t.Context(), w.Pool))
	got := make(chan *message.Message, 500)
	r := w.Open(w.Service).On(w.Topic, tt.Collect(got)).Consume()
	require.NoError(t, standby.CatchUp(t.Context()))
	require.NoError(t, standby.Disconnect(t.Context()))
	require.NoError(t, r.Publisher().Publish(w.Topic, sequence(0, 200)...))
	expectNumbers(t, got, 0, 200)

	require.NoError(t, standby.TakeOver(t.Context()))

	testenv.Eventually(t, "the new primary", func() bool { return r.Publisher().Publish(w.Topic, sequence(200, 500)...) == nil })
	expectNumbers(t, got, 200, 500)
}

func TestSQLSkipsNothingWhenIdentityIsRestarted(t *testing.T) {
	w := onSQL(t)
	got := make(chan *message.Message, 15)
	r := w.Open(w.Service).On(w.Topic, tt.Collect(got)).Consume()
	for round, restart := range []string{`select`, `truncate pgmill.sql_messages restart identity`, `alter table pgmill.sql_messages alter "offset" restart`} {
		w.Exec(restart)
		require.NoError(t, r.Publisher().Publish(w.Topic, sequence(5*round, 5*round+5)...))
		expectNumbers(t, got, 5*round, 5*round+5)
	}
}

func TestSQLReplicasCopyEachMessageOnceAndLeaveABacklogInTheLog(t *testing.T) {
	w := onSQL(t)
	const total = 9000
	require.NoError(t, pgmill.Migrate(t.Context(), w.Pool, "shared"))
	w.Tune = func(c *transport.Config) { c.SQL.Schema, c.Consumer.Schema = "shared", "pgmill" }
	w.pauseQueue()
	r := w.Open(w.Service).On(w.Topic, tt.Apply("unused")).On(w.Other, tt.Apply("unused")).Consume()
	w.Open(w.Service).On(w.Topic, tt.Apply("unused")).Consume()
	w.Open(w.Service).On(w.Other, tt.Apply("unused")).Consume()

	for n := 0; n < total; n += 300 {
		require.NoError(t, r.Publisher().Publish([]string{w.Topic, w.Other}[n/300%2], sequence(n, n+300)...))
	}

	w.expectQueuedInOrder(4000)
	r.Stop()
	assert.Less(t, w.queued(), total)
}

func TestSQLDroppedTopicIsPrunedAndAReturningHandlerGoesOn(t *testing.T) {
	w := onSQL(t)
	w.Tune = func(c *transport.Config) { c.SQL.Retention, c.Consumer.RetireAfter = time.Millisecond, time.Second }
	got, billed := make(chan *message.Message, 4), make(chan *message.Message, 4)
	w.Open(w.Service).On(w.Topic, tt.Collect(got)).On(w.Other, tt.Collect(got)).Consume().Stop()
	billing := w.Open(w.Service+"-billing").On(w.Other, tt.Collect(billed)).Consume()
	require.NoError(t, billing.Publisher().Publish(w.Other, tt.Event("still wanted", "")))
	r := w.Open(w.Service).On(w.Topic, tt.Collect(got)).Consume()
	assert.Equal(t, "still wanted", tt.AwaitEntries(t, r.DeadLetters(), 1)[0].MessageID)
	testenv.Eventually(t, "the topic to be dropped", func() bool {
		return w.number(`select count(*) from pgmill.sql_positions where copy_until < 100`) == 1
	})
	r.Stop()

	require.NoError(t, billing.Publisher().Publish(w.Other, tt.Event("for billing alone", "")))
	testenv.Eventually(t, "pruning", func() bool { return len(w.logged()) == 0 })
	billing.Stop()
	w.Exec(`delete from pgmill.sql_positions where service = $1`, w.Service+"-billing")
	r = w.Open(w.Service).On(w.Topic, tt.Collect(got)).On(w.Other, tt.Collect(got))
	require.NoError(t, r.Publisher().Publish(w.Other, tt.Event("for nobody yet", "")))
	tt.AwaitEntries(t, r.Unrouted(), 1)

	r.Consume()
	assert.Equal(t, "for nobody yet", tt.Receive(t, got).UUID)
}

func TestSQLCopiesWhateverAnotherWriterPutInTheLog(t *testing.T) {
	w := onSQL(t)
	got := make(chan *message.Message, 8)
	for n, metadata := range []string{
		`null`, `[1]`, `{"a": "x\u0000y\\u0000\ud800", "b": 1}`, `{"a": 1e1000000}`, `{"_watermill_delayed_until": "2027-13-45T00:00:00Z"}`,
	} {
		w.Exec(`insert into pgmill.sql_messages (topic, uuid, metadata) values ($1, $2, $3::text::json)`, w.Topic, strconv.Itoa(n), metadata)
	}
	w.Exec(`insert into pgmill.sql_messages (topic, uuid, metadata) values ($1, 'later', '{"_watermill_delayed_until": "2999-01-01T00:00:00Z"}')`, w.Topic)
	w.Tune = func(c *transport.Config) { c.Consumer.Concurrency = 1 }
	r := w.Open(w.Service).On(w.Topic, tt.Collect(got)).Consume()
	delayed := tt.Event("also later", "")
	delayed.Metadata["_watermill_delayed_for"] = "1h"
	require.NoError(t, r.Publisher().Publish(w.Topic, delayed, tt.Event("5", "")))

	expectNumbers(t, got, 0, 2)
	assert.Equal(t, message.Metadata{"messageId": "2", "a": "x\uFFFDy\\u0000\uFFFD", "b": "1"}, tt.Receive(t, got).Metadata)
	expectNumbers(t, got, 3, 6)
	assert.Equal(t, 2, w.number(`select count(*) from pgmill.queue where vt > now() + interval '50 minutes'`))
}

func TestSQLIsNotHeldUpByAnOpenTransaction(t *testing.T) {
	w := onSQL(t)
	tx, err := w.Pool.Begin(t.Context())
	require.NoError(t, err)
	defer tx.Rollback(context.Background())
	require.NoError(t, w.Write(pgmill.WithTx(t.Context(), tx), w.Topic, tt.Event("uncommitted", "a")))
	w.Open(w.Service).On(w.Topic, tt.Apply("book"), w.Inbox.Middleware("book")).Start()

	w.Commit(w.Topic, tt.Event("later", "b"))

	w.AwaitEffects("book", "later")
}

func TestSQLPrunesOnlyWhatEverySubscriberIsDoneWith(t *testing.T) {
	w := onSQL(t)
	w.Tune = func(c *transport.Config) { c.SQL.Retention, c.Consumer.RetryDelay = time.Millisecond, time.Hour }
	failing := func(msg *message.Message) error {
		if msg.UUID == "failing" {
			return assert.AnError
		}
		return nil
	}
	w.Open(w.Service+"-billing").On(w.Other, failing).Consume().Stop()
	r := w.Open(w.Service).On(w.Topic, failing).On(w.Other, failing).Consume()

	require.NoError(t, r.Publisher().Publish("nobody.listens", tt.Event("unrouted", "")))
	require.NoError(t, r.Publisher().Publish(w.Other, tt.Event("billing is away", "")))
	require.NoError(t, r.Publisher().Publish(w.Topic, tt.Event("failing", ""), tt.Event("done", "")))

	testenv.Eventually(t, "pruning", func() bool { return len(w.logged()) == 2 })
	assert.Equal(t, []string{"unrouted", "billing is away"}, w.logged())
	assert.Equal(t, 1, w.number(`select count(*) from pgmill.queue where headers->>'messageId' = 'failing'`))
}

func TestSQLWorksBehindAPoolerAndInEveryQueryMode(t *testing.T) {
	t.Parallel()
	modes := []pgx.QueryExecMode{pgx.QueryExecModeCacheDescribe, pgx.QueryExecModeDescribeExec, pgx.QueryExecModeExec, pgx.QueryExecModeSimpleProtocol}
	for _, mode := range modes {
		t.Run(mode.String(), func(t *testing.T) {
			w := onSQL(t)
			url := w.Pool.Config().ConnString()
			if mode == pgx.QueryExecModeExec {
				bouncer, err := testenv.StartPgBouncer(t.Context(), url)
				require.NoError(t, err)
				t.Cleanup(func() { assert.NoError(t, bouncer.Close()) })
				url = bouncer.URL()
			}
			w.Pool = testenv.Connect(t, url, func(c *pgxpool.Config) { c.ConnConfig.DefaultQueryExecMode = mode })
			var mended atomic.Bool
			got := make(chan *message.Message, 1)
			r := w.Open(w.Service).On(w.Topic, func(msg *message.Message) error {
				if !mended.Load() {
					return assert.AnError
				}
				return tt.Collect(got)(msg)
			}).Consume()

			require.NoError(t, r.Publisher().Publish(w.Topic, message.NewMessage(`a"b`, []byte("\x00\xff\\'"))))
			letter := tt.AwaitEntries(t, r.DeadLetters(), 1)[0]
			mended.Store(true)
			_, err := r.DeadLetters().Resend(t.Context(), transport.Selection{Refs: []string{letter.Ref}})
			require.NoError(t, err)

			msg := tt.Receive(t, got)
			assert.Equal(t, []string{`a"b`, "\x00\xff\\'"}, []string{msg.UUID, string(msg.Payload)})
			r.Stop()
			assert.Len(t, r.Log.Errors(), 1, "nothing but the dead letter")
		})
	}
}

func TestSQLTakesOverWhatTheEarlierVersionStored(t *testing.T) {
	w := onSQL(t)
	w.Tune = func(c *transport.Config) { c.Consumer.Concurrency = 1 }
	// Offsets 2 and 4 are pending, and 6 and 7 are replays, of which one is another service's.
	w.Exec(`insert into pgmill.sql_messages (topic, uuid, metadata, payload, service)
		select $1, id, json_build_object('messageId', id, 'aggregateId', 'k'), 'x', service
		from unnest(array['done', '0', 'done', '1', 'done', 'theirs', '2', '3'], array[null, null, null, null, null, 'crm', $2, null]) as m (id, service)`,
		w.Topic, w.Service)
	w.Exec(`insert into pgmill.sql_positions values ($1, $2, 1, '{}')`, w.Topic, w.Service)
	w.Exec(`insert into pgmill.sql_services values ($1, 'old', now() + interval '1 hour')`, w.Service)
	w.Exec(`insert into pgmill.sql_dead_letters (service, "offset", uuid, payload, metadata, topic, attempts, reason)
		select $2, n, 'dead ' || n, '\x00ff', '{"note": "kept"}', $1, 10, 'reason ' || n from generate_series(1, 2) as n`, w.Topic, w.Service)
	got := make(chan *message.Message, 8)
	r := w.Open(w.Service).On(w.Topic, tt.Collect(got))
	letter := tt.AwaitEntries(t, r.DeadLetters(), 2)[1]
	assert.Equal(t, []any{"dead 2", w.Topic, "reason 2", 10, "kept", []byte{0, 0xff}},
		[]any{letter.MessageID, letter.Topic, letter.Reason, letter.Attempts, letter.Metadata["note"], letter.Payload})

	r.Consume()
	testenv.Eventually(t, "the wait for the old instance", func() bool { return len(r.Log.Errors()) > 0 })
	require.Empty(t, got)
	w.Exec(`update pgmill.sql_positions set position = 5, pending = '{4,2}';
		update pgmill.sql_services set owner = '', lease_until = '-infinity'`)

	expectNumbers(t, got, 0, 4)
	assert.Zero(t, w.number(`select count(*) from pgmill.sql_services where lease_until <= now() + interval '100 years'`), "an old instance could start again")
	r.Stop()
	r = w.Open(w.Service).On(w.Topic, tt.Collect(got)).Consume()
	require.NoError(t, r.Publisher().Publish(w.Topic, sequence(4, 5)...))
	expectNumbers(t, got, 4, 5)
}
