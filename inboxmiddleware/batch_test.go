package inboxmiddleware_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/failure"
)

// delivered returns a message as pgmill's consumer would deliver it.
func delivered(ctx context.Context, id string, origin delivery.Origin) *message.Message {
	msg := newMessage(id)
	msg.SetContext(delivery.Begin(ctx, msg))
	delivery.SetOrigin(msg.Context(), origin)
	return msg
}

func writeAll(ctx context.Context, msgs []*message.Message) (err error) {
	for _, msg := range msgs {
		err = errors.Join(err, write(ctx, msg.UUID))
	}
	return err
}

func TestABatchIsOneTransactionWithoutRepeats(t *testing.T) {
	inEveryMode(t, func(t *testing.T, f *fixture, mode string) {
		require.NoError(t, f.consume(mode, func(*message.Message) error { return nil })(newMessage("old")))
		calls := 0
		apply := f.Batch("test", func(ctx context.Context, msgs []*message.Message) error {
			calls++
			return writeAll(ctx, msgs)
		}, f.options(mode)...)
		for range 2 {
			assert.Equal(t, make([]error, 5), apply(messagesWith("c", "old", "a", "c", "b")))
		}
		assert.Empty(t, apply(nil))
		assert.Equal(t, 1, calls)
		assert.Equal(t, []string{"c", "a", "b"}, f.effects())
	})
}

func TestOnlyTheBadMessagesOfABatchFailAndEachStopsItsKey(t *testing.T) {
	inEveryMode(t, func(t *testing.T, f *fixture, mode string) {
		f.exec(`alter table effects add unique (what) deferrable initially deferred`)
		faults := []func(context.Context) error{
			func(context.Context) error { return errBoom },
			func(context.Context) error { panic("boom") },
			func(ctx context.Context) error { _ = inTx(ctx, `select 1/0`); return nil },
			func(ctx context.Context) error { return inTx(ctx, `commit`) },
			func(ctx context.Context) error { return errors.Join(write(ctx, "twice"), write(ctx, "twice")) },
		}
		random := rand.New(rand.NewPCG(1, 2))
		applied := []string{}
		for round, fault := range faults {
			bad := map[string]bool{}
			var msgs []*message.Message
			for i := range 16 {
				msg := delivered(t.Context(), fmt.Sprint(round, "/", i), delivery.Origin{Key: random.Int64N(5)})
				msgs, bad[msg.UUID] = append(msgs, msg), i == 3 || random.IntN(8) == 0
			}
			results := f.Batch("test", func(ctx context.Context, msgs []*message.Message) error {
				err := writeAll(ctx, msgs)
				for _, msg := range msgs {
					if bad[msg.UUID] {
						return fault(ctx)
					}
				}
				return err
			}, f.options(mode)...)(msgs)

			stopped := map[int64]bool{}
			for i, msg := range msgs {
				switch key := delivery.OriginOf(msg.Context()).Key; {
				case stopped[key]:
					assert.ErrorIs(t, results[i], failure.ErrSkipped)
				case bad[msg.UUID]:
					stopped[key] = key != 0
					require.Error(t, results[i])
					assert.False(t, failure.IsUnhandled(results[i]) || errors.Is(results[i], failure.ErrSkipped), "%v", results[i])
				default:
					assert.NoError(t, results[i])
					applied = append(applied, msg.UUID)
				}
			}
		}
		assert.Equal(t, applied, f.effects())
		assert.ElementsMatch(t, applied, f.marked())
	})
}

func TestAMessageThatCannotBeAppliedDoesNotFailItsBatch(t *testing.T) {
	t.Parallel()
	f := newFixture(t, inboxmiddleware.Config{})
	ended, cancel := context.WithCancel(t.Context())
	one, two := delivery.Origin{Key: 1}, delivery.Origin{Key: 2}
	results := f.Batch("test", func(ctx context.Context, msgs []*message.Message) error {
		cancel()
		return writeAll(ctx, msgs)
	})([]*message.Message{
		delivered(t.Context(), "a", one), delivered(ended, "lease lost", two), delivered(t.Context(), "b", one),
		delivered(t.Context(), "", one), delivered(t.Context(), "c", one), newMessage("d"),
	})
	assert.ErrorIs(t, results[3], inboxmiddleware.ErrNoMessageID)
	assert.ErrorIs(t, results[4], failure.ErrSkipped)
	assert.NoError(t, errors.Join(results[0], results[2], results[5]))
	assert.Subset(t, f.effects(), []string{"a", "b", "d"})
	assert.ElementsMatch(t, f.marked(), f.effects())
}

func TestAnOutageUsesNoAttemptOfABatch(t *testing.T) {
	inEveryMode(t, func(t *testing.T, f *fixture, mode string) {
		proxy := f.behindProxy(inboxmiddleware.Config{})
		var msgs []*message.Message
		for i := range 8 {
			msgs = append(msgs, newMessage(strconv.Itoa(i)))
		}
		for _, err := range f.Batch("test", func(ctx context.Context, msgs []*message.Message) error {
			proxy.Cut()
			return writeAll(ctx, msgs)
		}, f.options(mode)...)(msgs) {
			assert.True(t, failure.IsUnhandled(err), "%v", err)
		}
		f.requireNothingApplied()
	})
}
