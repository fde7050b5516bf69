package service

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/_examples/shop/contracts"
	"github.com/pgmill/pgmill/_examples/shop/live"
	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/outboxforwarder"
	"github.com/pgmill/pgmill/transport"
)

// ReadyPrefix starts the line that [Run] prints once the process consumes and
// serves HTTP. The rest of the line is its URL.
const ReadyPrefix = "ready on "

// process is what the services in one process share.
type process struct {
	pool      *pgxpool.Pool
	config    transport.Config
	logger    watermill.LoggerAdapter
	transport *transport.Transport
	receiver  *inboxmiddleware.Receiver
	router    *message.Router
	mux       *http.ServeMux
	tasks     []func(context.Context) error
}

// Run runs the services in this process, with HTTP on address, until ctx ends.
func Run(ctx context.Context, pool *pgxpool.Pool, config transport.Config, logger watermill.LoggerAdapter, address string, services ...Service) (err error) {
	// Each service has a schema of its own. The default one is for the sql transport.
	if err := pgmill.Migrate(ctx, pool); err != nil {
		return err
	}
	p := &process{pool: pool, config: config, logger: logger, mux: http.NewServeMux()}
	if p.transport, err = transport.Open(ctx, pool, config, logger); err != nil {
		return err
	}
	defer p.transport.Close()
	if p.receiver, err = inboxmiddleware.NewReceiver(config.Receiver, logger); err != nil {
		return err
	}
	if p.router, err = message.NewRouter(message.RouterConfig{}, logger); err != nil {
		return err
	}
	for _, s := range services {
		inbox, err := p.add(ctx, s)
		if err != nil {
			return fmt.Errorf("set up %s: %w", s.Name, err)
		}
		defer inbox.Close()
	}
	if err := p.transport.Receive(p.router, p.receiver); err != nil {
		return err
	}

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return p.transport.Run(ctx, p.router) })
	select {
	case <-p.transport.Running():
		group.Go(func() error { return p.serve(ctx, address) })
		for _, task := range p.tasks {
			group.Go(func() error { return task(ctx) })
		}
	case <-ctx.Done():
	}
	return group.Wait()
}

// add gives a service its schema, outbox, forwarder and inbox.
func (p *process) add(ctx context.Context, s Service) (*inboxmiddleware.Inbox, error) {
	if err := errors.Join(pgmill.Migrate(ctx, p.pool, s.Name), CreateTables(ctx, p.pool, s.Tables)); err != nil {
		return nil, err
	}
	config := p.config
	config.Outbox.Schema, config.Forwarder.Schema, config.Inbox.Schema, config.Intents.Schema = s.Name, s.Name, s.Name, s.Name

	outbox, err := outboxforwarder.NewPublisher(p.pool, config.Outbox, p.logger)
	if err != nil {
		return nil, err
	}
	events, err := cqrs.NewEventBusWithConfig(outbox, cqrs.EventBusConfig{
		Marshaler: contracts.Events, GeneratePublishTopic: contracts.Events.EventBusTopic,
	})
	if err != nil {
		return nil, err
	}
	config.Forwarder.Destinations = []outboxforwarder.Destination{
		{Publisher: p.transport.Publisher()},
		{Name: "live", Publisher: live.Announcer(p.pool), BestEffort: true},
	}
	forwarder, err := outboxforwarder.NewForwarder(p.pool, config.Forwarder, p.logger)
	if err != nil {
		return nil, err
	}
	p.tasks = append(p.tasks, forwarder.Run)

	handlers, err := s.Setup(&Kit{
		Pool: p.pool, Logger: p.logger, Config: config, Events: events, Router: p.router, Mux: p.mux,
		Go: func(task func(context.Context) error) { p.tasks = append(p.tasks, task) },
	})
	if err != nil {
		return nil, err
	}
	inbox, err := inboxmiddleware.NewInbox(p.pool, config.Inbox, p.logger)
	if err != nil {
		return nil, err
	}
	if err := p.receiver.Register(inbox, contracts.Events, handlers...); err != nil {
		return nil, errors.Join(err, inbox.Close())
	}
	return inbox, nil
}

// CreateTables runs a script under a lock, so that replicas can start together.
func CreateTables(ctx context.Context, pool *pgxpool.Pool, script string) error {
	return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, `select pg_advisory_xact_lock(hashtext('shop tables'));`+script)
		return err
	})
}

func (p *process) serve(ctx context.Context, address string) error {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	p.mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusNoContent) })
	server := &http.Server{
		Handler: p.mux, ReadHeaderTimeout: 10 * time.Second,
		BaseContext: func(net.Listener) context.Context { return ctx },
	}
	defer context.AfterFunc(ctx, func() { server.Close() })()
	fmt.Println(ReadyPrefix + "http://" + listener.Addr().String())
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
