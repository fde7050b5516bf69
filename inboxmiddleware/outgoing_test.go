package inboxmiddleware_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/internal/txctx"
	"github.com/pgmill/pgmill/outboxforwarder"
	"github.com/pgmill/pgmill/pgmqpubsub"
)

// withOutbox replaces the inbox with one that has an outbox.
func (f *fixture) withOutbox() *outboxforwarder.Publisher {
	outbox, err := outboxforwarder.NewPublisher(f.observer, outboxforwarder.PublisherConfig{}, nil)
	require.NoError(f.t, err)
	f.open(f.url, inboxmiddleware.Config{Outbox: outbox})
	return outbox
}

func (f *fixture) forwarder(to message.Publisher) *outboxforwarder.Forwarder {
	forwarder, err := outboxforwarder.NewForwarder(f.observer, outboxforwarder.Config{
		Destinations: []outboxforwarder.Destination{{Name: "test", Publisher: to}},
	}, nil)
	require.NoError(f.t, err)
	f.t.Cleanup(func() { assert.NoError(f.t, forwarder.Close()) })
	return forwarder
}

// outgoing empties the outbox, and describes what was in it.
func (f *fixture) outgoing() (sent []string) {
	described := make(chan string, 16)
	_, err := f.forwarder(outboxforwarder.Func(func(_ context.Context, topic string, msg *message.Message) error {
		described <- fmt.Sprintf("%s on %s, caused by %q", msg.UUID, topic, msg.Metadata.Get("causation_id"))
		return nil
	})).ForwardOnce(f.t.Context())
	require.NoError(f.t, err)
	for len(described) > 0 {
		sent = append(sent, <-described)
	}
	return sent
}

func TestPublishedAndReturnedMessagesCommitWithTheMark(t *testing.T) {
	inEveryMode(t, func(t *testing.T, f *fixture, mode string) {
		outbox := f.withOutbox()
		pubSub := gochannel.NewGoChannel(gochannel.Config{}, nil)
		router, outcomes := newRouter(t)
		router.AddHandler("book", "in", pubSub, "out", outbox, func(msg *message.Message) ([]*message.Message, error) {
			err := outbox.Publish("aside", message.NewMessageWithContext(msg.Context(), "published", nil))
			if msg.Metadata.Get("fail") != "" {
				err = errBoom
			}
			return []*message.Message{newMessage("returned"), msg}, err
		}).AddMiddleware(f.Middleware("test", f.options(mode)...), middleware.Timeout(time.Minute))
		run(t, router)

		failing := newMessage("m")
		failing.Metadata.Set("fail", "yes")
		require.NoError(t, pubSub.Publish("in", failing))
		require.ErrorIs(t, receive(t, outcomes), errBoom)
		assert.Empty(t, f.outgoing())

		require.NoError(t, pubSub.Publish("in", newMessage("m"), newMessage("m")))
		require.NoError(t, errors.Join(receive(t, outcomes), receive(t, outcomes)))
		assert.ElementsMatch(t, []string{
			`published on aside, caused by "m"`, `returned on out, caused by "m"`, `m on out, caused by ""`,
		}, f.outgoing())
	})
}

func TestAReturnedMessageWithNowhereToGoIsAnError(t *testing.T) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{})
	reply := func(msg *message.Message) ([]*message.Message, error) {
		return []*message.Message{newMessage("reply")}, writeID(msg)
	}
	produced, err := f.Middleware("test")(reply)(newMessage("m"))
	assert.ErrorIs(t, err, inboxmiddleware.ErrNoOutbox)
	assert.Empty(t, produced)

	f.withOutbox()
	_, err = f.Middleware("test")(reply)(newMessage("m"))
	assert.ErrorContains(t, err, "publish topic")
	f.requireNothingApplied()
}

func TestTheForwarderParksOnlyWhatTheReceiverRefuses(t *testing.T) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{})
	outbox := f.withOutbox()
	require.NoError(t, pgmill.InTx(t.Context(), f.pool, func(ctx context.Context, _ pgx.Tx) (err error) {
		for _, move := range []MovedV2{{"a", 1}, {"a", 2}, {"b", 1}, {"a", 3}, {"b", 2}} {
			msg := marshal(t, move)
			msg.SetContext(ctx)
			err = errors.Join(err, outbox.Publish("parcels.moved", msg))
		}
		return err
	}))
	refusals := 0
	forwarder := f.forwarder(f.receiver(inboxmiddleware.On("move", func(ctx context.Context, m *MovedV2) error {
		if *m == (MovedV2{"a", 2}) {
			refusals++
			return pgmill.Permanent(errBoom)
		}
		return writeMove(ctx, m)
	})))

	delivered, _ := forwarder.ForwardOnce(t.Context())
	assert.Equal(t, 3, delivered)
	assert.Equal(t, 1, refusals)
	assert.ElementsMatch(t, []string{"a1", "b1", "b2"}, f.effects())
	stats, err := forwarder.Stats(t.Context())
	require.NoError(t, err)
	assert.EqualValues(t, 1, stats.Parked)
}

// onQueue returns a fixture whose database has a message in the queue "in".
func onQueue(t *testing.T, msgs ...*message.Message) *fixture {
	f := newFixtureAt(t, testenv.URL(t), inboxmiddleware.Config{})
	pub, err := pgmqpubsub.NewPublisher(f.pool, pgmqpubsub.PublisherConfig{}, nil)
	require.NoError(t, err)
	require.NoError(t, errors.Join(pub.Publish("in", msgs...), pub.Close()))
	return f
}

func TestTheHandlersErrorIsTheDeadLettersReason(t *testing.T) {
	t.Parallel()
	f := onQueue(t, newMessage("m"))
	sub, err := pgmqpubsub.NewSubscriber(f.pool, pgmqpubsub.SubscriberConfig{}, nil)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, sub.Close()) })
	router, err := message.NewRouter(message.RouterConfig{}, watermill.NopLogger{})
	require.NoError(t, err)
	router.AddConsumerHandler("book", "in", sub, func(*message.Message) error { return pgmill.Permanent(errBoom) }).
		AddMiddleware(f.Middleware("test"))
	run(t, router)

	var dead []pgmqpubsub.Entry
	testenv.Eventually(t, "a dead letter", func() bool {
		dead, err = pgmqpubsub.NewAdmin(f.observer).DeadLetters(t.Context(), pgmqpubsub.Filter{})
		return err != nil || len(dead) > 0
	})
	require.NoError(t, err)
	assert.Equal(t, "boom", dead[0].Reason)
	f.requireNothingApplied()
}

func TestAKillBetweenCommitAndAckLeavesOneRowAndOneEvent(t *testing.T) {
	t.Parallel()
	f := onQueue(t, newMessage("m"))
	first := testenv.StartChild(t, "service", f.url, "hang")
	first.WaitLine("committed")
	first.Kill()
	const queued = `select count(*) from pgmq.q_in`
	require.Equal(t, 1, scalar[int](f, queued))

	testenv.StartChild(t, "service", f.url, "ack").WaitLine("committed")
	testenv.Eventually(t, "the ack", func() bool { return scalar[int](f, queued) == 0 })
	assert.Equal(t, []string{"m"}, f.effects())
	assert.Equal(t, []string{`booked on out, caused by "m"`}, f.outgoing())
}

func init() { testenv.RegisterChild("service", service) }

// service consumes the queue "in". Told to hang, it does so before the ack, and
// told to stall, inside the transaction.
func service(args []string) error {
	pool, err := pgxpool.New(context.Background(), args[0])
	check(err)
	outbox, err := outboxforwarder.NewPublisher(pool, outboxforwarder.PublisherConfig{}, nil)
	check(err)
	inbox, err := inboxmiddleware.NewInbox(pool, inboxmiddleware.Config{Outbox: outbox}, nil)
	check(err)
	sub, err := pgmqpubsub.NewSubscriber(pool, pgmqpubsub.SubscriberConfig{Lease: 2 * time.Second, Concurrency: 4}, nil)
	check(err)
	router, err := message.NewRouter(message.RouterConfig{}, watermill.NopLogger{})
	check(err)

	report := func(next message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			produced, err := next(msg)
			if err == nil {
				fmt.Println("committed")
				if args[1] == "hang" {
					select {}
				}
			}
			return produced, err
		}
	}
	router.AddHandler("book", "in", sub, "out", outbox, func(msg *message.Message) ([]*message.Message, error) {
		err := writeID(msg)
		if args[1] == "stall" {
			fmt.Println("stalled")
			select {}
		}
		return []*message.Message{newMessage("booked")}, err
	}).AddMiddleware(report, inbox.Middleware("test"))
	return router.Run(context.Background())
}

func TestTheMessagesOfAStoppedProcessAreAppliedByAnother(t *testing.T) {
	t.Parallel()
	ids := []string{"a", "b", "c", "d", "e", "f", "g", "h"}
	f := onQueue(t, messagesWith(ids...)...)
	frozen := testenv.StartChild(t, "service", f.url, "stall")
	for range 4 {
		frozen.WaitLine("stalled")
	}
	frozen.Pause()

	testenv.StartChild(t, "service", f.url, "ack")
	testenv.Eventually(t, "every ack", func() bool { return scalar[int](f, `select count(*) from pgmq.q_in`) == 0 })
	assert.ElementsMatch(t, ids, f.effects())
}

// roundTrips counts what is sent under a context that has it as a value.
type roundTrips struct{ n int }

func (r *roundTrips) count(ctx context.Context) context.Context {
	if ctx.Value(r) != nil {
		r.n++
	}
	return ctx
}

func (r *roundTrips) TraceQueryStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryStartData) context.Context {
	return r.count(ctx)
}

func (r *roundTrips) TraceBatchStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceBatchStartData) context.Context {
	return r.count(ctx)
}

func (*roundTrips) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData)     {}
func (*roundTrips) TraceBatchQuery(context.Context, *pgx.Conn, pgx.TraceBatchQueryData) {}
func (*roundTrips) TraceBatchEnd(context.Context, *pgx.Conn, pgx.TraceBatchEndData)     {}

func TestRoundTripsOfAHandlerThatWritesAndPublishes(t *testing.T) {
	t.Parallel()
	f, trips := newFixture(t, inboxmiddleware.Config{}), new(roundTrips)
	f = f.replica(testenv.Connect(t, f.url, func(c *pgxpool.Config) {
		c.MaxConns, c.ConnConfig.Tracer = 1, trips
		c.ShouldPing = func(context.Context, pgxpool.ShouldPingParams) bool { return false }
	}), nil)
	outbox, err := outboxforwarder.NewPublisher(f.pool, outboxforwarder.PublisherConfig{}, nil)
	require.NoError(t, err)
	for mode, want := range map[string]int{"pgx": 2 + 1, "sql": 4 + 2} {
		handle := f.consume(mode, func(msg *message.Message) error {
			// The count is taken before the hint to the forwarder, which only some commits send.
			txctx.From(msg.Context()).AfterCommit(nil, func(context.Context, txctx.Exec) {
				if msg.Context().Value(trips) != nil {
					assert.Equal(t, want, trips.n, mode)
				}
			})
			return errors.Join(writeID(msg), outbox.Publish("out", message.NewMessageWithContext(msg.Context(), "", nil)))
		})
		require.NoError(t, handle(newMessage("first "+mode)))
		trips.n = 0
		require.NoError(t, handle(message.NewMessageWithContext(context.WithValue(t.Context(), trips, true), mode, nil)))
		assert.GreaterOrEqual(t, trips.n, want)
	}
}
