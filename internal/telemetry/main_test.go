package telemetry_test

import (
	"context"
	"crypto/rand"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/internal/testenv"
	"github.com/pgmill/pgmill/outboxforwarder"
	"github.com/pgmill/pgmill/transport"
)

func TestMain(m *testing.M) {
	testenv.RegisterChild("without providers", withoutProviders)
	testenv.Main(m)
}

var (
	spans   = tracetest.NewSpanRecorder()
	metrics = sdkmetric.NewManualReader()
	// Providers are global, so tests share them and use names of their own.
	installSDK = sync.OnceFunc(func() {
		otel.SetTracerProvider(sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans)))
		otel.SetMeterProvider(sdkmetric.NewMeterProvider(sdkmetric.WithReader(metrics)))
	})
)

func unique(name string) string { return name + "-" + strings.ToLower(rand.Text()[:8]) }

func database(t *testing.T) *pgxpool.Pool {
	installSDK()
	pool := testenv.Pool(t)
	require.NoError(t, pgmill.Migrate(t.Context(), pool))
	return pool
}

// service has a schema, a queue and a logger of its own.
type service struct {
	t      *testing.T
	name   string
	pool   *pgxpool.Pool
	road   *transport.Transport
	outbox *outboxforwarder.Publisher
	inbox  *inboxmiddleware.Inbox
	router *message.Router
	log    strings.Builder // All above debug. Read it after stop.
	stop   func()
}

// newService returns a service that, on pgmq-queue, sends to the queue of the one named next.
func newService(t *testing.T, pool *pgxpool.Pool, road, name, next string) *service {
	s := &service{t: t, name: name, pool: pool}
	logger := watermill.NewSlogLogger(slog.New(slog.NewTextHandler(&s.log, nil)))
	require.NoError(t, pgmill.Migrate(t.Context(), pool, name))
	config := transport.Config{
		Service: name, Transport: road, Outbox: outboxforwarder.PublisherConfig{Schema: name},
		Consumer: transport.ConsumerConfig{MaxDeliveries: 3, RetryDelay: 10 * time.Millisecond},
	}
	config.PGMQ.Publisher.Queue, config.PGMQ.Subscriber.Queue = next, name
	var err error
	s.road, err = transport.Open(t.Context(), pool, config, logger)
	require.NoError(t, err)
	s.outbox, err = outboxforwarder.NewPublisher(pool, config.Outbox, logger)
	require.NoError(t, err)
	s.inbox, err = inboxmiddleware.NewInbox(pool, inboxmiddleware.Config{Schema: name}, logger)
	require.NoError(t, err)
	s.router, err = message.NewRouter(message.RouterConfig{}, nil)
	require.NoError(t, err)
	return s
}

// run consumes topic under the inbox consumer of the service's name, and forwards.
func (s *service) run(topic string, handle message.NoPublishHandlerFunc) *service {
	t := s.t
	s.router.AddConsumerHandler(topic, topic, s.road.Subscriber(), handle).AddMiddleware(s.inbox.Middleware(s.name))
	forwarder, err := s.road.NewForwarder()
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	s.stop = sync.OnceFunc(func() {
		cancel()
		running.Wait()
		assert.NoError(t, forwarder.Close())
		assert.NoError(t, s.road.Close())
		assert.NoError(t, s.inbox.Close())
	})
	t.Cleanup(s.stop)
	running.Go(func() {
		defer cancel()
		assert.NoError(t, s.road.Run(ctx, s.router))
	})
	select {
	case <-s.road.Running():
	case <-ctx.Done():
		t.FailNow()
	}
	running.Go(func() { assert.NoError(t, forwarder.Run(ctx)) })
	return s
}

func event(ctx context.Context, id string) *message.Message {
	msg := message.NewMessageWithContext(ctx, id, []byte(`{}`))
	msg.Metadata.Set("aggregateId", "one key")
	return msg
}

// commit publishes in a business transaction.
func (s *service) commit(ctx context.Context, topic string, ids ...string) {
	require.NoError(s.t, pgmill.InTx(ctx, s.pool, func(ctx context.Context, _ pgx.Tx) error {
		var msgs []*message.Message
		for _, id := range ids {
			msgs = append(msgs, event(ctx, id))
		}
		return s.outbox.Publish(topic, msgs...)
	}))
}

func (s *service) awaitApplied(id string) {
	testenv.Eventually(s.t, id+" to be applied", func() bool {
		marks, err := s.inbox.Marks(s.t.Context(), id)
		require.NoError(s.t, err)
		return len(marks) > 0
	})
}

func succeed(*message.Message) error { return nil }
