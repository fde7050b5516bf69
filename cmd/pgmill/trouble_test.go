package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/testenv"
)

func TestBrokenAndLockedQueuesLeaveTheOthersReadable(t *testing.T) {
	t.Parallel()
	o := migrated(t)
	o.seed("dead", 2, "no")
	o.sql(`select pgmq.create('audit'), pgmq.create('locked');
		insert into pgmq.meta (queue_name, is_partitioned, is_unlogged) values ('ghost', false, false);
		delete from pgmq.meta where queue_name = 'shop'`)
	holder := must(o.pool.Begin(t.Context()))
	defer holder.Rollback(t.Context())
	must(holder.Exec(t.Context(), `lock pgmq.q_locked, pgmq.a_locked, pgmill.intents`))

	status := o.ok("status")
	assert.Regexp(t, `shop( +0){5} +2 `, status)
	assert.Regexp(t, `locked( +\?){6}`, status)
	assert.Contains(t, status, "cannot read pgmill.intents")
	listing := o.expect(0, "dead list")
	assert.Contains(t, listing.out, "shop/2")
	assert.Contains(t, listing.log, "pgmq queue locked")
	assert.Contains(t, o.ok("trace m1"), "shop/1")
	assert.Contains(t, o.expect(exitUsage, "dead discard --all").log, "could not be counted")
	o.expect(exitFailed, "dead list --queue locked")
	doctor := o.expect(exitFailed, "doctor").out
	assert.Regexp(t, `fail +queues +queue "ghost" has lost its table`, doctor)
	assert.Regexp(t, `fail +queues +queue "shop" has no row in pgmq.meta`, doctor)

	require.NoError(t, holder.Rollback(t.Context()))
	assert.Equal(t, "Mended 2 queues: ghost, shop.\n", o.ok("queues mend"))
	o.ok("doctor --strict")
}

func TestRowLevelSecurityIsNotTakenForAnEmptyQueue(t *testing.T) {
	t.Parallel()
	o := migrated(t)
	role, app := o.newRole()
	o.sql(`select pgmq.create('shop'), pgmq.send('shop', '{}'::jsonb), pgmill.publish('t', '{}');
		grant usage on schema pgmq, pgmill to ` + role + `; grant all on all tables in schema pgmq, pgmill to ` + role + `;
		alter table pgmq.q_shop enable row level security; alter table pgmill.outbox enable row level security`)

	status := app.ok("status")
	assert.Regexp(t, `shop +\?`, status)
	assert.Equal(t, 2, strings.Count(status, "row-level security hides rows"))
	for _, doctor := range []string{app.expect(exitFailed, "doctor").out, o.expect(exitFailed, "doctor --role", role).out} {
		assert.Regexp(t, `fail .*row-level security .*q_shop`, doctor)
		assert.Regexp(t, `fail .*row-level security .*pgmill.outbox`, doctor)
	}

	o.sql(`create policy open on pgmq.q_shop using (true); create policy open on pgmill.outbox using (true)`)
	assert.Regexp(t, `shop +1 `, app.ok("status"))
	app.ok("doctor --strict")
}

func TestQueuesThatPgDumpLeavesOutFailTheDoctorUntilMended(t *testing.T) {
	t.Parallel()
	o := operate(t, testenv.ExtensionURL(t))
	o.sql(`select pgmq.create('shop')`)
	for _, mend := range []string{"queues mend", "migrate"} {
		o.ok(mend)
		assert.Regexp(t, `ok +backups`, o.ok("doctor"))
		o.sql(`alter extension pgmq add table pgmq.q_shop`) // As pgmq 1.5.1 does.
		assert.Regexp(t, `fail +backups +pg_dump leaves out queue "shop"`, o.expect(exitFailed, "doctor").out)
	}
	role, app := o.newRole()
	o.sql(`grant usage on schema pgmq, pgmill to ` + role + `; grant all on all tables in schema pgmq, pgmill to ` + role)
	app.expect(exitFailed, "queues mend")
	assert.Contains(t, app.expect(0, "migrate").log, "warning")
	app.expect(exitFailed, "doctor")
}

func TestOldPgmqDoesNotTroubleAServiceOnAnotherTransport(t *testing.T) {
	t.Parallel()
	o := operate(t, testenv.BareURL(t))
	o.sql(`create schema pgmq; create table pgmq.meta (queue_name varchar); insert into pgmq.meta values ('old');
		create function pgmq.create(text) returns void language sql as '';
		create table pgmq.q_old (msg_id bigint, read_ct int, enqueued_at timestamptz, vt timestamptz, message jsonb);
		create table pgmq.a_old (like pgmq.q_old, archived_at timestamptz); insert into pgmq.q_old values (1, 0, now(), now(), '{}')`)
	sql := o.withConfig("service: shop\ntransport: sql")
	sql.ok("migrate")
	sql.sql(`select pgmill.publish('t', '{}', '{"messageId": "m1"}')`)
	assert.EqualValues(t, 1, decoded[status](sql, "status").Schemas[0].Outbox.Pending)
	assert.Empty(t, sql.expect(0, "trace m1").log)
	assert.Empty(t, sql.list("dead"))
	sql.ok("doctor --strict")
	o.ok("status")
	assert.Contains(t, o.withConfig("service: shop").expect(exitFailed, "doctor").out, "too old")
}

func TestWorkThatNobodyDoesIsShownUntilItIsGivenUp(t *testing.T) {
	t.Parallel()
	o := migrated(t)
	o.sql(`select pgmq.create('shop'), pgmill.publish('t', '{}'), pgmill.publish('t', '{}', '{"_watermill_delayed_for": "336h"}');
		insert into pgmill.destinations (service, name, slot, address, key_header) values ('billing', 'audit', 'audit', '', 'aggregateId');
		insert into pgmq.q_shop (read_ct, vt, headers) values (1, now(), '{"pgmill-settled": "1", "pgmill-awaits": "send-mail"}');
		insert into pgmill.intent_timers (due_at, recorded_at, heavy, awaited, id, topic, aggregate_id, metadata, payload)
		values (now() + interval '14 days', now(), false, false, 'trial', 'end-trial', 'order-7', '{}', '')`)
	for _, report := range []string{o.ok("status"), o.expect(exitFailed, "doctor --strict").out} {
		assert.Contains(t, report, `destination "audit" has 1 message waiting, and no running forwarder serves it`)
		assert.Contains(t, report, `queue "shop" has 1 message waiting for a replica with handler "send-mail"`)
		assert.Contains(t, report, `command "end-trial" has 1 message waiting, and no running replica handles it`)
	}
	s := decoded[status](o, "status").Schemas[0]
	assert.Equal(t, []int64{1, 1, 0, 1}, []int64{s.Outbox.Pending, s.Outbox.Delayed, s.Intents.Open, s.Intents.Scheduled})
	assert.Regexp(t, `pgmill/trial +scheduled +trial +end-trial +order-7`, o.ok("list --state scheduled --key order-7"))
	assert.Contains(t, o.ok("list --state blocked"), "waits for handler send-mail")

	assert.Regexp(t, `billing/audit +pgmill +no forwarder has it`, o.ok("destinations"))
	assert.Contains(t, o.expect(exitUsage, "destinations remove audit").log, "2 rows waiting")
	o.expect(exitFailed, "destinations remove --yes audti")
	o.ok("destinations remove --yes audit")
	assert.Contains(t, o.expect(exitUsage, "cancel trial").log, "delete 1 message")
	assert.Equal(t, "Cancelled 1 message.\n", o.ok("cancel --yes trial"))
	o.ok("cancel --yes --queue shop")
	o.ok("doctor --strict")
}

func TestDoctorNamesASubscriptionThatThePublishersCannotReach(t *testing.T) {
	t.Parallel()
	o := migrated(t)
	billing := o.withConfig("service: billing")
	stop := billing.deploy("signed-up", nil)
	assert.Contains(t, o.expect(exitFailed, "queues release --yes billing").log, "is running")
	stop()
	accounts := o.withConfig("service: accounts\npgmq: {publisher: {queue: accounts}}")
	assert.Regexp(t, `warn +routes +service "billing" .* "signed-up"`, accounts.expect(exitFailed, "doctor --strict").out)

	accounts.deploy("other", nil)()
	assert.Contains(t, o.expect(exitFailed, "doctor --strict").out, "signed-up")
	o.withConfig("service: accounts").ok("doctor --strict")
	o.ok("queues release --yes billing")
	o.ok("doctor --strict")
}

func TestSchedulesAreListedPausedAndRun(t *testing.T) {
	t.Parallel()
	o := migrated(t)
	assert.Equal(t, "Found no schedules.\n", o.ok("schedules"))
	o.sql(`insert into pgmill.intent_schedules (name, spec, zone, topic, version, next_at, last_at, seen_at)
		values ('billing/invoices', '0 3 * * *', 'UTC', 'run-invoices', '', '2999-01-02 03:00Z', '2020-01-01 03:00Z', 'infinity')`)
	assert.Regexp(t, `billing/invoices .* run-invoices +2999-01-02T03:00:00Z +2020-01-01T03:00:00Z +active`, o.ok("schedules"))
	o.ok("pause --schedule invoices")
	assert.True(t, decoded[map[string][]schedule](o, "schedules")["schedules"][0].Paused)
	o.ok("resume --schedule billing/invoices")
	o.ok("schedules run billing/invoices")
	assert.Equal(t, 1, o.count(`pgmill.intent_schedules where next_at <= now() and not exists (select from pgmill.pauses)`))
	assert.Contains(t, o.expect(exitFailed, "pause --schedule invioces").log, "no schedule")
}

func TestReplayGivesPastEventsToOneQueue(t *testing.T) {
	t.Parallel()
	o := migrated(t)
	o.sql(`select pgmq.create('shop'), pgmq.create('reports');
		insert into pgmq.a_shop (msg_id, enqueued_at, vt, message, headers)
		select n, now() - (4 - n) * interval '1 day', now(), '{}', jsonb_build_object('messageId', 'm' || n, 'name', 't') from generate_series(1, 3) as n;
		update pgmq.a_shop set headers = headers || '{"pgmill-reason": "no"}' where msg_id = 3`)
	assert.Equal(t, "Would replay 3 events to reports.\n", o.ok("replay --service reports --topic t --dry-run"))
	assert.Equal(t, "Replayed 1 event to reports.\n", o.ok("replay --service reports --topic t --since 60h --before 36h"))
	assert.Equal(t, []string{"m2"}, o.ids("", "--queue", "reports"))
	assert.Len(t, o.list("", "--state", "ready"), 1)
	o.expect(exitFailed, "replay --service reprots --topic t")
}
