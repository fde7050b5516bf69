package transport

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/transport/internal/amqproad"
	"github.com/pgmill/pgmill/transport/internal/aside"
	"github.com/pgmill/pgmill/transport/internal/dispatch"
	"github.com/pgmill/pgmill/transport/internal/sqlroad"
)

// The names of the built-in transports.
const (
	Local      = "local"
	PGMQQueue  = "pgmq-queue"
	PGMQTopics = "pgmq-topics"
	AMQP       = "amqp"
	SQL        = "sql"
)

type (
	// Shelf holds dead letters or unrouted messages. Its methods are the same on
	// every transport:
	//
	//	Count(ctx) (int, error)
	//	List(ctx, limit int) ([]Entry, error)  // oldest first
	//	Resend(ctx, Selection) (int, error)    // replay, or route again
	//	Discard(ctx, Selection) (int, error)
	//
	// Resend and Discard return how many entries left the shelf.
	Shelf = aside.Shelf
	// Entry is a message on a [Shelf], with the fields Ref, MessageID, Topic,
	// Reason, Attempts, At, Metadata and Payload.
	Entry = aside.Entry
	// Selection chooses entries: All of them, or those with the given Refs. The
	// zero value chooses none.
	Selection = aside.Selection
)

// road is what each transport provides.
type road interface {
	Publisher() message.Publisher
	// Consume binds the service to topics, and passes their messages to handle
	// until ctx ends. wait returns when the last of those calls has.
	Consume(ctx context.Context, topics []string, handle dispatch.Handler) (wait func(), err error)
	DeadLetters() Shelf
	Unrouted() Shelf
	// Close is called once, after consuming has ended.
	Close() error
}

type opener func(ctx context.Context, pool *pgxpool.Pool, config Config, logger watermill.LoggerAdapter) (road, error)

var registry = struct {
	sync.RWMutex
	openers map[string]opener
}{openers: map[string]opener{Local: openLocal, PGMQQueue: openPGMQ, PGMQTopics: openPGMQ, AMQP: openAMQP, SQL: openSQL}}

func lookUp(name string) (opener, bool) {
	registry.RLock()
	defer registry.RUnlock()
	open, ok := registry.openers[name]
	return open, ok
}

// Names returns the names of the built-in and registered transports, sorted.
func Names() []string {
	registry.RLock()
	defer registry.RUnlock()
	return slices.Sorted(maps.Keys(registry.openers))
}

func openAMQP(ctx context.Context, _ *pgxpool.Pool, config Config, logger watermill.LoggerAdapter) (road, error) {
	consumer, err := config.Consumer.WithDefaults()
	if err != nil {
		return nil, err
	}
	r, err := amqproad.Open(ctx, cmp.Or(config.Service, "pgmill"), config.AMQP, consumer, logger)
	return requireService(r, config), err
}

func openSQL(ctx context.Context, pool *pgxpool.Pool, config Config, logger watermill.LoggerAdapter) (road, error) {
	consumer, err := config.Consumer.WithDefaults()
	if err != nil {
		return nil, err
	}
	r, err := sqlroad.Open(ctx, pool, config.Service, config.SQL, consumer, logger)
	return requireService(r, config), err
}

var errNoService = failure.Config("service", "is required in order to consume, since it names the service's queue")

// requireService leaves a program without a service name nothing but publishing.
func requireService(r road, config Config) road {
	if config.Service != "" {
		return r
	}
	return publishOnly{r}
}

type publishOnly struct{ road }

func (publishOnly) Consume(context.Context, []string, dispatch.Handler) (func(), error) {
	return nil, errNoService
}

func (publishOnly) DeadLetters() Shelf { return aside.Unavailable{Err: errNoService} }
