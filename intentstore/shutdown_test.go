package intentstore_test

import (
	"context"
	"errors"
	"testing"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/intentstore"
)

func TestShutdownLetsRunningCommandsFinishAndStartsNoOther(t *testing.T) {
	t.Parallel()
	for _, how := range []string{"runner.Close", "router.Close", "the router's context", "router.Close over a transport"} {
		t.Run(how, func(t *testing.T) {
			t.Parallel()
			w, g := newWorld(t), newGate()
			config := intentstore.Config{Concurrency: 1}
			transport := gochannel.NewGoChannel(gochannel.Config{}, nil)
			if how == "router.Close over a transport" {
				config.Transport = transport
			}
			r := w.runner(config)
			var from message.Subscriber = r
			if config.Transport != nil {
				from = transport
			}
			router, err := message.NewRouter(message.RouterConfig{}, watermill.NopLogger{})
			require.NoError(t, err)
			delivered := make(chan context.Context, 2)
			router.AddMiddleware(func(next message.HandlerFunc) message.HandlerFunc {
				return func(msg *message.Message) ([]*message.Message, error) {
					delivered <- msg.Context()
					return next(msg)
				}
			})
			router.AddConsumerHandler("handler", topic, from, r.Handler(func(msg *message.Message) error {
				return errors.Join(g.apply(msg), r.Publish("other", command(pgmill.WithoutTx(msg.Context()), "follow-up", "")))
			}))
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			stopped := make(chan error, 2)
			go func() { stopped <- router.Run(ctx) }()
			receive(t, router.Running())
			w.dispatch(r, "x", "running", "next")
			receive(t, g.reached)

			go func() {
				switch how {
				case "runner.Close":
					stopped <- r.Close()
				case "the router's context":
					cancel()
					stopped <- nil
				default:
					stopped <- router.Close()
				}
			}()
			receive(t, receive(t, delivered).Done())
			g.open()
			require.NoError(t, errors.Join(receive(t, stopped), receive(t, stopped), r.Close()))
			assert.Equal(t, []string{"running"}, w.effects())
			assert.Equal(t, 2, w.count(`pgmill.intents where id in ('next', 'follow-up') and attempts = 1`))
		})
	}
}
