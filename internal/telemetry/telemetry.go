// Package telemetry reports traces and metrics to the global OpenTelemetry
// providers, by the messaging conventions. Without providers it does next to
// nothing.
package telemetry

import (
	"context"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/pgmill/pgmill/internal/failure"
)

const scope = "github.com/pgmill/pgmill"

// The trace always travels as W3C traceparent, so that it needs no set-up and
// both ends agree. Baggage stays out: a queue would store it.
var w3c propagation.TraceContext

// Traced reports whether ctx is part of a trace.
func Traced(ctx context.Context) bool { return trace.SpanContextFromContext(ctx).IsValid() }

// Detach returns ctx without its trace.
func Detach(ctx context.Context) context.Context {
	if !Traced(ctx) {
		return ctx
	}
	return trace.ContextWithSpanContext(ctx, trace.SpanContext{})
}

// Inject writes ctx's trace, if any, into metadata.
func Inject(ctx context.Context, md message.Metadata) { w3c.Inject(ctx, propagation.MapCarrier(md)) }

// Extract returns ctx with the trace that metadata carries, if any.
func Extract(ctx context.Context, md message.Metadata) context.Context {
	if md["traceparent"] == "" {
		return ctx
	}
	return w3c.Extract(ctx, propagation.MapCarrier(md))
}

// Place is somewhere that messages are sent to or handled from.
type Place struct {
	name   string
	tracer trace.Tracer
	attrs  []attribute.KeyValue
	set    metric.MeasurementOption
	*instruments
}

// At returns the place called name in a system such as "pgmq", "rabbitmq",
// "pgmill.outbox" or "pgmill.inbox". It uses the providers installed by now, or
// else the first that are installed later. Keep it: making one is not free.
func At(system, name string) *Place {
	name = failure.Storable(name)
	attrs := placeAttributes(system, name)
	return &Place{
		name: name, tracer: otel.Tracer(scope), attrs: attrs,
		set: metric.WithAttributeSet(attribute.NewSet(attrs...)), instruments: newInstruments(),
	}
}

func placeAttributes(system, name string) []attribute.KeyValue {
	return []attribute.KeyValue{attribute.String("messaging.system", system), attribute.String("messaging.destination.name", name)}
}

// Operation is a send or a handling in progress.
type Operation struct {
	place    *Place
	name     string
	span     trace.Span
	start    time.Time
	messages int
	count    metric.Int64Counter
	duration metric.Float64Histogram
}

// Send starts the sending of n messages. It has a span only inside a trace.
func (p *Place) Send(ctx context.Context, n int) Operation {
	op := Operation{place: p, name: "send", messages: n, count: p.sent, duration: p.sendDuration}
	if Traced(ctx) {
		_, op.span = p.tracer.Start(ctx, "send "+p.name, trace.WithSpanKind(trace.SpanKindProducer))
		op.describe(attribute.Int("messaging.batch.message_count", n))
	}
	return op.begin(ctx)
}

// Context returns ctx inside the operation's span, if it has one.
func (op Operation) Context(ctx context.Context) context.Context {
	if op.span == nil {
		return ctx
	}
	return trace.ContextWithSpan(ctx, op.span)
}

// Carry returns the messages to send in place of msgs, which it leaves unchanged.
// Their contexts are inside the send's span, so that it becomes the parent of
// their handling. A message of another trace stays in it, and the span links to it.
func (op Operation) Carry(msgs []*message.Message) []*message.Message {
	if op.span == nil {
		return msgs
	}
	carried := slices.Clone(msgs)
	for i, msg := range msgs {
		if own := trace.SpanContextFromContext(msg.Context()); own.TraceID() == op.span.SpanContext().TraceID() {
			carried[i] = message.NewMessageWithContext(op.Context(msg.Context()), msg.UUID, msg.Payload)
			carried[i].Metadata = msg.Metadata
		} else if own.IsValid() {
			op.span.AddLink(trace.Link{SpanContext: own})
		}
	}
	return carried
}

// Process starts the handling of msg, as part of the trace in ctx or else of
// the one that msg carries.
func (p *Place) Process(ctx context.Context, msg *message.Message) (context.Context, Operation) {
	op := Operation{place: p, name: "process", messages: 1, count: p.consumed, duration: p.processDuration}
	if !Traced(ctx) {
		ctx = Extract(ctx, msg.Metadata)
	}
	if tracing() {
		ctx, op.span = p.tracer.Start(ctx, "process "+p.name, trace.WithSpanKind(trace.SpanKindConsumer))
		op.describe(attribute.String("messaging.message.id", failure.Storable(msg.UUID)))
		op.link(msg)
	}
	return ctx, op.begin(ctx)
}

// ProcessBatch starts the handling of several messages at once. A span has only
// one parent, so theirs is linked to the span that sent each.
func (p *Place) ProcessBatch(ctx context.Context, msgs []*message.Message) (context.Context, Operation) {
	if len(msgs) == 1 {
		return p.Process(ctx, msgs[0])
	}
	op := Operation{place: p, name: "process", messages: len(msgs), count: p.consumed, duration: p.processDuration}
	if tracing() {
		ctx, op.span = p.tracer.Start(ctx, "process "+p.name, trace.WithSpanKind(trace.SpanKindConsumer))
		op.describe(attribute.Int("messaging.batch.message_count", len(msgs)))
		op.link(msgs...)
	}
	return ctx, op.begin(ctx)
}

// link ties the operation's span to the spans that sent msgs.
func (op Operation) link(msgs ...*message.Message) {
	if !op.span.IsRecording() {
		return
	}
	for _, msg := range msgs {
		if sent := trace.LinkFromContext(Extract(context.Background(), msg.Metadata)); sent.SpanContext.IsValid() {
			op.span.AddLink(sent)
		}
	}
}

// The API cannot be asked whether tracing is on, and its stand-in for a provider
// allocates for every span. So spans are started only if the provider that this
// package first saw makes them, or has been replaced since.
var (
	firstProvider = otel.GetTracerProvider()
	firstTraces   = makesSpans(firstProvider)
)

func tracing() bool { return firstTraces || otel.GetTracerProvider() != firstProvider }

// makesSpans relies on the API's rule that without an SDK a root span has no id.
// The span is never ended, and so never exported.
func makesSpans(provider trace.TracerProvider) bool {
	_, probe := provider.Tracer(scope).Start(context.Background(), "probe")
	return probe.SpanContext().IsValid()
}

func (op Operation) describe(extra attribute.KeyValue) {
	if op.span.IsRecording() {
		op.span.SetAttributes(op.place.attrs...)
		op.span.SetAttributes(extra, attribute.String("messaging.operation.name", op.name), attribute.String("messaging.operation.type", op.name))
	}
}

func (op Operation) begin(ctx context.Context) Operation {
	if op.duration.Enabled(ctx) || op.count.Enabled(ctx) {
		op.start = time.Now()
	}
	return op
}

// End finishes the operation, which failed if err is not nil.
func (op Operation) End(ctx context.Context, err error) {
	if op.span != nil {
		if err != nil {
			op.span.SetStatus(codes.Error, failure.Text(err))
			op.span.SetAttributes(errorType(err))
		}
		op.span.End()
	}
	if op.start.IsZero() {
		return
	}
	attrs := []attribute.KeyValue{attribute.String("messaging.operation.name", op.name)}
	if err != nil {
		attrs = append(attrs, errorType(err))
	}
	extra := metric.WithAttributes(attrs...)
	op.count.Add(ctx, int64(op.messages), op.place.set, extra)
	op.duration.Record(ctx, time.Since(op.start).Seconds(), op.place.set, extra)
}

func errorType(err error) attribute.KeyValue {
	kind := "failure"
	if failure.IsPermanent(err) {
		kind = "permanent"
	} else if failure.IsOutage(err) {
		kind = "outage"
	}
	return attribute.String("error.type", kind)
}
