package testenv

import (
	"context"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func proxied(t *testing.T) (direct string, proxy *Proxy, conn *pgx.Conn) {
	t.Helper()
	direct = BareURL(t)
	require.NoError(t, execSQL(t.Context(), direct, "CREATE TABLE notes (note text)"))
	proxy, err := StartProxy(direct)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, proxy.Close()) })
	conn, err = pgx.Connect(t.Context(), proxy.URL())
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close(context.Background()) })
	return direct, proxy, conn
}

const countNotes = "SELECT count(*) FROM notes"

func TestCutEndsOldAndNewConnectionsUntilResume(t *testing.T) {
	t.Parallel()
	_, proxy, conn := proxied(t)

	proxy.Cut()
	require.Error(t, conn.Ping(t.Context()))
	require.Error(t, execSQL(t.Context(), proxy.URL(), "SELECT"))

	proxy.Resume()
	require.NoError(t, execSQL(t.Context(), proxy.URL(), "SELECT"))
}

func TestSilenceHoldsTrafficUntilResume(t *testing.T) {
	t.Parallel()
	direct, proxy, conn := proxied(t)

	proxy.Silence()
	inserted := make(chan error, 1)
	go func() {
		_, err := conn.Exec(t.Context(), "INSERT INTO notes VALUES ('held')")
		inserted <- err
	}()
	briefly, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
	defer cancel()
	assert.ErrorIs(t, execSQL(briefly, proxy.URL(), "SELECT"), context.DeadlineExceeded)
	assert.Equal(t, 0, query[int](t, direct, countNotes))

	proxy.Resume()
	require.NoError(t, <-inserted)
	assert.Equal(t, 1, query[int](t, direct, countNotes))
}

func TestDelayIsAddedToARoundTrip(t *testing.T) {
	t.Parallel()
	_, proxy, conn := proxied(t)

	const delay = 200 * time.Millisecond
	proxy.SetDelay(delay)
	start := time.Now()
	require.NoError(t, conn.Ping(t.Context()))
	assert.GreaterOrEqual(t, time.Since(start), delay)
}

func TestCutAtCommitCommitsWithoutTellingTheClient(t *testing.T) {
	t.Parallel()
	commits := map[string]func(context.Context, *pgx.Conn) error{
		"simple query": func(ctx context.Context, conn *pgx.Conn) error {
			_, err := conn.Exec(ctx, "commit")
			return err
		},
		"batch": func(ctx context.Context, conn *pgx.Conn) error {
			var batch pgx.Batch
			batch.Queue("SELECT $1::int", 1)
			batch.Queue("COMMIT")
			return conn.SendBatch(ctx, &batch).Close()
		},
	}
	for name, commit := range commits {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ctx := t.Context()
			direct, proxy, conn := proxied(t)

			cut := proxy.CutAtCommit()
			_, err := conn.Exec(ctx, "BEGIN; INSERT INTO notes VALUES ('commit')")
			require.NoError(t, err)
			require.Error(t, commit(ctx, conn))
			<-cut
			Eventually(t, "the commit", func() bool { return query[int](t, direct, countNotes) == 1 })
			require.NoError(t, execSQL(ctx, proxy.URL(), "BEGIN; COMMIT"), "only one connection is cut")
		})
	}
}

func TestProxyRefusesWhatItCannotCarry(t *testing.T) {
	t.Parallel()
	for _, url := range []string{"", "http://127.0.0.1", "postgres://127.0.0.1/db?sslmode=require"} {
		_, err := StartProxy(url)
		assert.Error(t, err, url)
	}
}
