package transport_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/transport"
)

func (w *world) runner(config intentstore.Config) *intentstore.Runner {
	config.RetryDelay = time.Millisecond
	runner, err := intentstore.NewRunner(w.pool, config, nil)
	require.NoError(w.t, err)
	w.t.Cleanup(func() { assert.NoError(w.t, runner.Close()) })
	return runner
}

func TestEventHandlerDispatchesCommandsOnTheSameRouter(t *testing.T) {
	onRoads(t, []string{transport.Local, transport.PGMQTopics}, func(t *testing.T, w *world) {
		r, runner := w.open(w.service), w.runner(intentstore.Config{MaxAttempts: 1})
		r.router.AddPlugin(w.inbox.Plugin())
		r.on(w.topic, func(msg *message.Message) error {
			return errors.Join(
				runner.Publish("notify", message.NewMessageWithContext(msg.Context(), "notify", nil)),
				runner.Publish("charge", message.NewMessageWithContext(msg.Context(), "charge", nil)))
		})
		var charges atomic.Int32
		r.router.AddConsumerHandler("charge", "charge", runner, runner.Handler(func(msg *message.Message) error {
			// The inbox must not take the second run of this id for a repeat.
			if charges.Add(1) == 1 {
				intentstore.After(msg, 0)
				return runner.Publish("charge", msg)
			}
			return apply("commands")(msg)
		}))
		r.router.AddConsumerHandler("notify", "notify", runner, runner.Handler(func(*message.Message) error { return nil }))
		processor, err := cqrs.NewCommandProcessorWithConfig(r.router, cqrs.CommandProcessorConfig{
			GenerateSubscribeTopic: func(cqrs.CommandProcessorGenerateSubscribeTopicParams) (string, error) { return "typed", nil },
			SubscriberConstructor:  func(cqrs.CommandProcessorSubscriberConstructorParams) (message.Subscriber, error) { return runner, nil },
			Marshaler:              cqrs.JSONMarshaler{},
		})
		require.NoError(t, err)
		type ping struct{}
		typed, err := processor.AddHandler(cqrs.NewCommandHandler("ping", func(context.Context, *ping) error { return nil }))
		require.NoError(t, err)
		typed.AddMiddleware(runner.Middleware)
		r.start()

		w.commit(w.topic, event("placed", "o-1"))
		w.awaitEffects("commands", "charge")
		msg, err := cqrs.JSONMarshaler{}.Marshal(ping{})
		require.NoError(t, err)
		for _, topic := range []string{"notify", "typed"} {
			_, err = runner.Call(t.Context(), topic, msg)
			require.NoError(t, err, "a handler that uses no transaction completes")
		}
	})
}

func TestTransportCarriesHandOvers(t *testing.T) {
	onRoads(t, allRoads, func(t *testing.T, w *world) {
		r := w.open(w.service)
		runner := w.runner(intentstore.Config{Transport: r.Publisher()})
		r.router.AddPlugin(w.inbox.Plugin())
		var runs atomic.Int32
		r.on(w.topic, runner.Handler(func(msg *message.Message) error {
			if runs.Add(1) == 1 {
				return errors.New("the first try fails")
			}
			return apply("commands")(msg)
		})).consume()

		timer := event("c", "o-1")
		intentstore.After(timer, 50*time.Millisecond)
		require.NoError(t, runner.Publish(w.topic, timer, event("a", "o-1"), event("b", "o-1")))
		w.awaitEffects("commands", "a", "b", "c")
	})
}
