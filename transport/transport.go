package transport

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/internal/delivery"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/queue"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/transport/internal/fanout"
)

// Transport is one replica's connection to the configured transport. It is safe
// for concurrent use.
type Transport struct {
	site
	side    *sidepool.Pool
	carrier carrier
	hub     *fanout.Hub

	running   chan struct{}
	stopping  context.Context
	stop      context.CancelFunc
	consuming sync.WaitGroup
	close     func() error

	mu        sync.Mutex // Guards the fields below, and is held throughout Start.
	reminder  *time.Timer
	receivers []*inboxmiddleware.Receiver
}

// Open checks config and connects. The pool stays the caller's, and the logger may be nil.
func Open(ctx context.Context, pool *pgxpool.Pool, config Config, logger watermill.LoggerAdapter) (*Transport, error) {
	if err := config.Validate(); err != nil {
		return nil, err
	}
	if pool == nil {
		return nil, failure.Config("pool", "is nil")
	}
	config.Transport, config.Consumer = config.name(), config.consumer()
	s, err := schema.Parse(config.Consumer.Schema)
	if err != nil {
		return nil, err
	}
	// On pgmq, a program that only publishes needs no schema of pgmill's.
	if config.Transport != PGMQQueue && config.Transport != PGMQTopics {
		if err := s.Check(ctx, pool); err != nil {
			return nil, err
		}
	}
	t := &Transport{side: sidepool.Open(pool), hub: fanout.New(max(config.Consumer.Concurrency, 1)), running: make(chan struct{})}
	t.site = site{pool, config, s, queue.NewWriter(pool, s, config.queueName()), cmp.Or[watermill.LoggerAdapter](logger, watermill.NopLogger{})}
	t.queue.KeyHeader = config.Consumer.orderedBy()
	release := func() {
		t.queue.Close()
		t.side.Close()
	}
	open, _ := lookUp(config.Transport)
	if t.carrier, err = open(ctx, t.site); err != nil {
		release()
		return nil, err
	}
	t.stopping, t.stop = context.WithCancel(context.Background())
	t.close = sync.OnceValue(func() error {
		defer release()
		t.stopConsuming()
		return t.carrier.Close()
	})
	return t, nil
}

// Name returns the transport's name, such as "amqp".
func (t *Transport) Name() string { return t.config.Transport }

// Run runs router, and starts consuming once all its handlers have subscribed.
// When ctx ends or the router is closed, running handlers get
// Consumer.CloseTimeout to finish, and Run returns nil.
//
// It passes the handlers' errors and panics on, so that dead letters have reasons.
func (t *Transport) Run(ctx context.Context, router *message.Router) error {
	defer t.stopConsuming()
	router.AddMiddleware(delivery.ReportFromInside)
	router.AddSubscriberDecorators(fanout.LearnNames)
	stopped := make(chan error, 1)
	go func() { stopped <- router.Run(ctx) }()
	select {
	case err := <-stopped:
		return err
	case <-router.Running():
	}
	err := t.Start(ctx)
	if err == nil {
		select {
		case err := <-stopped:
			return err
		case <-ctx.Done():
		}
	} else if ctx.Err() != nil || errors.Is(err, context.Canceled) || errors.Is(err, failure.ErrClosed) {
		err = nil // It was stopped while it started.
	}
	return errors.Join(err, router.Close(), <-stopped)
}

// Start binds the service to the topics subscribed so far, and consumes in the
// background until ctx ends, every subscription has ended, or the transport is
// closed. It is for programs that have several routers or none: with one, use
// [Transport.Run]. If it fails, the subscriptions end.
func (t *Transport) Start(ctx context.Context) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	handlers, err := t.hub.Seal()
	if err != nil {
		return err
	}
	t.forgetReminderLocked()
	if len(handlers) > 0 {
		if err := t.startLocked(ctx, handlers); err != nil {
			t.stop()
			t.hub.Close()
			return err
		}
	}
	close(t.running)
	return nil
}

func (t *Transport) startLocked(ctx context.Context, handlers map[string][]string) error {
	for _, receiver := range t.receivers {
		for _, name := range receiver.Names() {
			if handlers[name] == nil {
				return failure.Config("Receive", "a handler of %q was registered with the receiver afterwards, and would get nothing", name)
			}
		}
	}
	// The caller's own context is the parent, so that handlers cannot see it end first.
	ctx, cancel := context.WithCancel(ctx)
	t.consuming.Go(func() {
		select {
		case <-t.hub.Ended():
		case <-t.stopping.Done():
		case <-ctx.Done():
		}
		cancel()
		t.stop()
	})
	return t.consume(ctx, handlers)
}

// Running is closed once the service is bound to its topics and consumes.
func (t *Transport) Running() <-chan struct{} { return t.running }

// Check returns nil only while the transport runs, and both the database and the
// transport's own server answer. It suits a readiness check.
func (t *Transport) Check(ctx context.Context) error {
	select {
	case <-t.running:
	default:
		return errors.New("pgmill: the transport has not started")
	}
	if t.stopping.Err() != nil {
		return failure.ErrClosed
	}
	if err := t.side.Trouble(ctx, time.Now()); err != nil {
		return fmt.Errorf("pgmill: the database: %w", err)
	}
	return t.carrier.Ping(ctx)
}

func (t *Transport) stopConsuming() {
	t.stop()
	t.hub.Close()
	// Past this lock, any Start has either failed or added its goroutines.
	t.mu.Lock()
	t.forgetReminderLocked()
	t.mu.Unlock()
	t.consuming.Wait()
}

func (t *Transport) forgetReminderLocked() {
	if t.reminder != nil {
		t.reminder.Stop()
	}
}

// Close stops consuming, gives running handlers Consumer.CloseTimeout to finish,
// and closes the publisher. It leaves the pool open, and may be called more than once.
func (t *Transport) Close() error { return t.close() }
