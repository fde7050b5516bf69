package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/broadcast"
	"github.com/pgmill/pgmill/envelopemarshal"
	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/standin"
	"github.com/pgmill/pgmill/outboxforwarder"
	"github.com/pgmill/pgmill/pgmqpubsub"
	"github.com/pgmill/pgmill/transport"
)

// Service is one replica of a service. It is safe for concurrent use.
type Service struct {
	options
	pool      *pgxpool.Pool
	contracts *envelopemarshal.Marshaler
	config    transport.Config
	test      *standin.Test // Nil outside pgmilltest.

	events   message.Publisher
	commands standin.Commands
	router   *message.Router

	// These are nil in a test without a database.
	transport  *transport.Transport
	forwarder  *outboxforwarder.Forwarder
	inbox      *inboxmiddleware.Inbox
	runner     *intentstore.Runner
	broadcasts *broadcast.PubSub
	share      *share

	closers []func() error // In the order of opening.
	release func() error
	running chan struct{}
	health  health

	// life ends when the service is told to stop. Its cause is errStopped or a mistake.
	life context.Context
	stop context.CancelCauseFunc
	run  sync.WaitGroup

	mu       sync.Mutex // Guards the fields below, and orders stop against run.Add.
	started  bool
	registry registry // Constant once started.
}

// New connects a service to its database and transport. It creates or upgrades
// pgmill's tables, which needs no rights when there is nothing to do.
//
// A field of config that is zero comes from its PGMILL_* variable, or else has
// its default. The pool stays the caller's. ctx bounds only this call.
func New(ctx context.Context, pool *pgxpool.Pool, contracts *envelopemarshal.Marshaler, config transport.Config, opts ...Option) (*Service, error) {
	o, err := newOptions(opts)
	if err != nil {
		return nil, err
	}
	if contracts == nil {
		return nil, failure.Config("contracts", "is nil; make them with envelopemarshal.New")
	}
	s := &Service{options: o, pool: pool, contracts: contracts, config: config, test: standin.From(ctx), running: make(chan struct{})}
	s.life, s.stop = context.WithCancelCause(context.Background())
	s.release = sync.OnceValue(func() (err error) {
		for _, closer := range slices.Backward(s.closers) {
			err = errors.Join(err, closer())
		}
		return err
	})
	if s.schema != "" {
		fillSchemas(&s.config, s.schema)
	}
	if s.test != nil {
		s.test.Registered = s.registered
		s.events, s.commands = s.test.Events, s.test.Commands
	} else if s.config, err = withVariables(s.config); err != nil {
		return nil, err
	}
	if err := s.config.Validate(); err != nil {
		return nil, err
	}
	if s.events == nil {
		err = s.open(ctx)
	}
	if err = cmp.Or(err, s.makeRouter()); err != nil {
		return nil, errors.Join(err, s.release())
	}
	return s, nil
}

// open makes the plugins.
func (s *Service) open(ctx context.Context) (err error) {
	if s.pool == nil {
		return failure.Config("pool", "is nil")
	}
	c := &s.config
	if fillSchemas(c, pgmill.DefaultSchema); !s.noMigrate {
		if err := pgmill.Migrate(ctx, s.pool, schemasOf(c)...); err != nil {
			return err
		}
	}
	s.share = s.newShare()
	s.closers = append(s.closers, s.share.close)

	c.Outbox.Service = cmp.Or(c.Outbox.Service, c.Service)
	if s.events, err = outboxforwarder.NewPublisher(s.pool, c.Outbox, s.logger); err != nil {
		return err
	}
	c.AMQP.Versions = cmp.Or(c.AMQP.Versions, newestVersion(s.contracts))
	if s.transport, err = transport.Open(ctx, s.pool, *c, s.logger); errors.Is(err, pgmqpubsub.ErrNotInstalled) {
		return fmt.Errorf("%w; or choose a transport that needs no pgmq, as with PGMILL_TRANSPORT=sql", err)
	} else if err != nil {
		return err
	}
	s.closers = append(s.closers, s.transport.Close)
	if s.forwarder, err = s.transport.NewForwarder(); err != nil {
		return err
	}
	s.closers = append(s.closers, s.forwarder.Close)

	// Whatever the outbox took must fit, or an event could not reach every replica.
	live := broadcast.Config{Schema: c.Inbox.Schema, Service: c.Service, MaxMessageBytes: 64 << 20}
	if s.broadcasts, err = broadcast.New(s.pool, live, s.logger); err != nil {
		return err
	}
	s.closers = append(s.closers, s.broadcasts.Close)

	c.Inbox.Service, c.Inbox.Outbox = cmp.Or(c.Inbox.Service, c.Service), cmp.Or(c.Inbox.Outbox, s.Outbox())
	if s.inbox, err = inboxmiddleware.NewInbox(s.pool, c.Inbox, s.logger); err != nil {
		return err
	}
	s.closers = append(s.closers, s.inbox.Close)

	c.Intents.Service, c.Intents.Outbox = cmp.Or(c.Intents.Service, c.Service), cmp.Or(c.Intents.Outbox, s.Outbox())
	c.Intents.DB, c.Intents.KeyHeader = cmp.Or(c.Intents.DB, s.db), cmp.Or(c.Intents.KeyHeader, c.PGMQ.Subscriber.KeyHeader, c.Consumer.KeyHeader)
	if s.runner, err = intentstore.NewRunner(s.pool, c.Intents, s.logger); err != nil {
		return err
	}
	s.commands, s.closers = s.runner, append(s.closers, s.runner.Close)
	return nil
}

func (s *Service) makeRouter() (err error) {
	// The consumer and the runner end their handlers, and the router must outwait
	// both. The runner has the longer default.
	c := &s.config
	patience := max(c.Consumer.CloseTimeout, c.PGMQ.Subscriber.CloseTimeout, cmp.Or(c.Intents.CloseTimeout, 30*time.Second)) + 15*time.Second
	if s.router, err = message.NewRouter(message.RouterConfig{CloseTimeout: patience}, s.routerLogs); err != nil {
		return err
	}
	s.router.AddMiddleware(pgmill.ReportErrors, middleware.Recoverer)
	if s.session.Restore != nil {
		s.router.AddMiddleware(s.session.restoring)
	}
	return nil
}

// Router returns the router that runs the handlers. Add middleware and plain
// handlers before Run. Each handler of events runs in the inbox, innermost.
func (s *Service) Router() *message.Router { return s.router }

// Transport returns the transport, whose Subscriber feeds plain handlers.
func (s *Service) Transport() *transport.Transport { return s.transport }

// Runner returns the runner of the service's commands, to subscribe plain handlers
// and a cqrs.CommandProcessor to.
func (s *Service) Runner() *intentstore.Runner { return s.runner }

// Broadcasts returns the Pub/Sub that reaches the service's running replicas.
// [Broadcast] has it carry an event.
func (s *Service) Broadcasts() *broadcast.PubSub { return s.broadcasts }
