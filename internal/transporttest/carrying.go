package transporttest

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/delay"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/trace"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/transport"
)

func onlyCommittedMessagesArrive(t *testing.T, w *World) {
	w.Open(w.Service).On(w.Topic, Apply("book"), w.Inbox.Middleware("book")).Start()

	w.Commit(w.Topic, Event("first", "k"))
	require.ErrorIs(t, pgmill.InTx(t.Context(), w.Pool, func(ctx context.Context, _ pgx.Tx) error {
		require.NoError(t, w.Write(ctx, w.Topic, Event("rolled back", "k")))
		return assert.AnError
	}), assert.AnError)
	w.Commit(w.Topic, Event("last", "k"))

	w.AwaitEffects("book", "first", "last")
}

func duplicatesAreAppliedOnce(_ *testing.T, w *World) {
	w.Open(w.Service).On(w.Topic, Apply("book"), w.Inbox.Middleware("book")).Start()

	w.Commit(w.Topic, Event("twice", "k"))
	w.Commit(w.Topic, Event("twice", "k"), Event("last", "k"))

	w.AwaitEffects("book", "twice", "last")
}

func anyPayloadIDAndMetadataArriveUnchanged(t *testing.T, w *World) {
	got := make(chan *message.Message, 8)
	w.Open(w.Service).On(w.Topic, Collect(got)).Start()
	everyByte := make([]byte, 256)
	for i := range everyByte {
		everyByte[i] = byte(i)
	}
	sent := []*message.Message{Event("bytes", "k"), Event("empty", "k"), Event(strings.Repeat("é'\x00", 200), "k"), Event("large", "k")}
	sent[0].Payload, sent[1].Payload, sent[3].Payload = everyByte, nil, []byte(strings.Repeat(string(everyByte), 4096))
	for name, value := range map[string]string{
		"raw": string(everyByte), strings.Repeat("long", 100): "v", "CC": "a", "x-death": "b", "pgmill-topic": "c", "": "d", "version": "1.2.3",
	} {
		sent[0].Metadata.Set(name, value)
	}

	w.Commit(w.Topic, sent...)

	for _, want := range sent {
		msg := Receive(t, got)
		assert.Equal(t, want.UUID, msg.UUID)
		assert.True(t, string(want.Payload) == string(msg.Payload), "payload of %q", want.UUID)
		assert.Subset(t, msg.Metadata, want.Metadata)
	}
}

func handlerRunsInThePublishersTrace(t *testing.T, w *World) {
	inTrace := func(ctx context.Context, id byte) context.Context {
		return trace.ContextWithSpanContext(ctx, trace.NewSpanContext(trace.SpanContextConfig{TraceID: trace.TraceID{id}, SpanID: trace.SpanID{id}}))
	}
	got := make(chan trace.TraceID, 3)
	r := w.Open(w.Service).On(w.Topic, func(msg *message.Message) error {
		got <- trace.SpanContextFromContext(msg.Context()).TraceID()
		return nil
	})
	r.ctx = inTrace(r.ctx, 9)
	r.Start()

	direct := Event("direct", "k")
	direct.SetContext(inTrace(t.Context(), 1))
	require.NoError(t, r.Publisher().Publish(w.Topic, direct))
	require.NoError(t, pgmill.InTx(inTrace(t.Context(), 2), w.Pool, func(ctx context.Context, _ pgx.Tx) error {
		return w.Write(ctx, w.Topic, Event("forwarded", "k"))
	}))
	w.Commit(w.Topic, Event("untraced", "k"))
	for _, want := range []trace.TraceID{{1}, {2}, {}} {
		assert.Equal(t, want, Receive(t, got))
	}
}

func delayedMessageWaitsAndHoldsNothingBack(t *testing.T, w *World) {
	got := make(chan *message.Message, 3)
	r := w.Open(w.Service).On(w.Topic, Collect(got)).Consume()
	distant, soon, began := Event("distant", "k"), Event("soon", "k"), time.Now()
	delay.Message(distant, delay.For(time.Hour))
	delay.Message(soon, delay.For(800*time.Millisecond))

	require.NoError(t, r.Publisher().Publish(w.Topic, distant, Event("now", "k"), soon))
	assert.Equal(t, "now", Receive(t, got).UUID)
	assert.Equal(t, "soon", Receive(t, got).UUID)
	assert.GreaterOrEqual(t, time.Since(began), 800*time.Millisecond)
}

func twoServicesEachGetEveryMessage(_ *testing.T, w *World) {
	// They share the database, and the names of their handlers too.
	w.Open(w.Service+"-billing").On(w.Topic, Apply("billing"), w.Inbox.Middleware("handler")).Start()
	w.Open(w.Service).On(w.Topic, Apply("shipping"), w.Inbox.Middleware("handler")).Start()
	series := Series(3, 0, 20)
	w.Commit(w.Topic, series...)
	w.AwaitSeries("shipping", series)
	w.AwaitSeries("billing", series)
}

func unroutedMessagesGoToTheirFirstSubscriberInOrder(t *testing.T, w *World) {
	old := w.Applying("other", w.Other).Start()
	w.Commit(w.Topic, Event("1", "k"), Event("unwanted", "k"), Event("2", "k"))
	w.Commit(w.Other, Event("wanted", "k"))
	w.AwaitEffects("other", "wanted")

	unwanted := AwaitEntries(t, old.Unrouted(), 3)[1]
	assert.Equal(t, []string{"unwanted", w.Topic}, []string{unwanted.MessageID, unwanted.Topic})
	n, err := old.Unrouted().Discard(t.Context(), transport.Selection{Refs: []string{unwanted.Ref}})
	require.NoError(t, err)
	assert.Equal(t, 1, n)

	w.Applying("other", w.Other, "book", w.Topic).Start()
	w.Commit(w.Topic, Event("3", "k"))
	w.AwaitEffects("book", "1", "2", "3")
	AwaitEntries(t, old.Unrouted(), 0)
}

func handlersOfANewReplicaGetEveryMessage(t *testing.T, w *World) {
	old := w.Applying("book", w.Topic).Start()
	w.Applying("book", w.Topic, "mail", w.Topic, "added", w.Other).Start()

	first, second := Series(5, 0, 100), Series(5, 100, 300)
	w.Commit(w.Topic, first...)
	w.Commit(w.Other, second...)
	w.AwaitSeries("book", first)
	w.AwaitSeries("mail", first)
	w.AwaitSeries("added", second)
	AwaitEntries(t, old.DeadLetters(), 0)
}
