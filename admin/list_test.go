package admin_test

import (
	"encoding/json"
	"slices"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/admin"
	"github.com/pgmill/pgmill/internal/testenv"
	tt "github.com/pgmill/pgmill/internal/transporttest"
	"github.com/pgmill/pgmill/transport"
)

// fill queues the messages m1 to mn, on the keys k0 and k1 by turns.
func (w world) fill(n int) {
	w.Exec(`insert into pgmill.queue (service, topic, headers, message)
		select 'shop', 't', jsonb_build_object('messageId', 'm' || n, 'aggregateId', 'k' || n % 2), '{}' from generate_series(1, $1::int) as n`, n)
}

// bury makes the dead letters m1 to mn.
func (w world) bury(n int) {
	w.Exec(`insert into pgmill.queue_archive (enqueued_at, vt, read_ct, service, topic, headers, message)
		select now(), now(), 1, 'shop', 't', jsonb_build_object('messageId', 'm' || n, 'pgmill-reason', 'no'), '{}' from generate_series(1, $1::int) as n`, n)
}

// scatter puts three entries in each kind of table.
func (w world) scatter() (entries int) {
	w.fill(3)
	w.bury(3)
	w.Exec(`select pgmq.create('pgmill'), pgmq.create('unrouted');
		create view three as select n, jsonb_build_object('messageId', n::text, 'name', 't') as headers from generate_series(1, 3) as n;
		select pgmq.send('pgmill', '{"order": 42}'::jsonb, headers), pgmq.send('unrouted', '{}'::jsonb, headers) from three;
		select pgmill.publish('t', '{}') from three;
		insert into pgmq.a_pgmill (msg_id, vt, headers) select 10 + n, now(), headers || '{"pgmill-reason": "no"}' from three;
		insert into pgmill.intents (recorded_at, due_at, kept_at, heavy, id, topic, metadata, payload)
			select now(), now(), kept, false, (n + 10 * (kept is null)::int)::text, 't', '{}', '' from three, unnest(array[null, now()]) as kept;
		insert into pgmill.intent_timers (due_at, recorded_at, heavy, awaited, id, topic, metadata, payload)
			select now() + interval '1 day', now(), false, false, '=a/' || n, 't', '{}', '' from three;
		insert into pgmill.amqp_unrouted (service, broker, exchange, topic, headers, message) select 'shop', '', '', 't', headers, '' from three;
		insert into pgmill.sql_messages (uuid, topic, metadata) select n, topic, headers::json from three, unnest(array['t', 'unwanted']) as topic;
		insert into pgmill.sql_positions (topic, service) values ('t', 'shop')`)
	return 12 * 3
}

func (w world) pages(a *admin.Admin, f admin.Filter) (all []admin.Entry, cutShort int) {
	for {
		page := must(a.List(w.T.Context(), f))
		require.Empty(w.T, page.Errors)
		if all = append(all, page.Entries...); page.CutShort {
			cutShort++
		}
		if f.Cursor = page.Next; page.Next == "" {
			return all, cutShort
		}
	}
}

func TestPagesHaveEveryEntryOnceUnderARefOfItsOwn(t *testing.T) {
	w := newWorld(t, transport.PGMQQueue)
	n := w.scatter()
	all, _ := w.pages(w.Admin, admin.Filter{Limit: 2, WithMessage: true})
	require.Len(t, all, n)
	for _, e := range all {
		assert.Equal(t, []string{e.MessageID}, idsOf(w.all(admin.Filter{Refs: []string{e.Ref}})), e.Ref)
	}
	reversed, _ := w.pages(w.Admin, admin.Filter{Limit: 2, NewestFirst: true})
	assert.ElementsMatch(t, idsOf(all), idsOf(reversed))
	assert.Equal(t, []string{"m3", "m2", "m1"}, idsOf(w.all(admin.Filter{Schema: "pgmill", States: []admin.State{admin.Dead}, NewestFirst: true})))

	for want, f := range map[int]admin.Filter{
		0: {Refs: []string{}}, 3: {Payload: "42"}, 6: {Reason: "no", Before: time.Now().Add(time.Hour)}, 9: {Store: admin.Intents}, 12: {Service: "shop"},
	} {
		assert.Len(t, w.all(f), want, "%+v", f)
	}
	assert.Empty(t, w.all(admin.Filter{OlderThan: time.Hour}))
	assert.Empty(t, w.all(admin.Filter{Key: "'; -- \x00\xff", Search: "%", Refs: []string{"pgmill/\x00", "pgmill/99999999999999999999"}}))
	_, err := w.Get(t.Context(), "pgmill/99")
	assert.ErrorIs(t, err, admin.ErrNotFound)

	assert.Equal(t, admin.Result{Changed: 18}, w.apply(admin.Discard, admin.Filter{}))
	assert.Equal(t, admin.Result{Changed: 15, Skipped: 3}, w.apply(admin.Cancel, admin.Filter{}), "the log is shared")
}

func TestEveryQueryModeWorksBehindATransactionPooler(t *testing.T) {
	w := newWorld(t, transport.PGMQQueue)
	n := w.scatter()
	pooler := must(testenv.StartPgBouncer(t.Context(), w.URL))
	t.Cleanup(func() { pooler.Close() })
	for mode, v := range map[pgx.QueryExecMode]admin.Verb{
		pgx.QueryExecModeExec: admin.Retry, pgx.QueryExecModeSimpleProtocol: admin.RunNow, pgx.QueryExecModeCacheDescribe: admin.Retry,
	} {
		pool := testenv.Connect(t, pooler.URL(), func(c *pgxpool.Config) { c.ConnConfig.DefaultQueryExecMode, c.MaxConns = mode, 1 })
		w.Admin = must(admin.New(t.Context(), pool, admin.Config{}))
		all, _ := w.pages(w.Admin, admin.Filter{Limit: 7, WithMessage: true, Topic: "t", Since: time.Unix(0, 0)})
		assert.Len(t, all, n, mode)
		assert.Len(t, w.all(admin.Filter{Payload: "42"}), 3)
		assert.Empty(t, w.problems(admin.Unreadable))
		assert.Empty(t, must(w.Failures(t.Context(), admin.Filter{})).Errors)
		assert.Empty(t, must(w.Story(t.Context(), "1")).Errors)
		w.apply(v, admin.Filter{})
	}
}

func TestBadArgumentsAreRefused(t *testing.T) {
	w := newWorld(t, transport.Local)
	w.bury(1)
	for _, f := range []admin.Filter{in("asleep"), {Store: "attic"}, {Limit: -1}, {Cursor: "?"}, {Since: time.Unix(1<<50, 0)}} {
		_, err := w.List(t.Context(), f)
		assert.ErrorIs(t, err, pgmill.ErrConfig, "%+v", f)
	}
	_, err := w.Apply(t.Context(), admin.Discard, in("gone"), nil)
	assert.ErrorIs(t, err, pgmill.ErrConfig)
	_, err = w.Apply(t.Context(), "burn", admin.Filter{}, nil)
	assert.ErrorIs(t, err, pgmill.ErrConfig)
	assert.ErrorIs(t, w.Pause(t.Context(), admin.Pause{Name: "shop"}), pgmill.ErrConfig)
	_, err = admin.New(t.Context(), w.Pool, admin.Config{Schemas: []string{"other"}})
	assert.ErrorIs(t, err, pgmill.ErrNotMigrated)
	assert.Len(t, w.all(admin.Filter{}), 1)
}

func TestLargeTableGivesEstimatesAndShortPagesThatAddUp(t *testing.T) {
	w := newWorld(t, transport.Local)
	const n = 30_000
	w.fill(n)
	w.Exec(`update pgmill.queue set read_ct = 1, vt = now() + interval '1 hour', headers = headers || '{"pgmill-settled": "1"}' where msg_id = 2`)
	hasty := must(admin.New(t.Context(), w.Pool, admin.Config{Budget: time.Nanosecond}))
	patient := must(admin.New(t.Context(), w.Pool, admin.Config{Budget: time.Hour}))

	exact := must(patient.Count(t.Context(), admin.Filter{}))
	assert.Equal(t, map[admin.State]int64{admin.Ready: n / 2, admin.Blocked: n/2 - 1, admin.Retrying: 1}, exact.ByState)
	assert.False(t, exact.Estimated)
	rough := must(hasty.Count(t.Context(), admin.Filter{}))
	assert.True(t, rough.Estimated)
	assert.InEpsilon(t, n/2, rough.ByState[admin.Blocked], 0.35)
	assert.True(t, must(hasty.Overview(t.Context(), admin.Filter{})).Places[0].Estimated)

	found, cutShort := w.pages(hasty, admin.Filter{MessageID: "m29998"})
	require.Len(t, found, 1)
	assert.Positive(t, cutShort)
	assert.Equal(t, "pgmill:queue/2", must(patient.Get(t.Context(), found[0].Ref)).BlockedBy)
	story := must(hasty.Story(t.Context(), "m29998"))
	assert.True(t, story.CutShort)
	assert.Len(t, story.Entries, 1, "the newest rows are searched first")
}

func TestPageOfLargeMessagesEndsEarly(t *testing.T) {
	w := newWorld(t, transport.Local)
	w.fill(5)
	w.Exec(`update pgmill.queue set message = convert_to(repeat('x', 12 << 20), 'UTF8')`)
	page := must(w.List(t.Context(), admin.Filter{WithMessage: true}))
	assert.Len(t, page.Entries, 3)
	assert.Equal(t, []string{"m4", "m5"}, idsOf(w.all(admin.Filter{Cursor: page.Next})))
}

func TestOddRowsBreakNothing(t *testing.T) {
	w := newWorld(t, transport.PGMQQueue)
	w.Exec(`select pgmq.create('shop');
		create view odd as select row_number() over () as n, headers, at from unnest(array[null, 'null', '[1]', '"x"', '7',
			'{"pgmill-attempts": "many", "pgmill-settled": {}, "pgmill-awaits": [], "messageId": 7, "aggregateId": {}, "pgmill-reason": 1}',
			'{"pgmill-attempts": "99999999999", "pgmill-encoding": "rot13", "pgmill-reason": ""}',
			'{"default": 1}', '{"default": ["parked"]}', '{"default": {"due": "soon", "claims": "x", "attempts": 1.5}}',
			'{"default": {"parked": "infinity", "due": "infinity", "attempts": -1, "error": {}}}']::jsonb[]) as headers,
			unnest(array['infinity', '-infinity', '200000-01-01', '4000-01-01 BC']::timestamptz[]) as at;
		insert into pgmq.q_shop (read_ct, enqueued_at, vt, headers, message) select n % 2, at, at, headers, headers from odd;
		insert into pgmq.a_shop (msg_id, enqueued_at, archived_at, vt, headers) select 100 + n, at, at, at, headers from odd;
		insert into pgmill.outbox (created_at, due_at, topic, headers, payload, progress) select at, at, '', coalesce(headers, '1'), '', headers from odd;
		insert into pgmill.destinations (service, name, slot, address, key_header) values ('', 'default', 'default', '', 'it''s {{lane}}');
		insert into pgmill.intents (recorded_at, due_at, heavy, id, topic, metadata, payload) select at, at, false, n, 't', coalesce(headers, '1'), '' from odd;
		insert into pgmill.sql_messages (uuid, topic, created_at, metadata) select '', 't', at, headers::json from odd union all select '', 't', now(), '{"a": "\u0000"}'`)
	all := w.all(admin.Filter{States: admin.States(), WithMessage: true})
	assert.GreaterOrEqual(t, len(all), 5*44+1)
	must(json.Marshal(all))
	assert.EqualValues(t, len(all), must(w.Count(t.Context(), in(admin.States()...))).Total)
	assert.Empty(t, w.problems(admin.Unreadable))
	assert.Empty(t, must(w.Failures(t.Context(), admin.Filter{})).Errors)
	for _, v := range []admin.Verb{admin.RunNow, admin.Retry, admin.Cancel, admin.Discard} {
		assert.Positive(t, w.apply(v, admin.Filter{}).Changed, v)
	}
	assert.Empty(t, slices.DeleteFunc(w.all(admin.Filter{}), func(e admin.Entry) bool { return e.State == admin.Running }))
}

func TestFailuresAreGroupedWithoutIDsAndNumbers(t *testing.T) {
	w := newWorld(t, transport.Local)
	w.Exec(`insert into pgmill.queue_archive (enqueued_at, vt, read_ct, service, topic, headers, message)
		select now(), now(), 1, 'shop', 't', jsonb_build_object('pgmill-reason', reason, 'pgmill-handler', handler), '' from (values
			('order-7 of ada@example.com took 1.5s', 'a'), (E'019b7c3e-aaaa-7bbb-8ccc-d0d0d0d0d0d0 of b.c@d.org took 30ms\ngoroutine', 'a'),
			('order-8 of ada@example.com took 2s', null), ('card declined', 'a')) as failure (reason, handler)`)
	groups := must(w.Failures(t.Context(), admin.Filter{})).Groups
	require.Len(t, groups, 3)
	assert.Equal(t, []any{int64(2), "# of # took #", "a", admin.Dead}, []any{groups[0].Count, groups[0].Pattern, groups[0].Handler, groups[0].State})
	for _, g := range groups {
		assert.Len(t, w.all(admin.Filter{Group: g.ID}), int(g.Count))
	}
}

func TestLogsBacklogAndUnroutedMessagesAreShown(t *testing.T) {
	w := newWorld(t, transport.SQL)
	w.Applying("h", w.Topic).Consume().Stop()
	publisher := w.Open("other").Publisher()
	require.NoError(t, publisher.Publish(w.Topic, tt.Event("wanted", "a")))
	require.NoError(t, publisher.Publish(w.Other, tt.Event("unwanted", "a")))
	w.await(map[string]admin.State{"wanted": admin.Ready, "unwanted": admin.Unrouted})
	unserved := w.problems(admin.Unserved)
	require.Len(t, unserved, 1)
	assert.Equal(t, []string{"wanted"}, idsOf(w.all(unserved[0].Filter)))
	assert.Equal(t, admin.Result{Skipped: 1}, w.apply(admin.Retry, admin.Filter{}))

	w.Applying("h", w.Topic, "other", w.Other).Consume()
	w.await(map[string]admin.State{})
}

func TestAgeIsMeasuredFromWhenTheOperatorAgreed(t *testing.T) {
	w := newWorld(t, transport.Local)
	w.bury(2)
	w.Exec(`update pgmill.queue_archive set archived_at = now() - msg_id * interval '90 minutes'`)
	f := admin.Filter{OlderThan: time.Hour, AsOf: time.Now().Add(-time.Hour)}
	assert.Equal(t, admin.Result{Changed: 1}, w.apply(admin.Discard, f))
	assert.Equal(t, []string{"m1"}, idsOf(w.all(admin.Filter{})))
}

func TestTimersArePagedInAnyDateStyle(t *testing.T) {
	w := newWorld(t, transport.PGMQQueue)
	w.scatter()
	config := w.Pool.Config()
	config.ConnConfig.RuntimeParams["datestyle"] = "SQL, DMY"
	pool := must(pgxpool.NewWithConfig(t.Context(), config))
	defer pool.Close()
	timers, _ := w.pages(must(admin.New(t.Context(), pool, admin.Config{})), admin.Filter{States: []admin.State{admin.Scheduled}, Limit: 2})
	assert.Len(t, timers, 3)
}
