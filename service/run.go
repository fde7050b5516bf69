package service

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/telemetry"
)

// lastForward bounds the forwarding of what was published during a shutdown.
const lastForward = 3 * time.Second

var errStopped = fmt.Errorf("%w: the service has been told to stop", failure.ErrClosed)

// Run runs the service until ctx ends or it is closed, and then returns nil. It
// outlasts any outage once it is running. Mistakes in registration make it
// return at once, with an error that lists them all. It can be called once.
//
// To stop, it takes no more work, lets running handlers finish, forwards what
// they published, and closes the plugins.
func (s *Service) Run(ctx context.Context) error {
	if err := s.start(); err != nil {
		return err
	}
	defer s.run.Done()
	defer context.AfterFunc(ctx, func() { s.stop(errStopped) })()
	// Handlers get the values of ctx.
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.life, cancel)()

	err := errors.Join(s.registry.mistakes...)
	if err == nil {
		err = s.serve(ctx)
	}
	s.stop(errStopped)
	if cause := context.Cause(s.life); !errors.Is(cause, errStopped) {
		err = errors.Join(err, cause)
	}
	return errors.Join(err, s.release())
}

func (s *Service) start() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.transport == nil:
		return failure.Config("Run", "the service has no database; use pgmilltest.Start")
	case s.started:
		return failure.Config("Run", "was called twice")
	case s.life.Err() != nil:
		return errStopped
	}
	s.started = true
	s.run.Add(1)
	return nil
}

func (s *Service) serve(ctx context.Context) error {
	// Deferred calls run last first: the helpers are stopped, and then waited for.
	var helpers sync.WaitGroup
	defer helpers.Wait()
	helping, stopHelping := context.WithCancel(context.WithoutCancel(ctx))
	defer stopHelping()

	if err := s.connectHandlers(); err != nil {
		return err
	}
	if err := s.listen(helping, &helpers); err != nil {
		return err
	}
	defer telemetry.Observe(s.levels)()
	helpers.Go(func() {
		// Until the service is bound to its topics, its own events would pass it by.
		select {
		case <-s.transport.Running():
			s.forward(helping)
		case <-helping.Done():
		}
	})
	return s.transport.Run(ctx, s.router)
}

func (s *Service) forward(ctx context.Context) {
	s.logger.Info("Service is running", watermill.LogFields{"service": s.config.Service, "transport": s.transport.Name()})
	close(s.running)
	if err := s.forwarder.Run(ctx); err != nil {
		s.stop(err)
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), lastForward)
	defer cancel()
	// What does not get through stays in the outbox, for another replica or the next start.
	for {
		if delivered, err := s.forwarder.ForwardOnce(ctx); delivered == 0 || err != nil {
			return
		}
	}
}

// connectHandlers hands what was registered to the plugins.
func (s *Service) connectHandlers() error {
	var inboxOptions []inboxmiddleware.Option
	if s.db != nil {
		inboxOptions = append(inboxOptions, inboxmiddleware.WithSQL(s.db))
	}
	s.share.divide(s.registry.commands)
	// Plugins add their middleware last, so these are innermost, in this order.
	s.router.AddPlugin(adding(s.share.middleware), s.inbox.Plugin(inboxOptions...))
	if s.session.Begin != nil {
		// The runner's middleware begins a command's transaction, and its handler joins that.
		s.router.AddPlugin(adding(s.runner.Middleware), adding(s.session.beginning))
	}

	plain := s.router.Handlers()
	var errs []error
	for _, h := range s.registry.handlers {
		switch {
		case plain[h.name] != nil:
			errs = append(errs, failure.Config(h.name, "the router already has a handler of this name"))
		case h.kind == event:
			s.router.AddConsumerHandler(h.name, h.topic, s.transport.NamedSubscriber(h.name), h.one)
		case h.kind == batch:
			apply := s.inbox.Batch(h.name, s.session.begun(h).handle, inboxOptions...)
			errs = append(errs, s.transport.SubscribeBatch(h.name, []string{h.topic}, s.session.apart(s.share.batches(apply))))
		case h.kind == command:
			errs = append(errs, s.runner.SetPolicy(h.topic, s.registry.commands[h.topic]))
			s.router.AddConsumerHandler(h.name, h.topic, s.runner, s.runner.Handler(h.one))
		}
	}
	if errs = append(errs, s.relay()); errors.Join(errs...) == nil {
		for _, schedule := range s.registry.schedules {
			s.address(schedule.Topic, schedule.Message)
			errs = append(errs, s.runner.Schedule(schedule))
		}
	}
	return errors.Join(errs...)
}

func adding(m message.HandlerMiddleware) message.RouterPlugin {
	return func(router *message.Router) error {
		router.AddMiddleware(m)
		return nil
	}
}

// Running is closed once the service consumes. It stays open if Run fails first.
func (s *Service) Running() <-chan struct{} { return s.running }

// Close stops the service as the end of Run's context does, and waits for it.
// Only a program that never calls Run needs it: what that publishes is forwarded
// by a running replica of the same service. It leaves the pool open, and
// may be called more than once.
func (s *Service) Close() error {
	s.mu.Lock()
	s.stop(errStopped)
	s.mu.Unlock()
	s.run.Wait()
	return s.release()
}
