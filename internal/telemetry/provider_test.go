package telemetry

import (
	"testing"

	"github.com/stretchr/testify/assert"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace/noop"
)

func TestProviderIsToldFromAStandInWithoutExportingASpan(t *testing.T) {
	t.Parallel()
	spans := tracetest.NewSpanRecorder()
	assert.True(t, makesSpans(sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))))
	assert.Empty(t, spans.Ended())
	assert.True(t, makesSpans(sdktrace.NewTracerProvider(sdktrace.WithSampler(sdktrace.NeverSample()))))
	assert.False(t, makesSpans(noop.NewTracerProvider()))
}
