package rabbitmq

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// A topic that nobody subscribes to has a line that grows for ever.
func TestALongLineIsNotReadForTheSakeOfOthers(t *testing.T) {
	s, _ := schema.Parse("")
	pool := testenv.Connect(t, testenv.BareURL(t))
	require.NoError(t, s.Migrate(t.Context(), pool))
	conn, err := pool.Acquire(t.Context())
	require.NoError(t, err)
	defer conn.Release()
	const insert = `insert into pgmill.amqp_unrouted (service, broker, exchange, topic, key_hash, headers, message) `
	const grow = insert + `select 's', '', 'long', '', n, '{}', '' from generate_series(1, 5000) as n`
	for _, step := range []string{`select`, grow, `analyze`, insert + `values ('s', '', 'short', '', 1, '{}', '')`, `update pgmill.amqp_unrouted set key_hash = 1; analyze`} {
		_, err := conn.Exec(t.Context(), step)
		require.NoError(t, err)
		for query, args := range map[string][]any{
			aheadSQL: {"s", []string{"other"}, []int64{-1, -2}},
			linesSQL: {"s", "", []string{}},
			nextSQL:  {[]string{"s", "s"}, []string{"long", "short"}, 1 << 40, 1, releaseBytes},
			sentSQL:  {[]int64{-1}},
		} {
			const readSQL = `select seq_tup_read + idx_tup_fetch from pg_stat_xact_user_tables where relname = 'amqp_unrouted'`
			var before, after int
			b := sidepool.NewBatch()
			b.Queue(readSQL).QueryRow(sidepool.Into(&before))
			b.Queue(s.SQL(query), args...)
			b.Queue(readSQL).QueryRow(sidepool.Into(&after))
			b.Queue(`commit`)
			require.NoError(t, conn.SendBatch(t.Context(), b).Close())
			assert.Less(t, after-before, 100, "after %s: %s", step, query[len(query)-50:])
		}
	}
}
