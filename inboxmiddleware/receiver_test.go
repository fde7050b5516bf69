package inboxmiddleware_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/envelopemarshal"
	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/failure"
)

type (
	MovedV1 struct{ Key string }
	MovedV2 struct {
		Key  string
		Step int
	}
	Stopped struct{}
)

func (m MovedV2) EnvelopeAggregate() (string, string) { return "Parcel", m.Key }

var parcels = envelopemarshal.MustNew(
	envelopemarshal.Derived[MovedV1]("parcels"), envelopemarshal.Derived[MovedV2]("parcels"), envelopemarshal.Derived[Stopped]("parcels"),
	envelopemarshal.Upcast(func(old MovedV1) (MovedV2, error) { return MovedV2{old.Key, 1}, nil }),
)

func marshal(t *testing.T, event any) *message.Message {
	msg, err := parcels.Marshal(event)
	require.NoError(t, err)
	return msg
}

func writeMove(ctx context.Context, m *MovedV2) error { return write(ctx, fmt.Sprint(m.Key, m.Step)) }

func (f *fixture) receiver(handlers ...inboxmiddleware.Handler) *inboxmiddleware.Receiver {
	r, err := inboxmiddleware.NewReceiver(inboxmiddleware.ReceiverConfig{}, nil)
	require.NoError(f.t, err)
	require.NoError(f.t, r.Register(f.Inbox, parcels, handlers...))
	return r
}

func TestARetryRunsOnlyTheHandlerThatFailed(t *testing.T) {
	t.Parallel()
	tracking, billing := newFixture(t, inboxmiddleware.Config{}), newFixture(t, inboxmiddleware.Config{Schema: "billing"})
	msg := marshal(t, MovedV1{"a"})
	broken := true
	r := tracking.receiver(inboxmiddleware.On("tracking.move", func(ctx context.Context, m *MovedV2) error {
		assert.Equal(t, msg.UUID, cqrs.OriginalMessageFromCtx(ctx).UUID)
		err := writeMove(ctx, m)
		if broken {
			panic("boom")
		}
		return err
	}))
	require.NoError(t, r.Register(billing.Inbox, parcels, inboxmiddleware.On("billing.charge", writeMove, billing.options("sql")...)))

	require.Error(t, r.Handle(msg))
	assert.ErrorContains(t, delivery.Reason(msg.Context()), "tracking.move: pgmill: the handler panicked: boom")
	tracking.requireNothingApplied()
	assert.Equal(t, []string{"a1"}, billing.effects())

	broken = false
	require.NoError(t, r.Handle(msg))
	assert.Equal(t, []string{"a1"}, tracking.effects())
	assert.Equal(t, []string{"a1"}, billing.effects())
}

func TestAMessageIsGivenUpOnlyWhenEveryFailureIsPermanent(t *testing.T) {
	t.Parallel()
	second := errBoom
	r := newFixture(t, inboxmiddleware.Config{}).receiver(
		inboxmiddleware.On("first", func(context.Context, *Stopped) error { return pgmill.Permanent(errBoom) }),
		inboxmiddleware.On("second", func(context.Context, *Stopped) error { return second }),
	)
	msg := marshal(t, Stopped{})
	assert.False(t, pgmill.IsPermanent(r.Handle(msg)))
	second = nil
	assert.True(t, pgmill.IsPermanent(r.Handle(msg)))
}

func TestAnUnwantedNameFailsOnlyOnABoundQueue(t *testing.T) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{})
	r := f.receiver(inboxmiddleware.On("move", writeMove))
	assert.Equal(t, []string{"parcels.moved"}, r.Names())
	assert.Equal(t, map[string][]int{"parcels.moved": {1, 2}}, r.Versions())

	unwanted := marshal(t, Stopped{})
	assert.NoError(t, r.Handle(unwanted))
	assert.NoError(t, r.Publish("parcels.stopped", unwanted))
	err := r.HandleBound(unwanted)
	assert.ErrorIs(t, err, inboxmiddleware.ErrNoHandler)
	assert.False(t, pgmill.IsPermanent(err))
	f.requireNothingApplied()

	require.NoError(t, r.HandleBound(marshal(t, MovedV1{"a"})))
	assert.Equal(t, []string{"a1"}, f.effects())
}

func TestAMessageThatCannotBeReadIsNeverSkipped(t *testing.T) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{})
	r := f.receiver(inboxmiddleware.On("move", writeMove))
	newer := marshal(t, MovedV2{})
	newer.Metadata.Set("version", "3")
	assert.ErrorIs(t, r.Handle(newer), envelopemarshal.ErrUnknownVersion)
	for _, err := range []error{r.Handle(newMessage("bare")), r.Publish("parcels.moved", newMessage("bare"))} {
		var bad *envelopemarshal.HeaderError
		require.ErrorAs(t, err, &bad)
		assert.Equal(t, "name", bad.Header)
	}
	f.requireNothingApplied()
}

func TestABadRegistrationAddsNoHandler(t *testing.T) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{})
	r := f.receiver(inboxmiddleware.On("move", writeMove))
	good := inboxmiddleware.On("stop", func(context.Context, *Stopped) error { return nil })
	for reason, bad := range map[string]inboxmiddleware.Handler{
		"already handles":   inboxmiddleware.On("move", writeMove),
		"handle the newest": inboxmiddleware.On("old", func(context.Context, *MovedV1) error { return nil }),
		"unknown contract":  inboxmiddleware.On("text", func(context.Context, *string) error { return nil }),
		"has no function":   inboxmiddleware.On[Stopped]("nil", nil),
		"bytes of text":     inboxmiddleware.On("", writeMove),
	} {
		assert.ErrorContains(t, r.Register(f.Inbox, parcels, good, bad), reason)
	}
	assert.ErrorIs(t, r.Register(nil, parcels, good), pgmill.ErrConfig)
	assert.Equal(t, []string{"parcels.moved"}, r.Names())
}

func TestPublishKeepsOrderAndStopsAKeyAtItsFirstFailure(t *testing.T) {
	inEveryMode(t, func(t *testing.T, f *fixture, mode string) {
		broken := true
		r := f.receiver(inboxmiddleware.On("move", func(ctx context.Context, m *MovedV2) error {
			if broken && m.Step == 2 && m.Key != "b" {
				return errBoom
			}
			return writeMove(ctx, m)
		}, f.options(mode)...))
		var batch []*message.Message
		for step := 1; step <= 3; step++ {
			for _, key := range []string{"a", "b", ""} {
				batch = append(batch, marshal(t, MovedV2{key, step}))
			}
		}
		of := func(key string) []string {
			return slices.DeleteFunc(f.effects(), func(what string) bool { return strings.TrimRight(what, "123") != key })
		}

		err := r.Publish("parcels.moved", batch...)
		assert.ErrorIs(t, err, errBoom)
		assert.False(t, failure.IsUnhandled(err))
		assert.Equal(t, []string{"a1"}, of("a"))
		assert.Equal(t, []string{"b1", "b2", "b3"}, of("b"))
		assert.ElementsMatch(t, []string{"1", "3"}, of(""), "messages without a key hold nothing back")

		broken = false
		require.NoError(t, r.Publish("parcels.moved", batch...))
		assert.Equal(t, []string{"a1", "a2", "a3"}, of("a"))
		assert.Len(t, f.effects(), 9)
	})
}

func TestPublishHandlesKeysSideBySide(t *testing.T) {
	t.Parallel()
	var arrived sync.WaitGroup
	arrived.Add(3)
	r := newFixture(t, inboxmiddleware.Config{}).receiver(inboxmiddleware.On("move", func(context.Context, *MovedV2) error {
		arrived.Done()
		arrived.Wait()
		return nil
	}))
	batch := []*message.Message{marshal(t, MovedV2{Key: "a"}), marshal(t, MovedV2{Key: "b"}), marshal(t, MovedV2{Key: "c"})}
	assert.NoError(t, receive(t, start(func() error { return errors.Join(r.Publish("none"), r.Publish("parcels.moved", batch...)) })))
}

func TestPublishRefusesToRunAheadOfATransaction(t *testing.T) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{})
	r := f.receiver(inboxmiddleware.On("move", writeMove))
	err := pgmill.InTx(t.Context(), f.pool, func(ctx context.Context, _ pgx.Tx) error {
		msg := marshal(t, MovedV2{})
		msg.SetContext(ctx)
		return r.Publish("parcels.moved", msg)
	})
	assert.ErrorIs(t, err, pgmill.ErrConfig)
	f.requireNothingApplied()
}

func TestPublishKeepsWhatWasFinishedWhenItsTimeRunsOut(t *testing.T) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{})
	ctx, timeUp := context.WithCancel(t.Context())
	release := make(chan struct{})
	defer close(release)
	r := f.receiver(inboxmiddleware.On("move", func(ctx context.Context, m *MovedV2) error {
		if m.Step == 2 {
			timeUp()
			<-release
		}
		return writeMove(ctx, m)
	}))
	assert.Equal(t, []string{"move"}, r.Consumers("parcels.moved"))
	batch := []*message.Message{marshal(t, MovedV2{"a", 1}), marshal(t, MovedV2{"a", 2}), marshal(t, MovedV2{"a", 3})}
	for _, msg := range batch {
		msg.SetContext(ctx)
	}
	var results failure.Each
	require.ErrorAs(t, r.Publish("parcels.moved", batch...), &results)
	assert.NoError(t, results[0])
	require.Error(t, results[1])
	assert.False(t, failure.IsUnhandled(results[1]), "a handler that always hangs must use up its attempts")
	assert.ErrorIs(t, results[2], failure.ErrSkipped)
	assert.Equal(t, []string{"a1"}, f.effects())
	assert.True(t, r.ReportsEach(r))
	assert.False(t, r.ReportsEach(struct{ *inboxmiddleware.Receiver }{r}))
}
