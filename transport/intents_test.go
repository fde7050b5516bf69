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
	tt "github.com/pgmill/pgmill/internal/transporttest"
	"github.com/pgmill/pgmill/transport"
)

func (w scene) runner(config intentstore.Config) *intentstore.Runner {
	config.RetryDelay = time.Millisecond
	runner, err := intentstore.NewRunner(w.Pool, config, nil)
	require.NoError(w.T, err)
	w.T.Cleanup(func() { assert.NoError(w.T, runner.Close()) })
	return runner
}

func TestEventHandlerDispatchesCommandsOnTheSameRouter(t *testing.T) {
	onTransports(t, []string{transport.Local, transport.PGMQTopics}, func(t *testing.T, w scene) {
		r, runner := w.Open(w.Service), w.runner(intentstore.Config{MaxAttempts: 1})
		r.Router.AddPlugin(w.Inbox.Plugin())
		r.On(w.Topic, func(msg *message.Message) error {
			return errors.Join(
				runner.Publish("notify", message.NewMessageWithContext(msg.Context(), "notify", nil)),
				runner.Publish("charge", message.NewMessageWithContext(msg.Context(), "charge", nil)))
		})
		var charges atomic.Int32
		r.Router.AddConsumerHandler("charge", "charge", runner, runner.Handler(func(msg *message.Message) error {
			// The inbox must not take the second run of this id for a repeat.
			if charges.Add(1) == 1 {
				intentstore.After(msg, 0)
				return runner.Publish("charge", msg)
			}
			return tt.Apply("commands")(msg)
		}))
		r.Router.AddConsumerHandler("notify", "notify", runner, runner.Handler(func(*message.Message) error { return nil }))
		processor, err := cqrs.NewCommandProcessorWithConfig(r.Router, cqrs.CommandProcessorConfig{
			GenerateSubscribeTopic: func(cqrs.CommandProcessorGenerateSubscribeTopicParams) (string, error) { return "typed", nil },
			SubscriberConstructor:  func(cqrs.CommandProcessorSubscriberConstructorParams) (message.Subscriber, error) { return runner, nil },
			Marshaler:              cqrs.JSONMarshaler{},
		})
		require.NoError(t, err)
		type ping struct{}
		typed, err := processor.AddHandler(cqrs.NewCommandHandler("ping", func(context.Context, *ping) error { return nil }))
		require.NoError(t, err)
		typed.AddMiddleware(runner.Middleware)
		r.Start()

		w.Commit(w.Topic, tt.Event("placed", "o-1"))
		w.AwaitEffects("commands", "charge")
		msg, err := cqrs.JSONMarshaler{}.Marshal(ping{})
		require.NoError(t, err)
		for _, topic := range []string{"notify", "typed"} {
			_, err = runner.Call(t.Context(), topic, msg)
			require.NoError(t, err, "a handler that uses no transaction completes")
		}
	})
}

func TestTransportCarriesHandOvers(t *testing.T) {
	onTransports(t, builtIn, func(t *testing.T, w scene) {
		r := w.Open(w.Service)
		runner := w.runner(intentstore.Config{Transport: r.Publisher()})
		r.Router.AddPlugin(w.Inbox.Plugin())
		var runs atomic.Int32
		r.On(w.Topic, runner.Handler(func(msg *message.Message) error {
			if runs.Add(1) == 1 {
				return errors.New("the first try fails")
			}
			return tt.Apply("commands")(msg)
		})).Consume()

		timer := tt.Event("c", "o-1")
		intentstore.After(timer, 50*time.Millisecond)
		require.NoError(t, runner.Publish(w.Topic, timer, tt.Event("a", "o-1"), tt.Event("b", "o-1")))
		w.AwaitEffects("commands", "a", "b", "c")
	})
}
