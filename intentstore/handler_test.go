package intentstore_test

import (
	"context"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/internal/testenv"
)

type (
	reserve struct{ ID string }
	charge  struct{ ID string }
	ping    struct{}
	unknown struct{}
)

// process runs a command processor whose handlers all share one topic.
func (w *world) process(r *intentstore.Runner, from message.Subscriber, wrap message.HandlerMiddleware, handlers ...cqrs.CommandHandler) *cqrs.CommandBus {
	w.route(func(router *message.Router) {
		router.AddMiddleware(wrap)
		processor, err := cqrs.NewCommandProcessorWithConfig(router, cqrs.CommandProcessorConfig{
			GenerateSubscribeTopic: func(cqrs.CommandProcessorGenerateSubscribeTopicParams) (string, error) { return topic, nil },
			SubscriberConstructor:  func(cqrs.CommandProcessorSubscriberConstructorParams) (message.Subscriber, error) { return from, nil },
			Marshaler:              cqrs.JSONMarshaler{}, Logger: watermill.NopLogger{},
		})
		require.NoError(w.t, err)
		require.NoError(w.t, processor.AddHandlers(handlers...))
	})
	bus, err := cqrs.NewCommandBusWithConfig(r, cqrs.CommandBusConfig{
		GeneratePublishTopic: func(cqrs.CommandBusGeneratePublishTopicParams) (string, error) { return topic, nil },
		Marshaler:            cqrs.JSONMarshaler{},
	})
	require.NoError(w.t, err)
	return bus
}

var onReserve = cqrs.NewCommandHandler("reserve", func(ctx context.Context, c *reserve) error { return writeEffect(ctx, c.ID) })

// competing is a queue whose subscribers share its messages.
type competing struct{ queue chan *message.Message }

func (c competing) Publish(_ string, messages ...*message.Message) error {
	for _, msg := range messages {
		c.queue <- msg.Copy()
	}
	return nil
}

func (c competing) Subscribe(ctx context.Context, _ string) (<-chan *message.Message, error) {
	out := make(chan *message.Message)
	go func() {
		defer close(out)
		for {
			select {
			case msg := <-c.queue:
				out <- msg
			case <-ctx.Done():
				return
			}
		}
	}()
	return out, nil
}

func (competing) Close() error { return nil }

func TestProcessorOnOneTopicRunsEachCommandOnceAndLosesNoUnknownOne(t *testing.T) {
	t.Parallel()
	type pubSub interface {
		message.Publisher
		message.Subscriber
	}
	for name, transport := range map[string]pubSub{
		"in process": nil, "a copy each": gochannel.NewGoChannel(gochannel.Config{}, nil), "competing": competing{make(chan *message.Message, 4096)},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newWorld(t)
			r := w.runner(intentstore.Config{Transport: transport, MaxAttempts: 1})
			if transport == nil {
				transport = r
			}
			var pings atomic.Int32
			bus := w.process(r, transport, r.Middleware, onReserve,
				cqrs.NewCommandHandler("charge", func(ctx context.Context, c *charge) error { return writeEffect(ctx, c.ID) }),
				cqrs.NewCommandHandler("ping", func(context.Context, *ping) error { pings.Add(1); return nil }))
			for _, c := range []any{&charge{"c1"}, &reserve{"r1"}, &ping{}, &charge{"c2"}, &reserve{"r2"}} {
				require.NoError(t, bus.Send(t.Context(), c))
			}
			w.drained()
			assert.ElementsMatch(t, []string{"c1", "c2", "r1", "r2"}, w.effects())
			assert.EqualValues(t, 1, pings.Load())

			require.NoError(t, bus.Send(t.Context(), &unknown{}))
			testenv.Eventually(t, "the unknown command to be passed on often", func() bool {
				tag, err := w.pool.Exec(t.Context(), `update pgmill.intents set passes = 100 where passes > 5`)
				return err == nil && tag.RowsAffected() == 1
			})
			w.awaitLogged("kept for an operator: no handler has wanted this command")
		})
	}
}

// behindRecoverer puts other middleware between the runner's and the handler.
func behindRecoverer(outer message.HandlerMiddleware) message.HandlerMiddleware {
	return func(next message.HandlerFunc) message.HandlerFunc { return outer(middleware.Recoverer(next)) }
}

// behindTenancy puts middleware that uses the transaction between the runner's and the handler.
func behindTenancy(outer message.HandlerMiddleware) message.HandlerMiddleware {
	return func(next message.HandlerFunc) message.HandlerFunc {
		return outer(func(msg *message.Message) ([]*message.Message, error) {
			if _, err := pgmill.Tx(msg.Context()).Exec(msg.Context(), `set local app.tenant = 'a'`); err != nil {
				return nil, err
			}
			return next(msg)
		})
	}
}

func TestProcessorsBehindMiddlewareThatUsesTheTransactionEachGetTheirCommands(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	r := w.runner(intentstore.Config{})
	bus := w.process(r, r, behindTenancy(r.Middleware), onReserve,
		cqrs.NewCommandHandler("charge", func(ctx context.Context, c *charge) error { return writeEffect(ctx, c.ID) }))
	ids := numbered("", 10)
	for _, id := range ids {
		require.NoError(t, bus.Send(t.Context(), &charge{id}))
	}
	w.drained()
	assert.ElementsMatch(t, ids, w.effects())
}

func TestACommandThatAProcessorIgnoresNeverCompletes(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	r := w.runner(intentstore.Config{})
	bus := w.process(r, r, behindTenancy(behindRecoverer(r.Middleware)), onReserve)
	w.dispatch(r, "", "nameless")
	require.NoError(t, bus.Send(t.Context(), &unknown{}))
	testenv.Eventually(t, "both commands to be passed over", func() bool {
		return w.count(`pgmill.intents where last_failure like 'no handler has wanted%'`) == 2
	})
	require.NoError(t, bus.Send(t.Context(), &reserve{"known"}))
	testenv.Eventually(t, "the known command to run", func() bool { return slices.Equal(w.effects(), []string{"known"}) })
}

func TestPlainHandlerUnderMiddlewareIsToldTheFixAndLosesNothing(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	r := w.runner(intentstore.Config{})
	var runs atomic.Int32
	router := w.route(func(router *message.Router) {
		router.AddConsumerHandler("plain", topic, r, func(msg *message.Message) error {
			runs.Add(1)
			return apply(msg)
		}).AddMiddleware(r.Middleware)
	})
	w.dispatch(r, "", "a")
	w.awaitLogged("runner.Handler(fn)")
	assert.EqualValues(t, 1, runs.Load(), "whatever it does outside its transaction is not repeated")
	assert.Empty(t, w.effects())
	require.NoError(t, router.Close())

	w.serve(intentstore.Config{MaxAttempts: 1}, apply)
	w.awaitGone("a")
	assert.Equal(t, []string{"a"}, w.effects())
}

func TestHandlerThatNeedsNoTransactionCompletesUnderAnyMiddleware(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	r := w.runner(intentstore.Config{})
	chains := map[string][]message.HandlerMiddleware{
		"none": nil, "other": {middleware.Recoverer}, "own": {r.Middleware}, "own twice": {r.Middleware, r.Middleware},
		"own, then other": {behindTenancy(r.Middleware), middleware.Timeout(patience)},
	}
	w.route(func(router *message.Router) {
		for name, chain := range chains {
			router.AddConsumerHandler(name, name, r, r.Handler(func(*message.Message) error { return nil })).AddMiddleware(chain...)
		}
	})
	for name := range chains {
		require.NoError(t, r.Publish(name, command(t.Context(), name, "")))
		w.awaitGone(name)
	}
}

func TestMiddlewareCannotHideAHandlersFailure(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	r := w.runner(intentstore.Config{})
	w.route(func(router *message.Router) {
		router.AddConsumerHandler("handler", topic, r, r.Handler(func(msg *message.Message) error {
			assert.NoError(t, apply(msg))
			return errBoom
		})).AddMiddleware(r.Middleware, middleware.NewIgnoreErrors([]error{errBoom}).Middleware)
	})
	w.dispatch(r, "", "a")
	assert.Contains(t, w.await("a", intentstore.Kept).LastFailure, "boom")
	assert.Empty(t, w.effects())
}

func TestSubscriptionWithoutTheMiddlewareRunsOnceAndKeepsTheIntent(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	r := w.runner(intentstore.Config{})
	messages, err := r.Subscribe(t.Context(), topic)
	require.NoError(t, err)
	w.dispatch(r, "", "a")
	receive(t, messages).Ack()
	assert.Contains(t, w.await("a", intentstore.Kept).LastFailure, "runner.Handler(fn)")
}

func TestWhatAHandlerPublishesOrReturnsCommitsWithTheCompletion(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	var writes atomic.Int32
	outbox := publisherFunc(func(topic string, messages ...*message.Message) error {
		if err := writeEffect(messages[0].Context(), topic+" "+messages[0].UUID); err != nil || writes.Add(1) > 1 {
			return err
		}
		return errBoom
	})
	r := w.runner(intentstore.Config{Outbox: outbox})
	w.route(func(router *message.Router) {
		router.AddMiddleware(r.Middleware)
		direct := publisherFunc(func(string, ...*message.Message) error { t.Error("published outside the transaction"); return nil })
		router.AddHandler("first", topic, r, "events", direct, r.PublishingHandler(func(msg *message.Message) ([]*message.Message, error) {
			return []*message.Message{message.NewMessage("returned", nil)}, r.Publish("next", command(msg.Context(), "", ""))
		}))
		router.AddConsumerHandler("next", "next", r, r.Handler(func(msg *message.Message) error {
			return writeEffect(msg.Context(), "caused by "+msg.Metadata["causation_id"])
		}))
	})
	w.dispatch(r, "", "a")
	w.drained()
	assert.Equal(t, []string{"events returned", "caused by a"}, w.effects())
}

func TestHandlerCannotDispatchUnderItsOwnID(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	r := w.runner(intentstore.Config{})
	w.route(func(router *message.Router) {
		router.AddConsumerHandler("handler", topic, r, r.Handler(func(msg *message.Message) error { return r.Publish("next", msg) }))
	})
	w.dispatch(r, "", "a")
	assert.Contains(t, w.await("a", intentstore.Kept).LastFailure, "use a new one")
}

func TestReturningMessagesWithoutAnOutboxKeepsTheIntent(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	r := w.runner(intentstore.Config{})
	w.route(func(router *message.Router) {
		unused, _ := tap()
		router.AddHandler("handler", topic, r, "events", unused, r.PublishingHandler(func(msg *message.Message) ([]*message.Message, error) {
			return []*message.Message{message.NewMessage("returned", nil)}, apply(msg)
		}))
	})
	w.dispatch(r, "", "a")
	assert.Contains(t, w.await("a", intentstore.Kept).LastFailure, "Outbox")
	assert.Empty(t, w.effects())
}
