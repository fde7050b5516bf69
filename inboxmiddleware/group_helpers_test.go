package inboxmiddleware_test

import (
	"context"
	"sync"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/stretchr/testify/assert"

	"github.com/pgmill/pgmill/inboxmiddleware"
)

// queued is a context that says when its message waits for a group: nothing
// before that asks for its Done channel.
type queued struct {
	context.Context
	signal func()
}

func (q queued) Done() <-chan struct{} {
	q.signal()
	return q.Context.Done()
}

// grouper is a grouped consumer with one transaction, whose groups the test picks.
type grouper struct {
	*fixture
	middleware message.HandlerMiddleware
}

func (f *fixture) grouper() grouper {
	return grouper{f, f.Middleware("test", inboxmiddleware.Grouped())}
}

// together makes the messages one group, in the order given, by keeping the
// consumer's only transaction busy until all are waiting.
func (g grouper) together(handler message.NoPublishHandlerFunc, messages ...*message.Message) (results []<-chan error) {
	busy, release := make(chan struct{}), make(chan struct{})
	blocker := start(func() error {
		return chain(func(*message.Message) error {
			close(busy)
			<-release
			return errBoom
		}, g.middleware)(newMessage("blocker"))
	})
	receive(g.t, busy)

	handle := chain(handler, middleware.Recoverer, g.middleware)
	for _, msg := range messages {
		waiting := make(chan struct{})
		msg.SetContext(queued{msg.Context(), sync.OnceFunc(func() { close(waiting) })})
		results = append(results, start(func() error { return handle(msg) }))
		receive(g.t, waiting)
	}
	close(release)
	assert.ErrorIs(g.t, receive(g.t, blocker), errBoom)
	return results
}

func (g grouper) allSucceed(results []<-chan error) {
	g.t.Helper()
	for _, result := range results {
		assert.NoError(g.t, receive(g.t, result))
	}
}

func messagesWith(ids ...string) (messages []*message.Message) {
	for _, id := range ids {
		messages = append(messages, newMessage(id))
	}
	return messages
}

var oneTransaction = inboxmiddleware.Config{GroupTransactions: 1}
