package telemetry_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/internal/telemetry"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/transport"
)

func spansOf(id trace.TraceID) []sdktrace.ReadOnlySpan {
	return slices.DeleteFunc(spans.Ended(), func(s sdktrace.ReadOnlySpan) bool { return s.SpanContext().TraceID() != id })
}

func attributeOf(s sdktrace.ReadOnlySpan, key attribute.Key) string {
	set := attribute.NewSet(s.Attributes()...)
	value, _ := set.Value(key)
	return value.AsString()
}

// ancestry describes the spans from the trace's root down to leaf.
func ancestry(leaf trace.SpanContext) (path []string) {
	byID := map[trace.SpanID]sdktrace.ReadOnlySpan{}
	for _, s := range spansOf(leaf.TraceID()) {
		byID[s.SpanContext().SpanID()] = s
	}
	for s := byID[leaf.SpanID()]; s != nil; s = byID[s.Parent().SpanID()] {
		path = append(path, fmt.Sprintf("%s: %s [%s]", s.SpanKind(), s.Name(), attributeOf(s, "messaging.system")))
	}
	slices.Reverse(path)
	return path
}

func TestOneTraceRunsFromTheBusinessTransactionThroughTwoServices(t *testing.T) {
	t.Parallel()
	pool := database(t)
	last := make(chan trace.SpanContext, 1)
	storefront := newService(t, pool, transport.PGMQQueue, "storefront", "fulfilment").run("stock-reserved", func(msg *message.Message) error {
		last <- trace.SpanContextFromContext(msg.Context())
		return nil
	})
	fulfilment := newService(t, pool, transport.PGMQQueue, "fulfilment", "storefront")
	fulfilment.run("order-placed", func(msg *message.Message) error {
		return fulfilment.outbox.Publish("stock-reserved", event(msg.Context(), "reserved"))
	})

	ctx, request := otel.Tracer("shop").Start(t.Context(), "POST /orders")
	storefront.commit(ctx, "order-placed", "placed")
	request.End()
	storefront.awaitApplied("reserved")
	storefront.stop()
	fulfilment.stop()

	assert.Equal(t, []string{
		"internal: POST /orders []",
		"producer: send order-placed [pgmill.outbox]", "producer: send default [pgmill.outbox]", "producer: send order-placed [pgmq]",
		"consumer: process fulfilment [pgmq]", "consumer: process fulfilment [pgmill.inbox]",
		"producer: send stock-reserved [pgmill.outbox]", "producer: send default [pgmill.outbox]", "producer: send stock-reserved [pgmq]",
		"consumer: process storefront [pgmq]", "consumer: process storefront [pgmill.inbox]",
	}, ancestry(<-last))
	for _, s := range spansOf(request.SpanContext().TraceID()) {
		if s.Name() == "process fulfilment" {
			assert.Equal(t, "placed", attributeOf(s, "messaging.message.id"))
		}
	}
}

func TestSendSpanIsTheParentOnEveryTransport(t *testing.T) {
	t.Parallel()
	for _, name := range []string{transport.Local, transport.PGMQQueue, transport.PGMQTopics, transport.SQL} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			handled := make(chan trace.SpanContext, 1)
			s := newService(t, database(t), name, unique("traced"), "").run("t", func(msg *message.Message) error {
				handled <- trace.SpanContextFromContext(msg.Context())
				return nil
			})
			ctx, request := otel.Tracer("shop").Start(t.Context(), "request")
			require.NoError(t, s.road.Publisher().Publish("t", event(ctx, "id")))
			request.End()
			s.awaitApplied("id")
			s.stop()

			path := ancestry(<-handled)
			require.Len(t, path, 4)
			assert.Contains(t, path[1], "producer: send t ")
			assert.Contains(t, path[2], "consumer: process ")
		})
	}
}

func TestSpanOfABatchIsLinkedToTheSpanThatSentEachMessage(t *testing.T) {
	t.Parallel()
	installSDK()
	var msgs []*message.Message
	var want, got []trace.SpanID
	for _, id := range []string{"a", "b"} {
		ctx, send := otel.Tracer("shop").Start(t.Context(), id)
		msg := event(t.Context(), id)
		telemetry.Inject(ctx, msg.Metadata)
		msgs, want = append(msgs, msg), append(want, send.SpanContext().SpanID())
	}
	ctx, op := telemetry.At("pgmq", "shop").ProcessBatch(t.Context(), msgs)
	op.End(ctx, nil)

	ended := spansOf(trace.SpanContextFromContext(ctx).TraceID())
	require.Len(t, ended, 1)
	for _, link := range ended[0].Links() {
		got = append(got, link.SpanContext.SpanID())
	}
	assert.Equal(t, want, got)
}

func TestMessagesOfOneBatchStayInTheirOwnTraces(t *testing.T) {
	t.Parallel()
	s := newService(t, database(t), transport.PGMQQueue, unique("batch"), "")
	want, got := map[string]trace.TraceID{}, map[string]trace.TraceID{}
	for _, id := range []string{"a", "b"} {
		ctx, request := otel.Tracer("shop").Start(t.Context(), id)
		s.commit(ctx, "t", id)
		request.End()
		want[id] = request.SpanContext().TraceID()
	}
	s.commit(t.Context(), "t", "untraced")
	s.run("t", func(msg *message.Message) error {
		got[msg.UUID] = trace.SpanContextFromContext(msg.Context()).TraceID()
		return nil
	}).awaitApplied("untraced")
	s.stop()

	assert.True(t, got["untraced"].IsValid())
	assert.NotContains(t, []trace.TraceID{want["a"], want["b"]}, got["untraced"])
	delete(got, "untraced")
	assert.Equal(t, want, got)
}

func TestFailedSpanSaysWhy(t *testing.T) {
	t.Parallel()
	installSDK()
	ctx, op := telemetry.At("pgmq", "shop").Process(t.Context(), event(t.Context(), "id"))
	op.End(ctx, pgmill.Permanent(errors.New("no carrier")))

	ended := spansOf(trace.SpanContextFromContext(ctx).TraceID())
	require.Len(t, ended, 1)
	assert.Equal(t, sdktrace.Status{Code: codes.Error, Description: "no carrier"}, ended[0].Status())
	assert.Equal(t, "permanent", attributeOf(ended[0], "error.type"))
}

func TestHealthyRunLogsNothingAboveDebug(t *testing.T) {
	t.Parallel()
	for _, road := range []string{transport.Local, transport.PGMQQueue, transport.SQL} {
		t.Run(road, func(t *testing.T) {
			t.Parallel()
			s := newService(t, database(t), road, unique("quiet"), "").run("t", succeed)
			s.commit(t.Context(), "t", "a", "a", "b")
			s.awaitApplied("b")
			s.stop()
			assert.Empty(t, s.log.String())
		})
	}
}

// oneMessage is all that telemetry does for a message at one hop.
func oneMessage(place *telemetry.Place, msg *message.Message) {
	place.Send(msg.Context(), 1).End(msg.Context(), nil)
	ctx, op := place.Process(msg.Context(), msg)
	place.Lag(ctx, 0)
	op.End(ctx, nil)
}

// withoutProviders needs a process of its own, since a provider cannot be removed.
func withoutProviders([]string) error {
	place, msg := telemetry.At("pgmq", "shop"), event(context.Background(), "id")
	if n := testing.AllocsPerRun(100, func() { oneMessage(place, msg) }); n > 0 {
		return fmt.Errorf("%v allocations", n)
	}
	installSDK()
	if oneMessage(place, msg); len(spans.Ended()) != 1 {
		return errors.New("a provider that was installed later is not used")
	}
	return nil
}

func TestNothingIsAllocatedUntilProvidersAreInstalled(t *testing.T) {
	t.Parallel()
	require.NoError(t, testenv.StartChild(t, "without providers").Wait())
}

// Run it with -run '^$', so that no test installs providers.
func BenchmarkWithoutProviders(b *testing.B) {
	place, msg := telemetry.At("pgmq", "shop"), event(b.Context(), "id")
	b.ReportAllocs()
	for b.Loop() {
		oneMessage(place, msg)
	}
}
