package console

import (
	"context"
	"log/slog"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/admin"
	"github.com/pgmill/pgmill/envelopemarshal"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/service"
	"github.com/pgmill/pgmill/transport"
)

func TestRetryCoversAllThatMatchInOrderAndShowsProgress(t *testing.T) {
	s := newSite(t)
	s.bury(1, 1100, "gateway timeout")
	s.bury(1101, 1102, "declined")
	listing := s.get("messages?q=gateway")
	assert.Equal(t, pageSize, strings.Count(listing, "<tr data-row>"))
	second := s.get(s.target(listing, "Next page"))
	assert.Contains(t, second, "m-51")
	assert.NotContains(t, second, "m-50")

	question := s.get(s.target(second, "Retry 1,100"))
	s.patience = 0
	progress := s.expect(http.StatusOK, "POST", s.target(question, "Retry 1,100 messages"))
	assert.Regexp(t, `(?s)Working.*Retried (\d+|1,000) messages.*Done.*Retried 1,100 messages`, progress)

	rows, _ := s.pool.Query(t.Context(), `select message::int from pgmq.q_orders order by msg_id`)
	queued, err := pgx.CollectRows(rows, pgx.RowTo[int])
	require.NoError(t, err)
	assert.Len(t, queued, 1100)
	assert.IsIncreasing(t, queued)
	assert.Equal(t, 2, s.count(admin.Dead))
	assert.Regexp(t, `change" user=on-call from=\S+ action=retry target=\S+q=gateway" changed=1100 skipped=0`, s.log.String())
}

func TestDeletingNeedsItsQuestionAndTouchesOnlyWhatThatCounted(t *testing.T) {
	s := newSite(t)
	s.bury(1, 3, "declined")
	for _, do := range []string{"discard", "cancel", "remove-destination", "release-queue"} {
		assert.Contains(t, s.expect(http.StatusBadRequest, "POST", "change?do="+do), "must be confirmed")
	}
	question := s.get(s.target(s.get("failures"), "Discard all"))
	s.bury(4, 5, "declined")
	assert.Equal(t, "Discarded 3 messages.", s.post(s.target(question, "Discard 3 messages")))
	assert.Equal(t, 2, s.count(admin.Dead))

	assert.Contains(t, s.get("confirm?do=discard&ref="), "Nothing to do", "nothing is ticked")
	assert.Equal(t, "Nothing was changed.", s.post(discardAll+"&ref="))
	assert.Equal(t, "Discarded 1 message.", s.post(s.target(s.get("confirm?do=discard&ref=&ref=orders/5"), "Discard 1 message")))
}

func TestItAsksAgainIfMoreHaveComeIntoTheChosenState(t *testing.T) {
	s := newSite(t)
	s.sql(`select pgmq.send('orders', '1'::jsonb), pgmq.send('orders', '2'::jsonb, 3600)`)
	question := s.get("confirm?do=cancel&state=ready")
	s.post("change?do=run-now")
	again := s.expect(http.StatusConflict, "POST", s.target(question, "Cancel 1 message"))
	assert.Equal(t, 2, s.count(admin.Ready))
	assert.Equal(t, "Cancelled 2 messages.", s.post(s.target(again, "Cancel 2 messages")))
}

func TestAgeIsMeasuredFromTheQuestion(t *testing.T) {
	s := newSite(t)
	s.bury(1, 2, "declined")
	s.sql(`update pgmq.a_orders set archived_at = now() - case msg_id when 1 then interval '5 hours' else '150 minutes' end`)
	var asked time.Time
	require.NoError(t, s.pool.QueryRow(t.Context(), `select now() - interval '1 hour'`).Scan(&asked))
	assert.Equal(t, "Discarded 1 message.", s.post(discardAll+"&older=2h&asof="+asked.UTC().Format(time.RFC3339)))
}

func TestPauseRecordsAndLogsWhoDidIt(t *testing.T) {
	s := newSite(t)
	assert.Contains(t, s.post(s.target(s.get(""), "Pause")), "Paused queue “orders”")
	assert.Contains(t, s.get(""), "By on-call")
	s.post(s.target(s.get(""), "Resume"))
	assert.Contains(t, s.get(""), "Nothing needs you")
	s.expect(http.StatusNotFound, "POST", "change?do=pause&kind=queue&name=nowhere")
	assert.Regexp(t, `(?s)user=on-call.*action=pause.*name=orders.*user=on-call.*action=resume.*ERROR.*user=on-call.*name=nowhere`, s.log.String())
}

type (
	Sold    struct{ N int }
	Invoice struct{}
)

func TestSchedulesReplayDestinationsAndQueuesOfAService(t *testing.T) {
	s := newSite(t)
	ctx := t.Context()
	contracts := envelopemarshal.MustNew(envelopemarshal.Contract[Sold]("shop.sold", 1), envelopemarshal.Contract[Invoice]("shop.invoice", 1))
	svc, err := service.New(ctx, testenv.Connect(t, s.url), contracts, transport.Config{Service: "shop"}, service.WithLogger(slog.New(slog.DiscardHandler)))
	require.NoError(t, err)
	service.On(svc, "count", func(context.Context, *Sold) error { return nil })
	service.Handle(svc, func(context.Context, *Invoice) error { return nil })
	svc.Schedule("invoices", "@every 1000h", Invoice{})
	ended := make(chan error, 1)
	go func() { ended <- svc.Run(ctx) }()
	t.Cleanup(func() { assert.NoError(t, <-ended) })
	shows := func(page, text string) {
		testenv.Eventually(t, page+" to show "+text, func() bool { return strings.Contains(s.get(page), text) })
	}
	answer := func(question, yes string) string { return s.post(s.target(s.get(question), yes)) }

	shows("timers", "never")
	answer(s.target(s.get("timers"), "Run now"), "Run now")
	shows("timers", "./message?id=")

	require.NoError(t, svc.Publish(ctx, Sold{1}, service.ID("sale-1")))
	shows("message?id=sale-1", "It was delivered")
	assert.Contains(t, s.get("message?id=sale-1&ref=shop/99"), "Applied by <strong>count")
	assert.Contains(t, s.get(s.target(s.get("services"), "Replay events")), `name="handler" value="count"`)
	for _, pause := range []string{"destination&name=shop/default", "command&name=shop.invoice", "schedule&name=shop/invoices"} {
		s.post("change?do=pause&kind=" + pause)
	}
	assert.Equal(t, 3, strings.Count(s.get("services")+s.get("timers"), ">Resume<"))
	s.expect(http.StatusConflict, "POST", "change?do=remove-destination&confirmed=yes&schema=pgmill&service=shop&name=default")
	require.NoError(t, svc.Publish(ctx, Sold{2}))
	require.NoError(t, svc.Close())

	assert.Contains(t, s.get("confirm?do=replay&service=shop"), "Nothing to replay")
	assert.Equal(t, "Queued 1 event for “shop”.", answer("confirm?do=replay&service=shop&handler=count", "Replay 1 event"))

	release := s.target(s.get("services"), "Release queue")
	assert.Contains(t, s.get(release), "keeps its ")
	answer(release, "Release queue")
	bindings, err := s.admin.Bindings(ctx)
	require.NoError(t, err)
	assert.Empty(t, bindings["shop"])

	remove := s.target(s.get("services"), "Remove")
	assert.Contains(t, s.get(remove), " waiting, which will never reach it")
	answer(remove, "Remove destination")
	assert.NotContains(t, s.get("services"), "Outbox destinations")
}
