package pgmq

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/testenv"
)

func TestLongPollOutlastsTheSessionsStatementTimeout(t *testing.T) {
	t.Parallel()
	conn, err := testenv.Pool(t).Acquire(t.Context())
	require.NoError(t, err)
	defer conn.Release()
	_, err = conn.Exec(t.Context(), `select pgmq.create('orders'); set statement_timeout = '2s'`)
	require.NoError(t, err)
	require.NoError(t, TopicQueue("orders").LongPoll(t.Context(), conn.Conn(), 3*time.Second, time.Second))
}
