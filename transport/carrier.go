package transport

import (
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/queue"
	"github.com/pgmill/pgmill/internal/schema"
)

// The names of the built-in transports.
const (
	Local      = "local"
	PGMQQueue  = "pgmq-queue"
	PGMQTopics = "pgmq-topics"
	AMQP       = "amqp"
	SQL        = "sql"
)

// carrier is what each transport provides. It only brings messages into the
// service's queue in Postgres, from where one consumer delivers them.
type carrier interface {
	Publisher() message.Publisher
	// Receive subscribes the service to topics, and then stores their messages in
	// its queue until ctx ends. wait returns when it has stopped.
	Receive(ctx context.Context, topics []string) (wait func(), err error)
	// Unsubscribe drops topics that no replica has had a handler for in a while. It
	// may be called again for the same ones.
	Unsubscribe(ctx context.Context, topics []string) error
	// Ping says whether the transport's own server answers.
	Ping(ctx context.Context) error
	Unrouted() Shelf
	// Close is called once, after consuming has ended.
	Close() error
}

// site is where a carrier works.
type site struct {
	pool *pgxpool.Pool
	// config has its Transport and its Consumer section filled in.
	config Config
	// schema holds the plain queue table, and queue writes to the service's part of it.
	schema schema.Schema
	queue  *queue.Writer
	logger watermill.LoggerAdapter
}

type opener func(ctx context.Context, s site) (carrier, error)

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

// inPostgres is the part of a carrier whose Publish writes to the queues themselves.
type inPostgres struct{}

func (inPostgres) Receive(context.Context, []string) (func(), error) { return func() {}, nil }
func (inPostgres) Unsubscribe(context.Context, []string) error       { return nil }
func (inPostgres) Ping(context.Context) error                        { return nil }
