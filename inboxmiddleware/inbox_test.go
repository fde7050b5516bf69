package inboxmiddleware_test

import (
	"database/sql"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/internal/testenv"
)

func TestMisuseFailsAtStartUp(t *testing.T) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{})
	for field, config := range map[string]inboxmiddleware.Config{
		"Schema":            {Schema: "a b"},
		"Isolation":         {Isolation: "serializable; select 1"},
		"Retention":         {Retention: -time.Hour},
		"GroupSize":         {GroupSize: -1},
		"GroupTransactions": {GroupTransactions: -1},
	} {
		_, err := inboxmiddleware.NewInbox(f.pool, config, nil)
		assert.ErrorIs(t, err, pgmill.ErrConfig)
		assert.ErrorContains(t, err, field)
	}
	_, err := inboxmiddleware.NewInbox(nil, inboxmiddleware.Config{}, nil)
	assert.ErrorIs(t, err, pgmill.ErrConfig)
	_, err = inboxmiddleware.NewInbox(f.pool, inboxmiddleware.Config{Schema: "absent"}, nil)
	assert.ErrorIs(t, err, pgmill.ErrNotMigrated)

	for _, misuse := range []func(){
		func() { f.Middleware("") },
		func() { f.Middleware("a\x00") },
		func() { f.Middleware(strings.Repeat("a", 256)) },
		func() { f.Middleware("a", inboxmiddleware.WithSQL(nil)) },
		func() { f.Middleware("a", inboxmiddleware.WithSQL(new(sql.DB)), inboxmiddleware.Grouped()) },
		func() { f.PerHandler(inboxmiddleware.WithIsolation("chaos")) },
	} {
		assert.ErrorIs(t, panicOf(misuse), pgmill.ErrConfig)
	}
}

func panicOf(do func()) (err error) {
	defer func() { err, _ = recover().(error) }()
	do()
	return nil
}

func TestAClosedInboxAppliesNothing(t *testing.T) {
	inEveryMode(t, func(t *testing.T, f *fixture, mode string) {
		handle := f.consume(mode, writeID)
		require.NoError(t, f.Close())
		assert.ErrorIs(t, handle(newMessage("m")), pgmill.ErrClosed)
		f.requireNothingApplied()
	})
}

func TestInstancesPruneOldMarksTogether(t *testing.T) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{})
	f.exec(`insert into pgmill.inbox select 'test', n, now() - interval '2 days' from generate_series(1, 12000) n`)
	require.NoError(t, f.consume("pgx", writeID)(newMessage("recent")))
	_, err := f.Prune(t.Context(), 0)
	require.ErrorIs(t, err, pgmill.ErrConfig)

	var total atomic.Int64
	concurrently(2, func(int) {
		deleted, err := f.Prune(t.Context(), 24*time.Hour)
		assert.NoError(t, err)
		total.Add(deleted)
	})
	assert.EqualValues(t, 12000, total.Load())
	assert.Equal(t, []string{"recent"}, f.marked())
}

func TestRetentionPrunesInTheBackground(t *testing.T) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{})
	f.exec(`insert into pgmill.inbox values ('test', 'old', now() - interval '2 days'), ('test', 'recent', now())`)
	f.open(f.url, inboxmiddleware.Config{Retention: 24 * time.Hour})
	testenv.Eventually(t, "a mark to be pruned", func() bool { return len(f.marked()) < 2 })
	assert.Equal(t, []string{"recent"}, f.marked())
}
