package intentstore_test

import (
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/internal/testenv"
)

// Claims and take-overs do not wait for the disk, and a slow WAL writer leaves
// them to be undone by the crash.
func TestDatabaseCrashUnderAHandlerCostsNoAttemptAndKeepsTheOrder(t *testing.T) {
	t.Parallel()
	server, err := testenv.StartPrivatePostgres(t.Context())
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, server.Close()) })
	url, err := server.CreateBareDatabase(t.Context())
	require.NoError(t, err)
	w, g := newWorldAt(t, url), newGate()
	w.exec(`alter system set wal_writer_delay = '10s'`)
	w.exec(`select pg_reload_conf()`)

	w.dispatch(w.runner(intentstore.Config{}), "x", "a", "b", "c")
	w.serve(intentstore.Config{MaxAttempts: 1}, func(msg *message.Message) error {
		if msg.UUID == "b" {
			return g.apply(msg)
		}
		return apply(msg)
	})
	receive(t, g.reached)
	require.NoError(t, server.Crash())
	require.NoError(t, server.Start(t.Context()))
	w.pool.Reset()
	g.open()
	w.drained()
	assert.Equal(t, []string{"a", "b", "c"}, w.effects())
}
