package sqllog

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// A plan outlives the table's size, and one busy topic makes the statistics.
func TestCopyReadsLittleOfALongLog(t *testing.T) {
	s, _ := schema.Parse("")
	pool := testenv.Connect(t, testenv.BareURL(t))
	require.NoError(t, s.Migrate(t.Context(), pool))
	conn, err := pool.Acquire(t.Context())
	require.NoError(t, err)
	defer conn.Release()
	const grow = `insert into pgmill.sql_messages (topic, uuid) select 'busy', n from generate_series(1, 5000) as n;
		update pgmill.sql_positions set position = (select max("offset") - 10 from pgmill.sql_messages) where topic = 'busy';`
	for _, step := range []string{
		`insert into pgmill.sql_positions (service, topic, copy_until) select 's', unnest(array['busy', 'quiet', 'dropped']), ` + subscribed,
		grow, `analyze`, grow,
		`truncate pgmill.sql_messages; insert into pgmill.sql_messages (topic, uuid) select 'busy', n from generate_series(1, 2) as n; analyze`, grow,
	} {
		_, err := conn.Exec(t.Context(), step)
		require.NoError(t, err)
		const readSQL = `select seq_tup_read + idx_tup_fetch from pg_stat_xact_user_tables where relname = 'sql_messages'`
		var before, after int
		b := sidepool.NewBatch()
		b.Queue(readSQL).QueryRow(sidepool.Into(&before))
		b.Queue(`insert into pgmill.sql_messages (topic, uuid) values ('busy', 'one more')`)
		b.Queue(s.SQL(endSQL))
		b.Queue(s.SQL(strings.ReplaceAll(copySQL, "{{queue}}", "{{schema}}")), "s", copyRows, copyBytes)
		b.Queue(s.SQL(unsubscribeSQL), "s", []string{"dropped"})
		b.Queue(`update pgmill.sql_positions set copy_until = ` + subscribed)
		b.Queue(readSQL).QueryRow(sidepool.Into(&after))
		b.Queue(`commit`)
		require.NoError(t, conn.SendBatch(t.Context(), b).Close())
		assert.Less(t, after-before, 100, step)
	}
}
