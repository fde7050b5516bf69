package intentstore_test

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/pgmqpubsub"
)

// serveOverTransport is serve, with a transport that delivers one message at a time.
func (w *world) serveOverTransport(config intentstore.Config, handle message.NoPublishHandlerFunc) *intentstore.Runner {
	transport := gochannel.NewGoChannel(gochannel.Config{}, nil)
	config.Transport = transport
	r := w.runner(config)
	w.route(func(router *message.Router) {
		router.AddConsumerHandler("handler", topic, transport, r.Handler(handle))
	})
	return r
}

// tap is a transport that lets the test deliver hand-overs.
func tap() (message.Publisher, <-chan *message.Message) {
	sent := make(chan *message.Message, 1024)
	return publisherFunc(func(_ string, messages ...*message.Message) error {
		for _, msg := range messages {
			sent <- msg
		}
		return nil
	}), sent
}

func consumer(handle message.NoPublishHandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) { return nil, handle(msg) }
}

func TestTransportCarriesRetriesAndKeepsOrder(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	var runs atomic.Int32
	r := w.serveOverTransport(intentstore.Config{}, func(msg *message.Message) error {
		assert.NotContains(t, msg.Metadata, "intentHandOver")
		if runs.Add(1) == 1 {
			return errBoom
		}
		return apply(msg)
	})
	w.dispatch(r, "a", "3", "2", "1")
	w.drained()
	assert.Equal(t, []string{"3", "2", "1"}, w.effects())

	_, err := r.Subscribe(t.Context(), topic)
	require.ErrorIs(t, err, pgmill.ErrConfig)
}

func TestPgmqCarriesHandOversAndTakesWhatHandlersReturn(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	publisher, err := pgmqpubsub.NewPublisher(w.pool, pgmqpubsub.PublisherConfig{}, w.log)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, publisher.Close()) })
	subscriber, err := pgmqpubsub.NewSubscriber(w.pool, pgmqpubsub.SubscriberConfig{}, w.log)
	require.NoError(t, err)
	require.NoError(t, subscriber.SubscribeInitialize("events"))
	r := w.runner(intentstore.Config{Transport: publisher, Outbox: publisher})
	events := make(chan string, 8)
	w.route(func(router *message.Router) {
		router.AddMiddleware(r.Middleware)
		router.AddHandler("handler", topic, subscriber, "events", publisher, r.PublishingHandler(func(msg *message.Message) ([]*message.Message, error) {
			return []*message.Message{message.NewMessage("after "+msg.UUID, nil)}, apply(msg)
		}))
		router.AddConsumerHandler("listener", "events", subscriber, func(msg *message.Message) error { events <- msg.UUID; return nil })
	})
	w.dispatch(r, "a", "2", "1")
	assert.ElementsMatch(t, []string{"after 2", "after 1"}, []string{receive(t, events), receive(t, events)})
	assert.Equal(t, []string{"2", "1"}, w.effects())
}

func TestLateOrRepeatedHandOverIsDroppedWithoutRunning(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t), newGate()
	transport, sent := tap()
	r := w.runner(intentstore.Config{Transport: transport})
	deliver := func(msg *message.Message, handle message.NoPublishHandlerFunc) {
		_, err := r.PublishingHandler(consumer(handle))(msg.Copy())
		assert.NoError(t, err)
	}
	w.dispatch(r, "", "a")
	first := receive(t, sent)
	deliver(first, func(*message.Message) error { return errBoom })
	second := receive(t, sent)

	deliver(first, g.apply)
	done := make(chan struct{})
	go func() { defer close(done); deliver(second, g.apply) }()
	receive(t, g.reached)
	deliver(second, g.apply)
	g.open()
	receive(t, done)
	deliver(second, g.apply)

	assert.EqualValues(t, 1, g.runs.Load())
	assert.Equal(t, []string{"a"}, w.effects())
}

func TestHandOverThatTheTransportDelaysUsesNoAttemptAndStaysGood(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	transport, sent := tap()
	sender := w.runner(intentstore.Config{Transport: transport, Grace: 50 * time.Millisecond, MaxAttempts: 1})
	w.dispatch(sender, "", "a")
	first := receive(t, sent)
	for range 3 {
		receive(t, sent)
	}
	assert.Equal(t, 1, w.await("a", intentstore.HandedOver).Attempts)

	// Its short grace would end a handler that a busy machine holds up.
	require.NoError(t, sender.Close())
	_, err := w.runner(intentstore.Config{}).PublishingHandler(consumer(apply))(first.Copy())
	require.NoError(t, err)
	assert.Equal(t, []string{"a"}, w.effects())
}

func TestTransportFailureUsesNoAttemptAndARefusedCommandIsKept(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	tapped, sent := tap()
	var down atomic.Bool
	down.Store(true)
	r := w.runner(intentstore.Config{MaxAttempts: 1, Transport: publisherFunc(func(topic string, messages ...*message.Message) error {
		if down.Load() {
			return errBoom
		}
		for _, msg := range messages {
			if msg.UUID == "refused" {
				return pgmill.Permanent(pgmill.ErrTooLarge)
			}
		}
		return tapped.Publish(topic, messages...)
	})})
	require.NoError(t, r.Publish(topic, command(t.Context(), "refused", ""), command(t.Context(), "a", "")))
	w.awaitLogged("Cannot hand over commands")
	down.Store(false)

	assert.Contains(t, w.await("refused", intentstore.Kept).LastFailure, "too large")
	_, err := r.PublishingHandler(consumer(apply))(receive(t, sent).Copy())
	require.NoError(t, err)
	assert.Equal(t, []string{"a"}, w.effects())
}

func TestOtherMessagesPassThroughTheMiddleware(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	require.NoError(t, pgmill.Migrate(t.Context(), w.pool, "billing"))
	transport, sent := tap()
	w.dispatch(w.runner(intentstore.Config{Schema: "billing", Transport: transport}), "", "of another schema")
	handle := w.runner(intentstore.Config{}).PublishingHandler(consumer(func(*message.Message) error { return errBoom }))

	for _, msg := range []*message.Message{message.NewMessage("an event", nil), receive(t, sent)} {
		_, err := handle(msg)
		require.ErrorIs(t, err, errBoom)
	}
	damaged := message.NewMessage("a", nil)
	damaged.Metadata.Set("intentHandOver", "{")
	_, err := handle(damaged)
	assert.True(t, pgmill.IsPermanent(err))
}
