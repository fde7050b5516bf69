package testenv

import (
	"os/exec"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestMain(m *testing.M) { Main(m) }

func query[T any](t *testing.T, url, sql string) (value T) {
	t.Helper()
	require.NoError(t, withConn(t.Context(), url, func(conn *pgx.Conn) error {
		return conn.QueryRow(t.Context(), sql).Scan(&value)
	}))
	return value
}

func TestEachTestDatabaseIsItsOwn(t *testing.T) {
	t.Parallel()
	first, second := URL(t), URL(t)
	require.NoError(t, execSQL(t.Context(), first, "SELECT pgmq.create('orders')"))

	const queues = "SELECT count(*) FROM pgmq.list_queues()"
	assert.Equal(t, 1, query[int](t, first, queues))
	assert.Equal(t, 0, query[int](t, second, queues))
	assert.True(t, query[bool](t, BareURL(t), "SELECT to_regnamespace('pgmq') IS NULL"))
}

func TestPrivateServerKeepsCommitsThroughCrashAndRestarts(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	server, err := StartPrivatePostgres(ctx)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, server.Close()) })
	url, err := server.CreateBareDatabase(ctx)
	require.NoError(t, err)
	require.Equal(t, "on", query[string](t, url, "SHOW fsync"))
	require.NoError(t, execSQL(ctx, url,
		"CREATE TABLE logged AS SELECT 1; CREATE UNLOGGED TABLE unlogged AS SELECT 1"))

	require.NoError(t, server.Crash())
	require.Error(t, execSQL(ctx, url, "SELECT"))
	require.NoError(t, server.Start(ctx))
	assert.Equal(t, 0, query[int](t, url, "SELECT count(*) FROM unlogged"), "recovery empties unlogged tables")

	const startedAt = "SELECT pg_postmaster_start_time()::text"
	before := query[string](t, url, startedAt)
	command := server.RestartCommand()
	var restarts sync.WaitGroup
	for range 2 {
		restarts.Go(func() {
			out, err := exec.CommandContext(ctx, command[0], command[1:]...).CombinedOutput()
			assert.NoError(t, err, "%s", out)
		})
	}
	restarts.Wait()
	assert.NotEqual(t, before, query[string](t, url, startedAt))
	assert.Equal(t, 1, query[int](t, url, "SELECT count(*) FROM logged"))

	require.NoError(t, server.Close())
	assert.Error(t, execSQL(ctx, url, "SELECT"))
	assert.NoDirExists(t, server.cluster.dir.path)
	assert.ErrorIs(t, server.Start(ctx), errClosed)
}

func TestExtensionURLHasPgmqAsAnExtension(t *testing.T) {
	t.Parallel()
	const extensions = "SELECT count(*) FROM pg_extension WHERE extname = 'pgmq'"
	url := ExtensionURL(t)
	require.NoError(t, execSQL(t.Context(), url, "SELECT pgmq.create('orders')"))
	assert.Equal(t, 1, query[int](t, url, extensions))
	assert.Equal(t, 0, query[int](t, URL(t), extensions))
}

func TestExistingServerLosesOnlyTheDatabasesCreatedOnIt(t *testing.T) {
	ctx := t.Context()
	existing := BareURL(t)
	t.Setenv("DATABASE_URL", existing)
	server, err := StartPostgres(ctx)
	require.NoError(t, err)
	created, err := server.CreateDatabase(ctx)
	require.NoError(t, err)
	require.NoError(t, Connect(t, created).Ping(ctx))

	assert.ErrorIs(t, server.Restart(ctx), errNotPrivate)
	assert.ErrorIs(t, server.Crash(), errNotPrivate)
	require.NoError(t, server.Close())
	assert.ErrorContains(t, execSQL(ctx, created, "SELECT"), "does not exist")
	assert.True(t, query[bool](t, existing, "SELECT to_regnamespace('pgmq') IS NULL"))
}

func TestPgBouncerPoolsByTransaction(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	bouncer, err := StartPgBouncer(ctx, BareURL(t))
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, bouncer.Close()) })

	// Two clients that are connected at once come to share a server process.
	require.NoError(t, withConn(ctx, bouncer.URL(), func(idle *pgx.Conn) error {
		Eventually(t, "a shared server process", func() bool {
			var pid int
			require.NoError(t, idle.QueryRow(ctx, "SELECT pg_backend_pid()", pgx.QueryExecModeSimpleProtocol).Scan(&pid))
			return pid == query[int](t, bouncer.URL()+"&default_query_exec_mode=simple_protocol", "SELECT pg_backend_pid()")
		})
		return nil
	}))
}
