package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/pgmill/pgmill/internal/display"
	"github.com/pgmill/pgmill/internal/pgmq"
	"github.com/pgmill/pgmill/internal/sidepool"
)

// seed sets aside messages m1 to mn, of topics t1 and t0 by turns. mn is n hours
// younger than three and a half hours.
func (o operator) seed(kind string, n int, reason string) {
	o.t.Helper()
	o.sql(`select pgmq.create('shop'), pgmq.create('unrouted')`)
	o.sql(`with m as (select n, 'm' || n as id, 't' || n % 2 as topic, $2::text as reason,
			now() - interval '210 minutes' + n * interval '1 hour' as at from generate_series(1, $1::int) as n) `+map[string]string{
		"dead": `insert into pgmq.a_shop (msg_id, archived_at, vt, message, headers)
			select n, at, at, '{}', jsonb_build_object('messageId', id, 'name', topic, 'pgmill-reason', reason) from m`,
		"unrouted": `insert into pgmq.q_unrouted (enqueued_at, vt, message, headers)
			select at, now(), '{}', jsonb_build_object('messageId', id, 'name', topic, 'pgmill-routing-key', topic) from m`,
		"parked": `insert into pgmill.outbox (topic, headers, payload, progress) select topic, jsonb_build_object('messageId', id), '{}',
			jsonb_build_object('default', jsonb_build_object('parked', at, 'claims', 1, 'error', reason)) from m`,
		"kept": `insert into pgmill.intents (recorded_at, kept_at, heavy, id, state, topic, metadata, payload, last_failure)
			select at, at, false, id, 'kept', topic, '{}', '{}', reason from m`,
	}[kind], n, reason)
}

// bind binds a queue as a subscriber would, on any pgmq, and leaves unrouted messages where they are.
func (o operator) bind(queue, topic string) {
	o.sql(`alter table pgmq.q_unrouted rename to away`)
	side := sidepool.Open(o.pool)
	defer side.Close()
	s := pgmq.Subscription{Queue: must(pgmq.ParseQueue("queue", queue)), Patterns: []string{topic}}
	require.NoError(o.t, s.Bind(o.t.Context(), side))
	o.sql(`alter table pgmq.away rename to q_unrouted`)
}

func onKinds(t *testing.T, test func(t *testing.T, o operator, kind string)) {
	t.Parallel()
	for _, kind := range []string{"dead", "unrouted", "parked", "kept"} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			test(t, migrated(t), kind)
		})
	}
}

func TestEntriesAreChosenByRefIDAndFilter(t *testing.T) {
	onKinds(t, func(t *testing.T, o operator, kind string) {
		o.seed(kind, 4, "out of stock")
		all := o.list(kind)
		require.Len(t, all, 4)

		assert.Equal(t, []string{"m1", "m3"}, o.ids(kind, "--topic", "t1"))
		assert.Equal(t, []string{"m1", "m2"}, o.ids(kind, "--older-than", "1h"))
		assert.Equal(t, []string{"m1"}, o.ids(kind, "--older-than", "1h", "--topic", "t1"))
		assert.Empty(t, o.ids(kind, "--reason", "declined"))
		assert.ElementsMatch(t, []string{"m2", "m3"}, o.ids(kind, all[1].Ref, "m2", "m3"))
		assert.Contains(t, o.ok(kind+" show m2"), all[1].Ref)
		assert.Contains(t, o.ok("trace m2"), all[1].Ref)
		assert.Contains(t, o.ok("status"), "4 "+kindNamed(kind).noun()+"s")

		assert.Contains(t, o.expect(exitFailed, kind+" discard --yes m1 m9").log, `"m9"`)
		o.expect(exitFailed, kind+" discard --yes", all[0].Ref+"x")
		assert.Len(t, o.list(kind), 4, "a name that matches nothing changes nothing")

		assert.Contains(t, o.ok(kind+" discard --yes", all[0].Ref), "Discarded 1 ")
		assert.Contains(t, o.ok(kind+" discard --yes --topic t0"), "Discarded 2 ")
		assert.Equal(t, []string{"m3"}, o.ids(kind))
	})
}

func TestListingThatIsCutShortSaysSo(t *testing.T) {
	onKinds(t, func(t *testing.T, o operator, kind string) {
		const n = 1200
		o.seed(kind, n, "no")
		short := o.expect(0, kind+" list")
		assert.Equal(t, 101, strings.Count(short.out, "\n"))
		assert.Contains(t, short.log, "more than these 100")
		assert.True(t, decoded[listResult](o, kind+" list --topic t1 --limit", fmt.Sprint(n/2-1)).Truncated)
		for _, limit := range []int{0, n} {
			whole := decoded[listResult](o, kind+" list --limit", fmt.Sprint(limit))
			assert.Len(t, whole.Entries, n)
			assert.False(t, whole.Truncated)
		}
	})
}

func TestRetrySendsOnTheChosenAlone(t *testing.T) {
	onKinds(t, func(t *testing.T, o operator, kind string) {
		o.seed(kind, 3, "no")
		if kind == "unrouted" {
			assert.Contains(t, o.expect(exitFailed, "unrouted retry --all").log, "still have no queue")
			o.bind("shop", "t1")
		}
		assert.Equal(t, map[string]int{"chosen": 2, "retried": 2}, decoded[map[string]int](o, kind+" retry --topic t1"))
		assert.Equal(t, []string{"m2"}, o.ids(kind))
		s := decoded[status](o, "status")
		assert.EqualValues(t, 2, s.Queues[0].Ready+s.Schemas[0].Outbox.Pending+s.Schemas[0].Intents.Open)
	})
}

func TestRetryOfManyKeepsTheirOrder(t *testing.T) {
	t.Parallel()
	o := migrated(t)
	o.seed("dead", 2005, "no")
	o.ok("dead retry --all")
	assert.Equal(t, 2005, o.count(`pgmq.q_shop where headers->>'messageId' = 'm' || msg_id`))
}

func TestRowIsParkedForEachDestinationApart(t *testing.T) {
	t.Parallel()
	o := migrated(t)
	o.seed("parked", 1, "no")
	o.sql(`update pgmill.outbox set progress = progress || jsonb_build_object('audit', progress->'default')`)
	o.ok("parked discard --yes pgmill/1/audit")
	require.Len(t, o.list("parked"), 1)
	assert.Equal(t, "pgmill/1/default", o.list("parked")[0].Ref)
}

// typing is a keyboard at which something happens while the operator thinks.
type typing func() string

func (t typing) Read(p []byte) (int, error) { return copy(p, t()), io.EOF }

func TestDiscardNeedsConsentAndTakesOnlyWhatWasAgreed(t *testing.T) {
	t.Parallel()
	o := migrated(t)
	o.seed("dead", 2, "no")
	assert.Contains(t, o.expect(exitUsage, "dead discard --all").log, "--yes")
	for _, answer := range []string{"", "\n", "n\n", "yes, but\n"} {
		o.keyboard = strings.NewReader(answer)
		assert.Contains(t, o.expect(exitFailed, "dead discard --all").log, "delete 2 dead letters from shop")
	}
	require.Len(t, o.list("dead"), 2)

	o.keyboard = typing(func() string {
		_, err := o.pool.Exec(t.Context(), `insert into pgmq.a_shop (msg_id, vt, headers) values (9, now(), '{"messageId": "late", "pgmill-reason": "no"}')`)
		assert.NoError(t, err)
		return "y\n"
	})
	o.ok("dead discard --all")
	assert.Equal(t, []string{"late"}, o.ids("dead"))
}

func TestConfigConfinesChangesToItsService(t *testing.T) {
	t.Parallel()
	o := migrated(t)
	o.ok("migrate --schema billing")
	o.sql(`select pgmq.create('billing')`)
	o.seed("dead", 1, "no")
	o.seed("parked", 1, "no")
	billing := o.withConfig("service: billing\noutbox: {schema: billing}")
	billing.ok("dead discard --all --yes")
	billing.ok("parked discard --all --yes")
	o.ok("parked discard --all --yes --schema billing")
	o.ok("dead discard --all --yes --queue billing")
	assert.Contains(t, billing.ok("status"), "1 dead letter, 0 unrouted messages, 1 parked row")
}

const hostile = "a\x1b]0;title\a\x1b[2J\r\b\t\x7f\u009b31m\u202e\u2066\u2028\U000e0041\nFORGED"

func assertInert(t *testing.T, text string) {
	t.Helper()
	assert.True(t, utf8.ValidString(text))
	assert.False(t, strings.ContainsAny(text, "\x1b\a\r\b\t\x7f\u009b\u202e\u2066\u2028\U000e0041"), "%q", text)
	assert.NotContains(t, text, "\nFORGED")
	assert.Contains(t, text, "FORGED")
}

func TestMessageTextCannotDriveTheTerminal(t *testing.T) {
	t.Parallel()
	o := migrated(t)
	for _, payload := range [][]byte{[]byte(hostile), {0, 0xff, 0x9b, 0x1b}} {
		o.sql(`delete from pgmill.intents`)
		o.sql(`insert into pgmill.intents (recorded_at, kept_at, heavy, state, id, topic, last_failure, metadata, payload)
			values (now(), now(), false, 'kept', $1::text, $1::text, $1::text, jsonb_build_object($1::text, $1::text), $2)`, hostile, payload)
		for _, line := range []string{"kept list", "kept show", "kept show --json", "trace", "trace --json"} {
			assertInert(t, o.ok(line, hostile))
		}
		got := o.list("kept")[0]
		assert.Equal(t, []any{hostile, hostile, hostile, payload}, []any{got.MessageID, got.Reason, got.Headers[hostile], got.Payload})
	}
	assertInert(t, o.expect(exitUsage, "status", hostile).log)
	assertInert(t, o.expect(exitUsage, "status --config", hostile).log)
}

func TestEscapingLeavesJSONItsValue(t *testing.T) {
	t.Parallel()
	rapid.Check(t, func(t *rapid.T) {
		text := rapid.String().Draw(t, "text")
		encoded, err := json.Marshal(text)
		require.NoError(t, err)
		var back string
		require.NoError(t, json.Unmarshal([]byte(display.Escape(string(encoded))), &back))
		assert.Equal(t, text, back)
	})
	assert.Equal(t, `größe 日本 \x9b`, display.Escape("größe 日本 \x9b"))
}

func TestInterruptAtTheQuestionChangesNothing(t *testing.T) {
	t.Parallel()
	o := migrated(t)
	o.seed("dead", 1, "no")
	ctx, interrupt := context.WithCancel(t.Context())
	got := execute(ctx, typing(func() string {
		interrupt()
		return "y\n"
	}), o.args("dead discard --all")...)
	assert.Equal(t, exitInterrupted, got.code)
	assert.Len(t, o.list("dead"), 1)
}

func TestCancelStopsIfMoreHaveComeIntoTheStateThanWereAgreed(t *testing.T) {
	t.Parallel()
	o := migrated(t)
	const fail = `update pgmq.q_shop set read_ct = 1, vt = now() + interval '1 hour', headers = '{"pgmill-settled": "1"}'`
	o.sql(`select pgmq.create('shop'); select pgmq.send('shop', '{}') from generate_series(1, 5); ` + fail + ` where msg_id = 1`)
	o.keyboard = typing(func() string {
		_, err := o.pool.Exec(t.Context(), fail)
		assert.NoError(t, err)
		return "y\n"
	})
	assert.Contains(t, o.expect(exitFailed, "cancel --state retrying").log, "5 messages match by now")
	assert.Equal(t, 5, o.count("pgmq.q_shop"))
}

func TestConfigSparesOtherServicesOfItsSchema(t *testing.T) {
	t.Parallel()
	o := migrated(t)
	o.sql(`create view owners as select unnest(array['', 'billing', 'shipping']) as name;
		insert into pgmill.outbox (service, topic, headers, payload) select name, 't', '{}', '' from owners;
		insert into pgmill.intent_timers (due_at, recorded_at, heavy, awaited, id, topic, metadata, payload)
			select now() + interval '1 day', now(), false, false, name || '/1', 't', jsonb_build_object('intentService', nullif(name, '')), '' from owners`)
	assert.Equal(t, "Cancelled 4 messages.\n", o.withConfig("service: billing").ok("cancel --all --yes"))
	assert.Len(t, o.list("", "--service", "shipping"), 2)
}

func TestCommandsAreChosenByTheirHandlingServiceAndAnUnsharedID(t *testing.T) {
	t.Parallel()
	o := migrated(t)
	o.sql(`insert into pgmill.services (name, transport, key_header) select unnest(array['accounts', 'billing']), 'local', '';
		insert into pgmill.intent_handlers (topic, runner, service, handles) values ('t', 'r', 'billing', true);
		insert into pgmill.intent_timers (due_at, recorded_at, heavy, awaited, id, topic, metadata, payload)
			select now() + interval '1 day', now(), false, false, name || '/trial', 't', '{}', '' from pgmill.services`)
	assert.Len(t, o.list("", "--service", "billing"), 2)
	assert.Empty(t, o.list("", "--service", "accounts"))
	assert.Equal(t, []string{"accounts/trial"}, o.withConfig("service: accounts").ids(""))
	for _, line := range []string{"list", "failures", "retry"} {
		assert.Contains(t, o.expect(exitFailed, line+" --service biling").log, "see pgmill services")
	}
	for _, line := range []string{"run-now trial", "cancel --yes --id trial"} {
		assert.Contains(t, o.expect(exitUsage, line).log, "accounts/trial, billing/trial")
	}
	assert.Contains(t, o.expect(exitFailed, "discard --yes billing/trial").log, "it is scheduled; use pgmill cancel or run-now")
	assert.Equal(t, "Started 1 message.\n", o.ok("run-now billing/trial"))

	assert.Equal(t, "The queue billing was not paused.\n", o.ok("resume billing"))
	assert.Equal(t, "Paused queue billing.\n", o.ok("pause billing"))
	assert.Equal(t, "The queue billing was paused already.\n", o.ok("pause billing"))
	assert.Equal(t, "Resumed queue billing.\n", o.ok("resume billing"))
}
