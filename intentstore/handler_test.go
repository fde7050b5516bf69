package intentstore_test

import (
	"context"
	"slices"
	"strings"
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

func TestACommandThatAProcessorIgnoresNeverCompletes(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name, failure string
		wrap          func(*intentstore.Runner) message.HandlerMiddleware
	}{
		{"adjacent", "no handler has wanted", func(r *intentstore.Runner) message.HandlerMiddleware { return r.Middleware }},
		{"declared", "no handler has wanted", func(r *intentstore.Runner) message.HandlerMiddleware { return behindRecoverer(r.CommandMiddleware) }},
		{"declared, with the transaction in use", "no handler has wanted", func(r *intentstore.Runner) message.HandlerMiddleware { return behindTenancy(r.CommandMiddleware) }},
		{"hidden", "no sign of handling", func(r *intentstore.Runner) message.HandlerMiddleware { return behindRecoverer(r.Middleware) }},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			w := newWorld(t)
			r := w.runner(intentstore.Config{})
			bus := w.process(r, r, c.wrap(r), onReserve)
			ignored := func(n int) func() bool {
				return func() bool {
					all, err := w.store.List(t.Context(), intentstore.Filter{})
					return err == nil && len(slices.DeleteFunc(all, func(i intentstore.Intent) bool { return !strings.Contains(i.LastFailure, c.failure) })) == n
				}
			}
			w.dispatch(r, "", "nameless")
			testenv.Eventually(t, "the first command to be passed over", ignored(1))
			require.NoError(t, bus.Send(t.Context(), &unknown{}))
			testenv.Eventually(t, "the unknown command to be passed over", ignored(2))
			require.NoError(t, bus.Send(t.Context(), &reserve{"known"}))
			testenv.Eventually(t, "the known command to run", func() bool { return slices.Equal(w.effects(), []string{"known"}) })
		})
	}
}

func TestAHiddenProcessorIsKnownOnceItHasAcceptedACommand(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	r := w.runner(intentstore.Config{})
	require.NoError(t, w.process(r, r, behindTenancy(r.Middleware), onReserve).Send(t.Context(), &reserve{"known"}))
	w.drained()
	w.dispatch(r, "", "ignored")
	testenv.Eventually(t, "the command to be passed over", func() bool {
		intent, err := w.store.Get(t.Context(), "ignored")
		require.NoError(t, err)
		return strings.Contains(intent.LastFailure, "no handler has wanted")
	})
}

func TestHandlerThatNeedsNoTransactionCompletes(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	r := w.runner(intentstore.Config{})
	unused, _ := tap()
	w.route(func(router *message.Router) {
		router.AddConsumerHandler("adjacent", "adjacent", r, func(*message.Message) error { return nil }).AddMiddleware(r.Middleware)
		//nolint:staticcheck // Programs still use the old name.
		router.AddNoPublisherHandler("old", "old", r, func(*message.Message) error { return nil }).AddMiddleware(r.Middleware)
		router.AddHandler("publishing", "publishing", r, "events", unused, func(*message.Message) ([]*message.Message, error) { return nil, nil }).
			AddMiddleware(behindRecoverer(r.Middleware))
		router.AddConsumerHandler("hidden", "hidden", r, func(msg *message.Message) error {
			intentstore.Handled(msg.Context())
			return nil
		}).AddMiddleware(behindRecoverer(r.Middleware))
	})
	for _, topic := range []string{"adjacent", "old", "publishing", "hidden"} {
		named := command(t.Context(), "named", "")
		named.Metadata.Set("name", "ping")
		require.NoError(t, r.Publish(topic, named, command(t.Context(), "nameless", "")))
		w.awaitGone("named")
		w.awaitGone("nameless")
	}
}

func TestSubscriptionWithoutTheMiddlewareRunsOnceAndKeepsTheIntent(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	r := w.runner(intentstore.Config{})
	messages, err := r.Subscribe(t.Context(), topic)
	require.NoError(t, err)
	w.dispatch(r, "", "a")
	receive(t, messages).Ack()
	assert.Contains(t, w.await("a", intentstore.Kept).LastFailure, "add Runner.Middleware")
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
		router.AddHandler("first", topic, r, "events", direct, func(msg *message.Message) ([]*message.Message, error) {
			return []*message.Message{message.NewMessage("returned", nil)}, r.Publish("next", command(msg.Context(), "", ""))
		})
		router.AddConsumerHandler("next", "next", r, func(msg *message.Message) error {
			return writeEffect(msg.Context(), "caused by "+msg.Metadata["causation_id"])
		})
	})
	w.dispatch(r, "", "a")
	w.drained()
	assert.Equal(t, []string{"events returned", "caused by a"}, w.effects())
}

func TestMiddlewareAddedTwiceRunsTheHandlerOnce(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	r := w.runner(intentstore.Config{})
	w.route(func(router *message.Router) {
		router.AddMiddleware(r.Middleware)
		router.AddConsumerHandler("handler", topic, r, apply).AddMiddleware(r.Middleware)
	})
	w.dispatch(r, "", "a")
	w.drained()
	assert.Equal(t, []string{"a"}, w.effects())
}

func TestHandlerCannotDispatchUnderItsOwnID(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	r := w.runner(intentstore.Config{})
	w.route(func(router *message.Router) {
		router.AddConsumerHandler("handler", topic, r, func(msg *message.Message) error { return r.Publish("next", msg) }).AddMiddleware(r.Middleware)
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
		router.AddHandler("handler", topic, r, "events", unused, func(msg *message.Message) ([]*message.Message, error) {
			return []*message.Message{message.NewMessage("returned", nil)}, apply(msg)
		}).AddMiddleware(r.Middleware)
	})
	w.dispatch(r, "", "a")
	assert.Contains(t, w.await("a", intentstore.Kept).LastFailure, "Outbox")
	assert.Empty(t, w.effects())
}
