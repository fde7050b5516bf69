package inboxmiddleware_test

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/internal/testenv"
)

// plugged is a router with the plugin, which was added before anything else.
type plugged struct {
	*message.Router
	t        *testing.T
	pubSub   *gochannel.GoChannel
	outcomes <-chan error
}

func (f *fixture) plugged(mode string) plugged {
	router, outcomes := newRouter(f.t)
	router.AddPlugin(f.Plugin(f.options(mode)...))
	return plugged{router, f.t, gochannel.NewGoChannel(gochannel.Config{}, nil), outcomes}
}

func (p plugged) on(name string, handle message.NoPublishHandlerFunc, middlewares ...message.HandlerMiddleware) {
	p.AddConsumerHandler(name, name, p.pubSub, handle).AddMiddleware(middlewares...)
}

func (p plugged) deliver(name string, msg *message.Message) error {
	require.NoError(p.t, p.pubSub.Publish(name, msg))
	return receive(p.t, p.outcomes)
}

func (f *fixture) consumers() []string {
	return scalar[[]string](f, `select array(select distinct consumer from pgmill.inbox order by 1)`)
}

func failsOnce() message.NoPublishHandlerFunc {
	var failed atomic.Bool
	return func(msg *message.Message) error {
		if err := writeID(msg); err != nil || failed.Swap(true) {
			return err
		}
		return errBoom
	}
}

// ownRetry is a loop that the inbox has no way to recognise.
func ownRetry(next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		if produced, err := next(msg); err == nil {
			return produced, nil
		}
		return next(msg)
	}
}

func TestThePluginStandsInsideAllOtherMiddleware(t *testing.T) {
	inEveryMode(t, func(t *testing.T, f *fixture, mode string) {
		p := f.plugged(mode)
		p.AddMiddleware(middleware.Recoverer)
		hiding := map[string]message.HandlerMiddleware{
			"ignore": middleware.NewIgnoreErrors([]error{errBoom}).Middleware, "loop": ownRetry,
			"retry": middleware.Retry{MaxRetries: 1}.Middleware, "poison": poisonQueue(t, new(poisonLog)),
		}
		for name, hide := range hiding {
			p.on(name, failsOnce(), hide)
		}
		run(t, p.Router)
		for name := range hiding {
			require.NoError(t, p.deliver(name, newMessage(name)))
		}
		assert.ElementsMatch(t, []string{"loop", "retry"}, f.effects())
		assert.Equal(t, []string{"loop", "retry"}, f.consumers())
	})
}

func TestThePluginLeavesAHandlerToItsOwnInbox(t *testing.T) {
	inEveryMode(t, func(t *testing.T, f *fixture, mode string) {
		p := f.plugged(mode)
		receiver := f.receiver(inboxmiddleware.On("move", writeMove))
		p.on("named", writeID, f.Middleware("stable"))
		p.on("hidden", failsOnce(), f.Middleware("hidden"), ownRetry)
		p.on("receiver", receiver.Handle)
		p.on("both", func(msg *message.Message) error { return errors.Join(writeID(msg), receiver.Handle(msg)) })
		run(t, p.Router)
		p.on("late", writeID)
		p.on("late and named", writeID, f.Middleware("stable too"))
		require.NoError(t, p.RunHandlers(t.Context()))

		moved, stopped := marshal(t, MovedV2{"a", 1}), marshal(t, Stopped{})
		for range 2 {
			for _, name := range []string{"named", "late", "late and named"} {
				require.NoError(t, p.deliver(name, newMessage(name)))
			}
			require.NoError(t, p.deliver("receiver", moved))
			require.NoError(t, p.deliver("receiver", stopped))
			require.NoError(t, p.deliver("both", moved))
		}
		assert.ErrorIs(t, p.deliver("hidden", newMessage("hidden")), inboxmiddleware.ErrMiddlewareOrder)
		assert.Equal(t, []string{"named", "late", "late and named", "a1", moved.UUID}, f.effects())
		assert.Equal(t, []string{"both", "late", "move", "stable", "stable too"}, f.consumers())

		require.NoError(t, receiver.Register(f.Inbox, parcels, inboxmiddleware.On("stop", func(ctx context.Context, _ *Stopped) error { return write(ctx, "stop") })))
		require.NoError(t, p.deliver("receiver", stopped))
		assert.Contains(t, f.effects(), "stop", "a consumer that is added later still gets the message")
	})
}

func TestThePluginLeavesCommandsToTheirRunner(t *testing.T) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{})
	for _, overTransport := range []bool{false, true} {
		f.run(fmt.Sprint("over a transport: ", overTransport), inboxmiddleware.Config{}, func(t *testing.T, f *fixture) {
			p, config := f.plugged("pgx"), intentstore.Config{RetryDelay: time.Millisecond}
			if overTransport {
				config.Transport = p.pubSub
			}
			runner, err := intentstore.NewRunner(f.pool, config, nil)
			require.NoError(t, err)
			t.Cleanup(func() { assert.NoError(t, runner.Close()) })
			var from message.Subscriber = runner
			if overTransport {
				from = p.pubSub
			}
			p.AddConsumerHandler("charge", "charge", from, runner.Handler(failsOnce()))
			p.on("event", writeID)
			run(t, p.Router)

			require.NoError(t, p.deliver("event", newMessage("event")))
			require.NoError(t, runner.Publish("charge", newMessage("command")))
			testenv.Eventually(t, "the command's second attempt", func() bool { return len(f.effects()) == 2 })
			assert.Equal(t, []string{"event"}, f.marked())
		})
	}
}

func TestAPluginThatCannotWorkStopsTheRouter(t *testing.T) {
	t.Parallel()
	router, _ := newRouter(t)
	router.AddPlugin(newFixture(t, inboxmiddleware.Config{}).Plugin(inboxmiddleware.WithSQL(nil)))
	assert.ErrorIs(t, router.Run(t.Context()), pgmill.ErrConfig)
}

func TestAConsumerNamedAsTheHandlerAroundItDoesNotWaitForItself(t *testing.T) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{})
	p := f.plugged("pgx")
	p.on("move", f.receiver(inboxmiddleware.On("move", writeMove)).Handle)
	run(t, p.Router)
	assert.ErrorIs(t, p.deliver("move", marshal(t, MovedV2{"a", 1})), pgmill.ErrConfig)
	f.requireNothingApplied()
}
