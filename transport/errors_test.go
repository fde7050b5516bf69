package transport_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/testenv"
	tt "github.com/pgmill/pgmill/internal/transporttest"
	"github.com/pgmill/pgmill/transport"
)

type appError struct{ text string }

func (e *appError) Error() string { return e.text }

func TestWhateverAHandlerDoesEndsAsADeadLetterWithItsReason(t *testing.T) {
	t.Parallel()
	w := tt.NewWorld(t, subject(transport.Local))
	cases := map[string]struct {
		handle   func(ctx context.Context) error
		reason   string
		attempts int
	}{
		"nil pointer": {func(context.Context) error { var e *appError; return e }, "*transport_test.appError", 3},
		"no text":     {func(context.Context) error { return &appError{} }, "without a message", 3},
		"panic":       {func(context.Context) error { panic("out of stamps") }, "out of stamps", 3},
		"marked":      {func(context.Context) error { return errors.New("hopeless") }, "says the middleware: hopeless", 1},
		"tenant's database": {func(ctx context.Context) error {
			config, _ := pgx.ParseConfig(w.URL)
			config.Database = "no_such_tenant"
			_, err := pgx.ConnectConfig(ctx, config)
			return err
		}, "no_such_tenant", 3},
		"out of a resource": {func(ctx context.Context) error {
			_, err := w.Pool.Exec(ctx, `do $$ begin raise configuration_limit_exceeded; end $$`)
			return err
		}, "53400", 3},
		"someone else's outage": {func(context.Context) error { return failure.Outage(io.EOF) }, "EOF", 3},
	}
	r := w.Open(w.Service)
	r.Router.AddMiddleware(middleware.Recoverer, func(next message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			produced, err := next(msg)
			if msg.UUID == "marked" {
				err = pgmill.Permanent(fmt.Errorf("says the middleware: %w", err))
			}
			return produced, err
		}
	})
	r.On(w.Topic, func(msg *message.Message) error { return cases[msg.UUID].handle(msg.Context()) }).Start()

	for id := range cases {
		w.Commit(w.Topic, tt.Event(id, id))
	}
	for _, letter := range tt.AwaitEntries(t, r.DeadLetters(), len(cases)) {
		assert.Contains(t, letter.Reason, cases[letter.MessageID].reason)
		assert.Equal(t, cases[letter.MessageID].attempts, letter.Attempts, letter.MessageID)
	}
}

func TestMiddlewareThatRefusesAMessageIsHeardThroughReportErrors(t *testing.T) {
	t.Parallel()
	w := tt.NewWorld(t, subject(transport.Local))
	r := w.Open(w.Service)
	r.Router.AddMiddleware(pgmill.ReportErrors, func(message.HandlerFunc) message.HandlerFunc {
		return func(*message.Message) ([]*message.Message, error) {
			return nil, pgmill.Permanent(errors.New("no tenant"))
		}
	})
	r.On(w.Topic, tt.Apply("book")).Start()
	w.Commit(w.Topic, tt.Event("1", "k"))
	letter := tt.AwaitEntries(t, r.DeadLetters(), 1)[0]
	assert.Equal(t, []any{"no tenant", 1}, []any{letter.Reason, letter.Attempts})
}

func TestPostgresStoppedBehindAPoolerUsesNoAttempt(t *testing.T) {
	t.Parallel()
	w := tt.NewWorld(t, subject(transport.Local))
	direct := w.Pool
	proxy, err := testenv.StartProxy(w.URL)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, proxy.Close()) })
	pooler, err := testenv.StartPgBouncer(t.Context(), proxy.URL())
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, pooler.Close()) })
	pooled := testenv.Connect(t, pooler.URL(), func(c *pgxpool.Config) { c.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeExec })

	w.Pool, w.Tune = pooled, func(c *transport.Config) { c.Consumer.MaxDeliveries = 1 }
	var cut sync.Once
	r := w.Open(w.Service).On(w.Topic, func(msg *message.Message) error {
		if msg.UUID == "0/20" {
			cut.Do(proxy.Cut)
		}
		ctx, cancel := context.WithTimeout(msg.Context(), time.Second)
		defer cancel()
		_, err := pooled.Exec(ctx, `insert into effects (consumer, id) values ('book', $1)`, msg.UUID)
		return err
	}).Consume()
	w.Pool = direct

	require.NoError(t, r.Publisher().Publish(w.Topic, tt.Series(10, 0, 120)...))
	testenv.Eventually(t, "the outage is noticed", func() bool { return r.Log.Has("Cannot handle messages") })
	require.Error(t, r.Check(t.Context()))
	proxy.Resume()
	w.Await(`select count(distinct id) = 120 from effects`)
	tt.AwaitEntries(t, r.DeadLetters(), 0)
	testenv.Eventually(t, "the transport is healthy again", func() bool { return r.Check(t.Context()) == nil })
}

func TestClosingDuringStartUpIsNoError(t *testing.T) {
	t.Parallel()
	w := tt.NewWorld(t, subject(transport.Local))
	for _, closeRouter := range []bool{true, false} {
		r := w.Applying("book", w.Topic)
		tx, err := w.Pool.Begin(t.Context())
		require.NoError(t, err)
		_, err = tx.Exec(t.Context(), `lock table pgmill.replicas`)
		require.NoError(t, err)
		stopped := make(chan error, 1)
		go func() { stopped <- r.Run(t.Context(), r.Router) }()
		tt.Receive(t, r.Router.Running())
		if closeRouter {
			assert.NoError(t, r.Router.Close())
		} else {
			assert.NoError(t, r.Close())
		}
		assert.NoError(t, tt.Receive(t, stopped))
		require.NoError(t, tx.Rollback(t.Context()))
	}
}

func TestLookingIntoAQueueMakesNoSuspects(t *testing.T) {
	t.Parallel()
	const concurrency = 4
	w := tt.NewWorld(t, subject(transport.PGMQQueue))
	var together sync.WaitGroup
	together.Add(concurrency)
	handle := func(msg *message.Message) error {
		together.Done()
		together.Wait()
		return nil
	}
	first := w.Open(w.Service).On(w.Topic, handle).Consume()
	first.Stop()
	r := w.Open(w.Service).On(w.Topic, handle)
	require.NoError(t, r.Publisher().Publish(w.Topic, tt.Series(concurrency, 0, concurrency)...))
	for range 3 {
		w.Exec(`select * from pgmq.read($1::text, 0, 100)`, w.Service)
	}
	w.Await(`select count(*) = $1 from `+w.Queue()+` where read_ct = 3`, concurrency)

	r.Consume()
	w.Await(`select count(*) = 0 from ` + w.Queue())
}
