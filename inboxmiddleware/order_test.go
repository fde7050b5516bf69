package inboxmiddleware_test

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/inboxmiddleware"
)

// poisonLog keeps the reasons of the messages published to it.
type poisonLog []string

func (p *poisonLog) Publish(_ string, messages ...*message.Message) error {
	*p = append(*p, messages[0].Metadata.Get(middleware.ReasonForPoisonedKey))
	return nil
}

func (p *poisonLog) Close() error { return nil }

func poisonQueue(t *testing.T, log *poisonLog) message.HandlerMiddleware {
	poison, err := middleware.PoisonQueue(log, "poison")
	require.NoError(t, err)
	return poison
}

func permutations(names []string) (all [][]string) {
	if len(names) == 1 {
		return [][]string{names}
	}
	for i, name := range names {
		for _, rest := range permutations(slices.Concat(names[:i], names[i+1:])) {
			all = append(all, append([]string{name}, rest...))
		}
	}
	return all
}

// Each order meets a handler that writes and then fails once. It is applied
// once, poisoned, or refused in so many words, and a failed write never stays.
func TestEveryOrderOfMiddlewareWorksOrSaysWhyNot(t *testing.T) {
	inEveryMode(t, func(t *testing.T, f *fixture, mode string) {
		options := f.options(mode)
		applied := []string{}
		for _, order := range permutations([]string{"inbox", "retry", "poison", "recoverer", "timeout"}) {
			id := strings.Join(order, " ")
			var poisoned poisonLog
			byName := map[string]message.HandlerMiddleware{
				"inbox":     f.Middleware("test", options...),
				"retry":     middleware.Retry{MaxRetries: 1, ResetContextOnRetry: true}.Middleware,
				"poison":    poisonQueue(t, &poisoned),
				"recoverer": middleware.Recoverer,
				"timeout":   middleware.Timeout(time.Minute),
			}
			var middlewares []message.HandlerMiddleware
			for _, name := range order {
				middlewares = append(middlewares, byName[name])
			}
			outcomes := []error{errBoom, nil}
			err := chain(func(msg *message.Message) error {
				outcome := outcomes[0]
				outcomes = outcomes[1:]
				return errors.Join(writeID(msg), outcome)
			}, middlewares...)(newMessage(id))

			inbox, retry, poison := slices.Index(order, "inbox"), slices.Index(order, "retry"), slices.Index(order, "poison")
			switch {
			case inbox < retry && inbox < poison:
				assert.ErrorIs(t, err, inboxmiddleware.ErrMiddlewareOrder, id)
			case inbox < retry:
				assert.Contains(t, strings.Join(poisoned, ""), "add Retry first", id)
			case retry < poison && poison < inbox:
				assert.Equal(t, poisonLog{"boom"}, poisoned, id)
			default:
				assert.NoError(t, err, id)
				applied = append(applied, id)
			}
		}
		assert.Equal(t, applied, f.effects())
		assert.ElementsMatch(t, applied, f.marked())
	})
}

func TestPoisonQueueInsideIsCaughtOnARequeuedMessageToo(t *testing.T) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{})
	outcome := errBoom
	handle := chain(func(*message.Message) error { return outcome }, f.Middleware("test"), poisonQueue(t, new(poisonLog)))
	msg := newMessage("m")
	for range 2 {
		err := handle(msg)
		assert.ErrorIs(t, err, inboxmiddleware.ErrMiddlewareOrder)
		assert.ErrorContains(t, err, "boom")
		f.requireNothingApplied()
	}

	outcome = nil
	require.NoError(t, handle(msg), "an old reason is no new failure")
	assert.Equal(t, []string{"m"}, f.marked())
}

func TestRetryInsideIsRefusedBeforeAnythingHasFailed(t *testing.T) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{})
	handle := chain(func(msg *message.Message) error {
		if msg.UUID == "ignored" {
			return nil
		}
		return writeID(msg)
	}, f.Middleware("test"), middleware.Retry{MaxRetries: 1}.Middleware)
	require.NoError(t, handle(newMessage("ignored")))
	assert.ErrorIs(t, handle(newMessage("m")), inboxmiddleware.ErrMiddlewareOrder)
	assert.Empty(t, f.effects())
}

func TestRetryGetsTheMessagesOwnContextBack(t *testing.T) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{})
	retry, timeout := middleware.Retry{MaxRetries: 2}.Middleware, middleware.Timeout(time.Minute)
	runs := 0
	fail := func(*message.Message) error {
		runs++
		return errBoom
	}
	msg := newMessage("m")
	assert.ErrorIs(t, chain(fail, retry, f.Middleware("test"), timeout)(msg), errBoom)
	assert.Equal(t, 3, runs)
	assert.Nil(t, pgmill.Tx(msg.Context()))

	assert.ErrorContains(t, chain(fail, retry, timeout, f.Middleware("test"))(msg), "ResetContextOnRetry")
}
