package intake

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/pgmq"
	"github.com/pgmill/pgmill/internal/queue"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var defaultSchema, _ = schema.Parse("")

func migrated(t *testing.T) *pgxpool.Pool {
	t.Parallel()
	pool := testenv.Pool(t)
	require.NoError(t, defaultSchema.Migrate(t.Context(), pool))
	return pool
}

// replicaOn returns the intake of one replica.
func replicaOn(t *testing.T, pool *pgxpool.Pool) *Intake {
	w := queue.NewWriter(pool, defaultSchema, "billing")
	t.Cleanup(w.Close)
	return &Intake{DB: w.DB, Schema: defaultSchema, Service: "billing", Queue: Plain(w), Lease: 3 * time.Second, Logger: testenv.Logger(t)}
}

func connected() error { return nil }

// batch has a message for each letter. A capital one is delivered for the first time.
func batch(ids string) (deliveries []Delivery) {
	for id := range strings.SplitSeq(ids, "") {
		lower := strings.ToLower(id)
		deliveries = append(deliveries, Delivery{Topic: "orders", Message: message.NewMessage(lower, []byte(`{}`)), Again: id == lower})
	}
	return deliveries
}

func idsIn(t *testing.T, pool *pgxpool.Pool, table string) (ids string) {
	require.NoError(t, pool.QueryRow(t.Context(), `select coalesce(string_agg(headers->>'messageId', '' order by msg_id), '') from `+table).Scan(&ids))
	return ids
}

func TestSuccessorSkipsWhatWasStoredButNeverAcked(t *testing.T) {
	pool := migrated(t)
	crashed := replicaOn(t, pool).Stream("q", connected)
	require.NoError(t, crashed.Store(t.Context(), batch("AB")))
	require.NoError(t, crashed.Store(t.Context(), batch("CD")))

	successor := replicaOn(t, pool).Stream("q", connected)
	require.NoError(t, successor.Store(t.Context(), batch("bc")))
	require.NoError(t, successor.Store(t.Context(), batch("deF")))
	assert.Equal(t, "abcdef", idsIn(t, pool, "pgmill.queue"))

	require.NoError(t, replicaOn(t, pool).Stream("q", connected).Store(t.Context(), batch("F")))
	assert.Equal(t, "abcdeff", idsIn(t, pool, "pgmill.queue"), "a message that is sent again on purpose is no redelivery")
}

func TestFrozenReplicaStoresNothingLate(t *testing.T) {
	t.Parallel()
	for name, before := range map[string]string{"frozen in its turn": "A", "frozen before its turn": ""} {
		t.Run(name, func(t *testing.T) {
			pool := migrated(t)
			ctx, lose := context.WithCancelCause(t.Context())
			replaced, errGone := false, errors.New("the channel is closed")
			frozen := replicaOn(t, pool).Stream("q", func() error {
				if replaced {
					lose(errGone)
				}
				return context.Cause(ctx)
			})
			require.NoError(t, frozen.Store(ctx, batch(before)))
			replaced = true
			successor := replicaOn(t, pool).Stream("q", connected)
			require.NoError(t, successor.Store(t.Context(), batch("abcD")))

			require.ErrorIs(t, frozen.Store(ctx, batch("BC")), errGone)

			require.NoError(t, successor.Store(t.Context(), batch("E")))
			assert.Equal(t, "abcde", idsIn(t, pool, "pgmill.queue"))
		})
	}
}

func TestCommitWhoseAnswerIsLostIsNotRepeated(t *testing.T) {
	pool := migrated(t)
	proxy, err := testenv.StartProxy(pool.Config().ConnString())
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, proxy.Close()) })
	in := replicaOn(t, testenv.Connect(t, proxy.URL()+"&default_query_exec_mode=exec"))
	log := testenv.Logger(t)
	in.Logger = log
	stream := in.Stream("q", connected)
	require.NoError(t, stream.Store(t.Context(), batch("A")))

	proxy.CutAtCommit()
	require.NoError(t, stream.Store(t.Context(), batch("BC")))

	assert.NotEmpty(t, log.Errors(), "the connection was never cut")
	assert.Equal(t, "abc", idsIn(t, pool, "pgmill.queue"))
}

func TestRefusedMessageIsADeadLetterAndTheRestGoOn(t *testing.T) {
	t.Parallel()
	for table, archive := range map[string]string{"pgmill.queue": "pgmill.queue_archive", "pgmq.q_billing": "pgmq.a_billing"} {
		t.Run(table, func(t *testing.T) {
			pool := migrated(t)
			_, err := pool.Exec(t.Context(), `select pgmq.create('billing');
				alter table `+table+` add check (headers->>'messageId' not in ('b', 'd'));
				alter table `+archive+` add check (headers->>'messageId' <> 'd')`)
			require.NoError(t, err)
			in := replicaOn(t, pool)
			if table != "pgmill.queue" {
				q, err := pgmq.ParseQueue("queue", "billing")
				require.NoError(t, err)
				in.Queue = PGMQ(pool, in.DB, q, "aggregateId")
			}
			require.NoError(t, in.Queue.AwaitRoom(t.Context()))
			messages := batch("ABCDE")
			messages[2].Message.Metadata = message.Metadata{"_watermill_delayed_for": "soon", "bytes": "\x00\xff"}

			require.NoError(t, in.Stream("q", connected).Store(t.Context(), messages))

			assert.Equal(t, "ace", idsIn(t, pool, table))
			var letters int
			require.NoError(t, pool.QueryRow(t.Context(), `select count(*) from `+archive+` where headers->>'pgmill-reason' like '%check constraint%'`).Scan(&letters))
			assert.Equal(t, 2, letters)
		})
	}
}

func TestMissingTableMakesNoDeadLetters(t *testing.T) {
	pool := migrated(t)
	_, err := pool.Exec(t.Context(), `alter table pgmill.queue rename to away`)
	require.NoError(t, err)
	in, log, stored := replicaOn(t, pool), testenv.Logger(t), make(chan error)
	in.Logger = log
	go func() { stored <- in.Stream("q", connected).Store(t.Context(), batch("AB")) }()
	testenv.Eventually(t, "a failure", func() bool { return len(log.Errors()) > 0 })

	_, err = pool.Exec(t.Context(), `alter table pgmill.away rename to queue`)
	require.NoError(t, err)

	require.NoError(t, <-stored)
	assert.Equal(t, "ab", idsIn(t, pool, "pgmill.queue"))
}
