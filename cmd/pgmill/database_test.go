package main

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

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
	bare.ok("migrate")
	bare.sql(`select pgmill.publish('t', '{}', '{"messageId": "m1"}')`)
	assert.EqualValues(t, 1, decoded[status](bare, "status").Schemas[0].Outbox.Pending)
	assert.Regexp(t, `outbox +pgmill/1 +pending`, bare.ok("trace m1"))
	bare.ok("doctor --strict")
	assert.Contains(t, bare.expect(exitFailed, "dead list").log, "no pgmq")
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

func TestDoctorFindsQueuesThatPgDumpLeavesOut(t *testing.T) {
	t.Parallel()
	o := operate(t, testenv.ExtensionURL(t))
	o.sql(`select pgmq.create('shop')`)
	assert.Regexp(t, `ok +backups`, o.ok("doctor"))
	o.sql(`alter extension pgmq add table pgmq.q_shop`) // As pgmq 1.5.1 does.
	assert.Regexp(t, `warn +backups +pg_dump leaves out`, o.ok("doctor"))
}
