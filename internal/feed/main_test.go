package feed_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/pgmqpubsub"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// longLease outlasts every test, so that nothing passes because a lease ran out.
const longLease = time.Hour

func exec(t *testing.T, pool *pgxpool.Pool, sql string, args ...any) {
	t.Helper()
	_, err := pool.Exec(t.Context(), sql, args...)
	require.NoError(t, err)
}

func scalar[T any](t *testing.T, pool *pgxpool.Pool, sql string) (value T) {
	t.Helper()
	require.NoError(t, pool.QueryRow(t.Context(), sql).Scan(&value))
	return value
}

// await waits until an SQL condition holds.
func await(t *testing.T, pool *pgxpool.Pool, condition string) {
	t.Helper()
	testenv.Eventually(t, condition, func() (holds bool) {
		return pool.QueryRow(t.Context(), `select `+condition).Scan(&holds) == nil && holds
	})
}

func awaitLeft(t *testing.T, pool *pgxpool.Pool, rows int) {
	t.Helper()
	await(t, pool, fmt.Sprint(`(select count(*) from pgmq.q_orders) = `, rows))
}

// hold runs a statement in a transaction that stays open until release.
func hold(t *testing.T, pool *pgxpool.Pool, sql string) (release func()) {
	t.Helper()
	tx, err := pool.Begin(t.Context())
	require.NoError(t, err)
	release = func() { _ = tx.Rollback(context.Background()) }
	t.Cleanup(release)
	_, err = tx.Exec(t.Context(), sql)
	require.NoError(t, err)
	return release
}

func receive[T any](t *testing.T, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(time.Minute):
		require.FailNow(t, "nothing arrived")
	}
	return value
}

// send writes a message as another pgmq client would, with no hint.
func send(t *testing.T, pool *pgxpool.Pool, queue, id, key string) {
	t.Helper()
	exec(t, pool, `select pgmq.send($1::text, '{}'::jsonb, jsonb_build_object('messageId', $2::text, 'aggregateId', $3::text))`, queue, id, key)
}

// sendMany writes n messages without keys to the orders queue.
func sendMany(t *testing.T, pool *pgxpool.Pool, n int) {
	t.Helper()
	exec(t, pool, `insert into pgmq.q_orders (vt, message) select now(), '{}' from generate_series(1, $1::int)`, n)
}

// reader is a subscriber that acks every message at once, unless its id starts with "held".
type reader struct {
	t    *testing.T
	sub  *pgmqpubsub.Subscriber
	log  *testenv.Recorder
	held chan *message.Message

	running sync.WaitGroup
	mu      sync.Mutex
	seen    []string
}

func read(t *testing.T, pool *pgxpool.Pool, queues ...string) *reader {
	t.Helper()
	r := &reader{t: t, log: testenv.Logger(t), held: make(chan *message.Message, 16)}
	var err error
	r.sub, err = pgmqpubsub.NewSubscriber(pool, pgmqpubsub.SubscriberConfig{Concurrency: 4, Lease: longLease, CloseTimeout: time.Millisecond}, r.log)
	require.NoError(t, err)
	t.Cleanup(func() {
		assert.NoError(t, r.sub.Close())
		r.running.Wait()
	})
	for _, queue := range queues {
		msgs, err := r.sub.Subscribe(context.Background(), queue)
		require.NoError(t, err)
		r.running.Go(func() {
			for msg := range msgs {
				r.take(msg)
			}
		})
	}
	return r
}

func (r *reader) take(msg *message.Message) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.seen = append(r.seen, msg.UUID); strings.HasPrefix(msg.UUID, "held") {
		r.held <- msg
	} else {
		msg.Ack()
	}
}

func (r *reader) ids() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.seen)
}

func (r *reader) await(id string) {
	r.t.Helper()
	testenv.Eventually(r.t, id+" is delivered", func() bool { return slices.Contains(r.ids(), id) })
}

func (r *reader) awaitLog(text string) {
	r.t.Helper()
	testenv.Eventually(r.t, "the log says "+text, func() bool { return r.log.Has(text) })
}
