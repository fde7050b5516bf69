package transport_test

import (
	"context"
	"strconv"
	"strings"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/testenv"
	tt "github.com/pgmill/pgmill/internal/transporttest"
	"github.com/pgmill/pgmill/transport"
)

// scene is a world with this package's own helpers.
type scene struct{ *tt.World }

func newScene(t *testing.T, name string) scene {
	w := scene{tt.NewWorld(t, subject(name))}
	if name == transport.AMQP {
		w.cleanUpBroker()
	}
	return w
}

func onAMQP(t *testing.T) scene {
	t.Parallel()
	return newScene(t, transport.AMQP)
}

func startProxy(t *testing.T, url string) *testenv.Proxy {
	proxy, err := testenv.StartProxy(url)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, proxy.Close()) })
	return proxy
}

// sequence returns the events from and up to a number, all of one key.
func sequence(from, to int) (messages []*message.Message) {
	for n := from; n < to; n++ {
		messages = append(messages, tt.Event(strconv.Itoa(n), "k"))
	}
	return messages
}

// expectNumbers expects the events from and up to a number, in order.
func expectNumbers(t *testing.T, got <-chan *message.Message, from, to int) {
	t.Helper()
	for n := from; n < to; n++ {
		require.Equal(t, strconv.Itoa(n), tt.Receive(t, got).UUID)
	}
}

func (w scene) number(query string, args ...any) (n int) {
	w.T.Helper()
	require.NoError(w.T, w.Pool.QueryRow(w.T.Context(), query, args...).Scan(&n))
	return n
}

func (w scene) queued() int { return w.number(`select count(*) from pgmill.queue`) }

func (w scene) awaitQueued(least int) {
	w.T.Helper()
	testenv.Eventually(w.T, strconv.Itoa(least)+" queued messages", func() bool { return w.queued() >= least })
}

func (w scene) pauseQueue() {
	w.Exec(`insert into pgmill.pauses (kind, name) values ('queue', $1)`, w.Service)
}

// expectQueuedInOrder expects the queue to hold the numbers below total, once each and in order.
func (w scene) expectQueuedInOrder(total int) {
	w.T.Helper()
	w.awaitQueued(total)
	assert.Zero(w.T, w.number(`select count(*) from (
		select headers->>'messageId' as id, row_number() over (order by msg_id) - 1 as place from pgmill.queue) as q where id <> place::text`))
}

func onSQL(t *testing.T) scene {
	t.Parallel()
	return newScene(t, transport.SQL)
}

func TestStoringGoesOnAfterAReadOnlySpell(t *testing.T) {
	t.Parallel()
	for _, name := range []string{transport.AMQP, transport.SQL} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newScene(t, name)
			got := make(chan *message.Message, 2)
			r := w.Open(w.Service).On(w.Topic, tt.Collect(got)).Consume()
			operator, err := pgx.Connect(t.Context(), w.URL)
			require.NoError(t, err)
			defer operator.Close(context.Background())
			alter := `alter database ` + pgx.Identifier{operator.Config().Database}.Sanitize()
			for _, statement := range []string{
				alter + ` set default_transaction_read_only = on`,
				`select pg_terminate_backend(pid, 10000) from pg_stat_activity where datname = current_database() and pid <> pg_backend_pid()`,
			} {
				_, err = operator.Exec(t.Context(), statement)
				require.NoError(t, err)
			}
			testenv.Eventually(t, "a read-only session", func() bool {
				err := r.Publisher().Publish(w.Other, tt.Event("needs the database", ""))
				require.True(t, pgerr.IsOutage(err), err)
				return strings.Contains(err.Error(), "read-only")
			})

			_, err = operator.Exec(t.Context(), alter+` reset default_transaction_read_only`)
			require.NoError(t, err)

			testenv.Eventually(t, "publishing", func() bool { return r.Publisher().Publish(w.Topic, sequence(0, 2)...) == nil })
			expectNumbers(t, got, 0, 2)
		})
	}
}
