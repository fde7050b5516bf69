package intentstore_test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/internal/testenv"
)

func TestDatabaseSQLHandlerCommitsWithItsCompletionAndCannotCommitByItself(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	db := stdlib.OpenDB(*w.pool.Config().ConnConfig)
	t.Cleanup(func() { assert.NoError(t, db.Close()) })
	r := w.runner(intentstore.Config{DB: db})
	var runs atomic.Int32
	w.route(func(router *message.Router) {
		router.AddConsumerHandler("handler", topic, r, r.Handler(func(msg *message.Message) error {
			ctx, tx := msg.Context(), pgmill.SQLTx(msg.Context())
			_, err := tx.ExecContext(ctx, `insert into effects (id) values ($1)`, msg.UUID)
			switch {
			case msg.UUID == "commits":
				_ = tx.Commit()
				return err
			case runs.Add(1) == 1:
				return errBoom
			}
			return errors.Join(err, r.Publish(topic, later(ctx, msg.UUID, "", day)), intentstore.SetResult(ctx, []byte("done")))
		}))
	})
	result, err := r.Call(t.Context(), topic, message.NewMessage("a", nil))
	require.NoError(t, err)
	assert.Equal(t, "done", string(result))
	_, err = r.Call(t.Context(), topic, message.NewMessage("commits", nil))
	require.ErrorIs(t, err, intentstore.ErrKept)
	assert.Equal(t, []string{"a"}, w.effects())

	tx, err := db.BeginTx(t.Context(), nil)
	require.NoError(t, err)
	found, err := r.Cancel(pgmill.WithSQLTx(t.Context(), tx), "a")
	require.NoError(t, errors.Join(err, tx.Commit()))
	assert.True(t, found)
}

// role creates a role that may write effects.
func (w *world) role() string {
	name := "r" + strings.ToLower(rand.Text())
	w.exec(`create role ` + name + `; grant all on effects, effects_n_seq to ` + name)
	w.t.Cleanup(func() {
		_, err := w.pool.Exec(context.Background(), `drop owned by `+name+`; drop role `+name)
		assert.NoError(w.t, err)
	})
	return name
}

// as returns the world as an instance sees it that works under a role.
func (w *world) as(role string) *world {
	return w.through(w.url, func(c *pgxpool.Config) { c.ConnConfig.RuntimeParams["role"] = role })
}

func TestHandlerThatSetsARoleCompletes(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	tenant := w.role()
	r := w.serve(intentstore.Config{}, func(msg *message.Message) error {
		_, err := pgmill.Tx(msg.Context()).Exec(msg.Context(), `set local role `+tenant)
		return errors.Join(err, answer(msg))
	})
	_, err := r.Call(t.Context(), topic, message.NewMessage("a", nil))
	require.NoError(t, err)
	assert.Equal(t, []string{"a"}, w.effects())
}

func TestRowLevelSecurityIsRefusedUnlessItAllowsEveryRow(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	app := w.role()
	w.exec(`grant usage on schema pgmill to ` + app + `; grant all on all tables in schema pgmill to ` + app)
	for _, table := range []string{"pgmill.intents", "pgmill.intent_timers"} {
		w.exec(`alter table ` + table + ` enable row level security`)
		r := w.as(app).runner(intentstore.Config{})
		_, err := r.Subscribe(t.Context(), topic)
		require.ErrorContains(t, err, "row-level security may hide rows of "+table)
		_, err = r.Store().List(t.Context(), intentstore.Filter{})
		require.ErrorIs(t, err, pgmill.ErrConfig)
		require.NoError(t, r.Close())
		w.exec(`create policy everything on ` + table + ` using (true)`)
	}
	require.NoError(t, w.as(app).serve(intentstore.Config{}, apply).Publish(topic, later(t.Context(), "a", "", 1000)))
	w.awaitEffects("a")
}

func TestWorkResumesAfterAReadOnlySpellAtNoAttemptsCost(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t), newGate()
	operator, err := pgx.Connect(t.Context(), w.url)
	require.NoError(t, err)
	defer operator.Close(t.Context())
	r := w.serve(intentstore.Config{MaxAttempts: 1}, g.apply)
	w.dispatch(r, "x", "a", "b")
	receive(t, g.reached)

	alter := `alter database ` + pgx.Identifier{operator.Config().Database}.Sanitize()
	_, err = operator.Exec(t.Context(), alter+` set default_transaction_read_only = on`)
	require.NoError(t, err)
	_, err = operator.Exec(t.Context(), `select pg_terminate_backend(pid, 10000) from pg_stat_activity where datname = current_database() and pid <> pg_backend_pid()`)
	require.NoError(t, err)
	g.open()
	w.awaitLogged("read-only")
	testenv.Eventually(t, "the pool to have a read-only session", func() bool { return w.pool.Ping(t.Context()) == nil })
	_, err = operator.Exec(t.Context(), alter+` reset default_transaction_read_only`)
	require.NoError(t, err)
	w.drained()
	assert.Equal(t, []string{"a", "b"}, w.effects())
}

func TestOrderHoldsWhenTheSequenceGoesBack(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	r := w.runner(intentstore.Config{})
	w.dispatch(r, "x", "a", "b", "c")
	w.exec(`alter table pgmill.intents alter seq restart`)
	w.dispatch(r, "x", "d", "e")
	w.serve(intentstore.Config{}, apply)
	w.drained()
	assert.Equal(t, []string{"a", "b", "c", "d", "e"}, w.effects())
}

func TestStaleWorkerLeavesANewIntentOfTheSameIDAlone(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t), newGate()
	r := w.serve(intentstore.Config{Concurrency: 1}, func(msg *message.Message) error {
		if string(msg.Payload) == "old" {
			return g.apply(msg)
		}
		return applyPayload(msg)
	})
	require.NoError(t, r.Publish(topic, withPayload(command(t.Context(), "a", ""), "old")))
	receive(t, g.reached)
	w.exec(`truncate pgmill.intents restart identity`)
	require.NoError(t, r.Publish(topic, withPayload(command(t.Context(), "a", ""), "new")))
	g.open()
	w.drained()
	assert.Equal(t, []string{"new"}, w.effects())
}

func TestLockedRowsStallOnlyTheirOwnKeys(t *testing.T) {
	t.Parallel()
	w, g, ctx := newWorld(t), newGate(), t.Context()
	r := w.serve(intentstore.Config{Concurrency: 1}, func(msg *message.Message) error {
		if msg.UUID == "locked while failing" && g.runs.Load() == 0 {
			return errors.Join(g.apply(msg), errBoom)
		}
		return apply(msg)
	})
	w.dispatch(r, "x", "locked while failing")
	receive(t, g.reached)
	waiting := numbered("locked while waiting ", 5)
	w.record(waiting...)
	require.NoError(t, r.Publish(topic, command(ctx, "first", "y"), command(ctx, "locked while queued", "y")))
	tx, err := w.pool.Begin(ctx)
	require.NoError(t, err)
	defer tx.Rollback(ctx)
	_, err = tx.Exec(ctx, `select from pgmill.intents where id like 'locked%' for update`)
	require.NoError(t, err)

	g.open()
	w.awaitEffects("first")
	w.dispatch(r, "z", "second", "third")
	w.awaitEffects("first", "second", "third")
	require.NoError(t, tx.Rollback(ctx))
	w.drained()
	assert.Len(t, w.effects(), 5+len(waiting))
}

func TestFrozenWorkersLocksAreFreedForItsCommand(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.exec(`create unique index on effects (id)`)
	w.record("a")
	child := testenv.StartChild(t, "worker", w.url, "during")
	child.WaitLine("during a")
	child.Pause()
	defer child.Kill()
	w.serve(intentstore.Config{Grace: childGrace}, apply)
	w.awaitEffects("a")
}

func TestEachDispatchPreparesItsConnectionFromItsOwnContext(t *testing.T) {
	t.Parallel()
	type tenant struct{}
	w := newWorld(t)
	w.exec(`alter table pgmill.intents add tenant text default current_setting('app.tenant', true)`)
	r := w.through(w.url, func(c *pgxpool.Config) {
		c.PrepareConn = func(ctx context.Context, conn *pgx.Conn) (bool, error) {
			_, err := conn.Exec(ctx, `select set_config('app.tenant', $1, false)`, fmt.Sprint(ctx.Value(tenant{})))
			return true, err
		}
	}).runner(intentstore.Config{})
	var callers sync.WaitGroup
	for _, id := range numbered("", 40) {
		callers.Go(func() {
			assert.NoError(t, r.Publish(topic, command(context.WithValue(t.Context(), tenant{}, id), id, "")))
		})
	}
	callers.Wait()
	assert.Equal(t, 40, w.count(`pgmill.intents where tenant = id`))
}

func TestPoolFromNew2RunsLightAndHeavyCommands(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	other := *w
	var err error
	other.pool, err = pgxpool.New2(t.Context(), w.url, pgxpool.Options{})
	require.NoError(t, err)
	t.Cleanup(other.pool.Close)
	heavy := command(t.Context(), "heavy", "")
	intentstore.MarkHeavy(heavy)
	require.NoError(t, other.serve(intentstore.Config{}, apply).Publish(topic, heavy, command(t.Context(), "light", "")))
	w.drained()
	assert.ElementsMatch(t, []string{"heavy", "light"}, w.effects())
}

func TestIntentsAndGrantsFromBeforeTheMigrationCarryOver(t *testing.T) {
	t.Parallel()
	const released = 7
	w := &world{t: t, url: testenv.BareURL(t), log: testenv.Logger(t)}
	w.pool = testenv.Connect(t, w.url)
	w.exec(`create table effects (n serial, id text not null)`)
	for _, step := range ownSchema.Migrations()[:released] {
		w.exec(step.SQL)
	}
	app := w.role()
	w.exec(`grant usage on schema pgmill to ` + app + `; grant select on pgmill.migrations to ` + app +
		`; grant select, insert, update, delete on pgmill.intents, pgmill.intent_renewals to ` + app)
	w.exec(`insert into pgmill.intents (id, state, due_at, claimed_at, handed_over_at, kept_at, has_turn, recorded_at, heavy, topic, aggregate_id, metadata, payload)
		select id, state, due, claimed, claimed, kept, id = 'retrying', now(), false, $1, 'x', '{"name": "old"}', '' from (values
			('kept', 'kept', null, now(), now()), ('retrying', 'retrying', now(), now(), null),
			('queued', 'pending', null, null, null), ('pending', 'pending', now(), null, null)) as old (id, state, due, claimed, kept)`, topic)
	require.NoError(t, pgmill.Migrate(t.Context(), w.pool))

	r := w.as(app).serve(intentstore.Config{}, apply)
	w.awaitEffects("retrying", "queued", "pending")
	require.NoError(t, r.Store().Return(t.Context(), "kept"))
	w.awaitEffects("retrying", "queued", "pending", "kept")
	_, err := r.Call(t.Context(), topic, later(t.Context(), "new", "", 1000))
	require.NoError(t, err)
	assert.Empty(t, w.log.Errors())
}
