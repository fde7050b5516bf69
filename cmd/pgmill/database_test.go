package main

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/testenv"
)

func TestMigrateAppliesReportsAndPrints(t *testing.T) {
	t.Parallel()
	o := operate(t, testenv.BareURL(t))
	assert.Contains(t, o.expect(exitFailed, "migrate status --schema a").out, "a: pending 0001_schema")
	assert.Contains(t, o.ok("migrate --schema a --schema b"), "b: applied 0001_schema")
	assert.Equal(t, "a: up to date\n", o.ok("migrate --schema a"))

	o.sql(o.ok("migrate sql --schema by-hand"))
	o.ok("migrate status --schema by-hand --schema b")
	assert.NotContains(t, o.ok("migrate sql --after 1"), "0001_")

	assert.Contains(t, o.withConfig("inbox: {schema: c}").ok("migrate"), "c: applied")
	var names []string
	for _, s := range decoded[status](o, "status").Schemas {
		names = append(names, s.Name)
	}
	assert.Equal(t, []string{"a", "b", "by-hand", "c"}, names)
}

func TestDatabaseMayHaveOnlyPgmqOrOnlyTheSchema(t *testing.T) {
	t.Parallel()
	bare := operate(t, testenv.BareURL(t))
	assert.Contains(t, bare.expect(exitFailed, "status").log, "neither")
	bare.expect(exitFailed, "doctor")
	bare.expect(exitFailed, "dead list")
	bare.ok("migrate")
	bare.sql(`select pgmill.publish('t', '{}', '{"messageId": "m1"}')`)
	assert.EqualValues(t, 1, decoded[status](bare, "status").Schemas[0].Outbox.Pending)
	assert.Regexp(t, `outbox +pgmill/1/ +ready`, bare.ok("trace m1"))
	bare.ok("doctor --strict")
	assert.Empty(t, bare.list("dead"))
	assert.Contains(t, bare.withConfig("service: shop").expect(exitFailed, "doctor").out, "create extension pgmq")

	queues := operate(t, testenv.URL(t))
	assert.Empty(t, queues.list("unrouted"))
	queues.seed("dead", 2, "no")
	assert.Equal(t, []queueStatus{{Name: "shop", Bindings: []string{}, DeadLetters: 2}}, decoded[status](queues, "status").Queues)
	assert.Regexp(t, `pgmq +shop/1 +dead letter`, queues.ok("trace m1"))
	queues.expect(exitFailed, "trace m9")
	queues.ok("doctor")
	assert.Contains(t, queues.expect(exitFailed, "parked list").log, "pgmill migrate")
}

func TestPruneDeletesOnlyOldFinishedWorkOfTheKindNamed(t *testing.T) {
	t.Parallel()
	o := migrated(t)
	o.seed("dead", 1, "no")
	o.sql(`create view ages as select n, now() - n * interval '1 minute' as at from unnest(array[10, 100]) as n;
		insert into pgmq.a_shop (msg_id, archived_at, vt) select n, at, at from ages;
		insert into pgmill.outbox_sent select n, at, at, 't', '{}', '' from ages;
		insert into pgmill.inbox select 'c', n, at from ages`)
	assert.Contains(t, o.expect(exitUsage, "prune inbox --older-than 1h").log, "applied again")
	for what, table := range map[string]string{"archives": "pgmq.a_shop", "sent": "pgmill.outbox_sent", "inbox": "pgmill.inbox"} {
		before := o.count(table)
		assert.Contains(t, o.ok("prune --yes --older-than 1d", what), "Deleted 0 ")
		assert.Contains(t, o.ok("prune --yes --older-than 1h", what), "Deleted 1 ")
		assert.Equal(t, before-1, o.count(table))
	}
	assert.Len(t, o.list("dead"), 1)
}

func TestPruneWithAConfigLeavesOtherServicesTheirMarks(t *testing.T) {
	t.Parallel()
	o := migrated(t)
	o.sql(`insert into pgmill.inbox (consumer, message_id, applied_at, services)
		select 'c', name, now() - interval '1 day', array[name] from unnest(array['billing', 'shipping']) as name`)
	assert.Contains(t, o.withConfig("service: billing").ok("prune inbox --yes --older-than 1h"), "Deleted 1 ")
	assert.Equal(t, 1, o.count(`pgmill.inbox where message_id = 'shipping'`))
}

func TestDoctorFindsOldSchemasLongTransactionsAndBloat(t *testing.T) {
	t.Parallel()
	o := migrated(t)
	o.ok("doctor --strict")

	tx, err := o.pool.Begin(t.Context())
	require.NoError(t, err)
	defer tx.Rollback(t.Context())
	o.sql(`alter table pgmill.outbox set (autovacuum_enabled = off)`)
	func() {
		writer := operate(t, o.url)
		defer writer.pool.Close() // A session reports its statistics at the latest when it ends.
		writer.sql(`insert into pgmill.outbox (topic, headers, payload) select '', '{}', '' from generate_series(1, $1::int)`, bloatRows)
		writer.sql(`delete from pgmill.outbox`)
	}()
	testenv.Eventually(t, "statistics", func() bool { return o.count(`pg_stat_user_tables where n_dead_tup > 1000`) > 0 })
	assert.Contains(t, o.ok("doctor"), "vacuum (analyze) pgmill.outbox;")
	assert.Contains(t, o.expect(exitFailed, "doctor --strict --long-transaction 1ms").out, "pg_terminate_backend")

	o.sql(`delete from pgmill.migrations where version = 4`)
	assert.Contains(t, o.expect(exitFailed, "doctor").out, "pgmill migrate --schema pgmill")
	assert.Contains(t, o.expect(exitFailed, "status").log, "pgmill migrate --schema pgmill")
}

func TestMigrateWritesFilesOnceAndChecksThem(t *testing.T) {
	t.Parallel()
	o, folder := operate(t, testenv.BareURL(t)), filepath.Join(t.TempDir(), "migrations")
	names := func() []string { return must(filepath.Glob(filepath.Join(folder, "*"))) }
	steps := len(must(pgmill.Migrations("")))
	assert.Contains(t, o.expect(exitFailed, "migrate files --check", folder).out, "pgmill_pgmill_0001_schema.sql")
	assert.NoDirExists(t, folder)

	o.ok("migrate files", folder)
	require.Len(t, names(), steps)
	assert.Regexp(t, `/20\d{12}_pgmill_pgmill_0001_schema.sql$`, names()[0])
	// A project that has an older pgmill, and a migration of its own that is dated ahead.
	require.NoError(t, os.Remove(names()[steps-1]))
	require.NoError(t, os.WriteFile(filepath.Join(folder, "29990101000000_orders.sql"), []byte("create table orders ()"), 0o600))
	o.expect(exitFailed, "migrate files --check", folder)
	assert.Contains(t, o.ok("migrate files --schema pgmill --schema billing", folder), "29990101000001_pgmill_")
	assert.Contains(t, o.ok("migrate files", folder), "up to date")
	o.ok("migrate files --check --schema billing", folder)
	require.Len(t, names(), 2*steps+1)
	for _, name := range names() {
		o.sql(string(must(os.ReadFile(name))))
	}
	o.ok("migrate status --schema pgmill --schema billing")

	require.NoError(t, os.WriteFile(names()[0], []byte("-- mine"), 0o600))
	for _, line := range []string{"migrate files", "migrate files --check"} {
		assert.Contains(t, o.expect(exitFailed, line, folder).out, "changed")
	}
	assert.Equal(t, "-- mine", string(must(os.ReadFile(names()[0]))))
}
