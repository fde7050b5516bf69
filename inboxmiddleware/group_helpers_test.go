package inboxmiddleware_test

import (
	"context"
	"errors"
	"sync"
	"testing"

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

// inTurn shows the consumer handlers of two statements, after which it runs all in turn.
func (g grouper) inTurn() grouper {
	g.allSucceed(g.together(func(msg *message.Message) error {
		return errors.Join(writeID(msg), writeID(msg))
	}, messagesWith("x", "y")...))
	g.exec(`delete from effects; delete from pgmill.inbox`)
	return g
}

func inBothStyles(t *testing.T, test func(t *testing.T, g grouper)) {
	t.Parallel()
	f := newFixture(t, oneTransaction)
	f.run("side by side", oneTransaction, func(t *testing.T, f *fixture) { test(t, f.grouper()) })
	f.run("in turn", oneTransaction, func(t *testing.T, f *fixture) { test(t, f.grouper().inTurn()) })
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
