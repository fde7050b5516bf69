package admin_test

import (
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/admin"
	"github.com/pgmill/pgmill/internal/testenv"
	tt "github.com/pgmill/pgmill/internal/transporttest"
	"github.com/pgmill/pgmill/outboxforwarder"
	"github.com/pgmill/pgmill/transport"
)

func retaining(c *transport.Config) { c.Forwarder.Retention = time.Hour }

// noting returns a handler that has no inbox, and so shows every repeat.
func (w world) noting(name string) message.NoPublishHandlerFunc {
	return func(msg *message.Message) error {
		_, err := w.Pool.Exec(msg.Context(), `insert into effects (consumer, id) values ($1, $2)`, name, msg.UUID)
		return err
	}
}

func TestReplayLetsANewHandlerCatchUpAndNobodyElseSeeAnything(t *testing.T) {
	onBothQueues(t, func(t *testing.T, w world) {
		w.Tune = retaining
		w.Open("neighbour").On(w.Topic, w.noting("neighbour")).Consume()
		old := w.Open(w.Service).On(w.Topic, w.noting("old")).On(w.Other, w.noting("old")).Start()
		series := tt.Series(3, 0, 21)
		w.Commit(w.Topic, series[:10]...)
		w.Commit(w.Other, series[10:20]...)
		w.AwaitSeries("old", series[:20])
		w.await(map[string]admin.State{})
		old.Stop()
		w.Applying("new", w.Topic, "new too", w.Other).On(w.Topic, w.noting("old")).On(w.Other, w.noting("old")).Start()

		for range 2 {
			result := must(w.Replay(t.Context(), admin.Replay{Service: w.Service}, nil))
			assert.Equal(t, admin.Result{Changed: 20}, result, "each once, although several tables have it")
			w.await(map[string]admin.State{})
		}
		w.AwaitSeries("new", series[:10])
		w.AwaitSeries("new too", series[10:20])
		w.Commit(w.Topic, series[20])
		w.AwaitSeries("old", series)
		w.AwaitSeries("neighbour", append(series[:10:10], series[20]))
		w.await(map[string]admin.State{})

		only := admin.Replay{Service: w.Service, Topics: []string{w.Topic}, DryRun: true}
		assert.Equal(t, admin.Result{Changed: 10, Skipped: 1}, must(w.Replay(t.Context(), only, nil)))
		only.Handlers = []string{"new"}
		assert.Equal(t, admin.Result{Changed: 11}, must(w.Replay(t.Context(), only, nil)))
		only.Before = time.Now().Add(-time.Hour)
		assert.Zero(t, must(w.Replay(t.Context(), only, nil)))
		assert.Empty(t, w.all(admin.Filter{}))

		for _, wrong := range []admin.Replay{{Service: w.Service, Topics: []string{"nobody's"}}, {Service: w.Service, Handlers: []string{"newer"}}} {
			_, err := w.Replay(t.Context(), wrong, nil)
			assert.ErrorIs(t, err, pgmill.ErrConfig)
		}
	})
}

func TestResendSendsTheSameNumberEachTime(t *testing.T) {
	w := newWorld(t, transport.Local)
	w.Tune = retaining
	w.Applying("h", w.Topic).Start()
	w.Commit(w.Topic, tt.Series(2, 0, 6)...)
	outbox := must(outboxforwarder.NewAdmin(w.Pool, ""))
	for round := 1; round <= 3; round++ {
		w.Await(`select count(*) = $1::int from pgmill.outbox_sent`, 6*round)
		assert.EqualValues(t, 6, must(outbox.Resend(t.Context(), outboxforwarder.Filter{})))
	}
}

func TestStoryTellsWhereAMessageWasWhoAppliedItAndWhatItCaused(t *testing.T) {
	w := newWorld(t, transport.PGMQQueue)
	w.Tune = retaining
	w.Applying("book", w.Topic).On(w.Topic, func(msg *message.Message) error {
		return w.Write(msg.Context(), w.Other, tt.Event("paid", "a"))
	}, w.Inbox.Middleware("charge")).Start()
	w.Commit(w.Topic, tt.Event("placed", "a"))
	w.await(map[string]admin.State{"paid": admin.Unrouted})

	story := must(w.Story(t.Context(), "placed"))
	require.Len(t, story.Entries, 2)
	assert.Equal(t, []any{admin.Outbox, admin.Queue, w.Service}, []any{story.Entries[0].Store, story.Entries[1].Store, story.Entries[1].Service})
	require.Len(t, story.Marks, 2)
	assert.ElementsMatch(t, []string{"book", "charge"}, []string{story.Marks[0].Consumer, story.Marks[1].Consumer})
	require.Len(t, story.Caused, 1)
	assert.Equal(t, admin.Unrouted, story.Caused[0].State)
	assert.Equal(t, "placed", must(w.Story(t.Context(), "paid")).CausedBy)
	assert.Equal(t, admin.Story{MessageID: "unknown"}, must(w.Story(t.Context(), "unknown")))
}

func TestServicesShowWhoRunsWhatAndWhatWaitsForThem(t *testing.T) {
	onBothQueues(t, func(t *testing.T, w world) {
		old, kept := w.Applying("kept", w.Topic, "removed", w.Topic).Start(), w.Applying("kept", w.Topic).Start()
		s := must(w.Services(t.Context()))[0]
		assert.Equal(t, []any{w.Service, w.Transport, w.Service, []string{w.Topic}, 2, 2, "default"},
			[]any{s.Name, s.Transport, s.Queue, s.Subscriptions, len(s.Replicas), len(s.Handlers), s.Destinations[0].Name})

		old.Stop()
		w.Commit(w.Topic, tt.Event("first", "a"), tt.Event("second", "a"))
		w.await(map[string]admin.State{"first": admin.Blocked, "second": admin.Blocked})
		assert.ErrorIs(t, w.RemoveDestination(t.Context(), s.Destinations[0]), admin.ErrServed)
		kept.Stop()
		assert.Equal(t, []string{"removed"}, w.one("first").Awaits)
		assert.Contains(t, w.problems(admin.AwaitsHandler)[0].Text, `handler "removed"`)

		w.Commit(w.Topic, tt.Event("third", "a"))
		testenv.Eventually(t, "an unserved destination and queue", func() bool { return len(w.problems(admin.Unserved)) == 2 })
		require.NoError(t, w.RemoveDestination(t.Context(), s.Destinations[0]))
		assert.ErrorIs(t, w.RemoveDestination(t.Context(), s.Destinations[0]), admin.ErrNotFound)
	})
}

// recordHandlers records services on a transport, each with the same new handlers of topic t.
func (w world) recordHandlers(transportName string, services, handlers []string) {
	w.Exec(`insert into pgmill.services (name, transport, key_header) select unnest($1::text[]), $2::text, ''`, services, transportName)
	w.Exec(`insert into pgmill.handlers (service, topic, handler)
		select service, 't', handler from unnest($1::text[]) as service, unnest($2::text[]) as handler`, services, handlers)
}

// sent keeps a delivered event of topic t, whose id is its writer's name.
func (w world) sent(writers ...string) {
	w.Exec(`insert into pgmill.outbox_sent (id, created_at, service, topic, headers, payload)
		select n, now(), writer, 't', jsonb_build_object('messageId', writer), '{}' from unnest($1::text[]) with ordinality as w (writer, n)`, writers)
}

func TestReplayKeepsALocalServicesEventsToItself(t *testing.T) {
	w := newWorld(t, transport.Local)
	w.sent("north", "south", "shop")
	w.recordHandlers(transport.Local, []string{"north", "south"}, []string{"totals"})
	w.recordHandlers(transport.SQL, []string{"reports"}, []string{"totals"})
	for service, want := range map[string]string{"north": "north", "reports": "shop"} {
		must(w.Replay(t.Context(), admin.Replay{Service: service}, nil))
		assert.Equal(t, []string{want}, idsOf(w.all(admin.Filter{Place: service})))
	}
}

func TestReplayBroadcastsNothingAgain(t *testing.T) {
	w := newWorld(t, transport.Local)
	w.sent("shop")
	w.recordHandlers(transport.Local, []string{"shop"}, []string{"totals", "pgmill.broadcast.t"})
	must(w.Replay(t.Context(), admin.Replay{Service: "shop"}, nil))
	var only string
	require.NoError(t, w.Pool.QueryRow(t.Context(), `select headers->>'pgmill-only' from pgmill.queue`).Scan(&only))
	assert.Equal(t, "totals", only)
}

func TestReplayOfEventsFromBeforeTheUpgradeNeedsItsHandlersNamed(t *testing.T) {
	w := newWorld(t, transport.Local)
	w.sent("shop")
	w.Exec(`update pgmill.migrations set applied_at = now() where version >= 8`)
	w.recordHandlers(transport.Local, []string{"shop"}, []string{"charge", "totals"})
	_, err := w.Replay(t.Context(), admin.Replay{Service: "shop"}, nil)
	require.ErrorIs(t, err, pgmill.ErrConfig)
	assert.Empty(t, w.all(admin.Filter{}))
	assert.Equal(t, admin.Result{Changed: 1}, must(w.Replay(t.Context(), admin.Replay{Service: "shop", Handlers: []string{"totals"}}, nil)))
}
