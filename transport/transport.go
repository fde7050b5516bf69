package transport

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill"
	"github.com/pgmill/pgmill/envelopemarshal"
	"github.com/pgmill/pgmill/inboxmiddleware"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/transport/internal/fanout"
)

// remindAfter is how long subscriptions wait for Start before that is logged.
const remindAfter = 30 * time.Second

// Transport is one replica's connection to the configured transport. It is safe
// for concurrent use.
type Transport struct {
	pool   *pgxpool.Pool
	config Config
	logger watermill.LoggerAdapter
	road   road
	hub    *fanout.Hub

	running   chan struct{}
	stopping  context.Context
	stop      context.CancelFunc
	consuming sync.WaitGroup
	skipped   sync.Map // Topics that have been logged as skipped.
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
	if logger == nil {
		logger = watermill.NopLogger{}
	}
	config.Transport = config.name()
	open, _ := lookUp(config.Transport)
	road, err := open(ctx, pool, config, logger)
	if err != nil {
		return nil, err
	}
	t := &Transport{pool: pool, config: config, logger: logger, road: road, hub: fanout.New(), running: make(chan struct{})}
	t.stopping, t.stop = context.WithCancel(context.Background())
	t.close = sync.OnceValue(func() error {
		t.stopConsuming()
		return road.Close()
	})
	return t, nil
}

// Name returns the transport's name, such as "amqp".
func (t *Transport) Name() string { return t.config.Transport }

// Publisher returns the transport's publisher. Only on pgmq can it join the
// transaction in a message's context, and the other built-in ones refuse such a
// message: code that should run on any transport publishes to the outbox.
//
// Its Close does nothing, since a router closes the publisher of each handler
// that stops. [Transport.Close] closes it.
func (t *Transport) Publisher() message.Publisher { return publisher{t.road.Publisher()} }

type publisher struct{ message.Publisher }

func (publisher) Close() error { return nil }

// Pool lets a forwarder hand messages to pgmq in its own transaction. It is nil
// on other transports.
func (p publisher) Pool() *pgxpool.Pool {
	if pooled, ok := p.Publisher.(interface{ Pool() *pgxpool.Pool }); ok {
		return pooled.Pool()
	}
	return nil
}

// Subscriber returns the subscriber for all of the service's handlers. A topic
// may list several names with commas between, as a cqrs group's does.
//
// It delivers nothing before [Transport.Run] or [Transport.Start], and accepts
// no subscription after. Closing it ends all subscriptions.
func (t *Transport) Subscriber() message.Subscriber { return subscriber{t} }

type subscriber struct{ *Transport }

func (s subscriber) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	topics := envelopemarshal.SplitTopic(topic)
	if slices.Contains(topics, "") || strings.ContainsAny(topic, "*#") {
		return nil, failure.Config("topic", "%.200q is not a stable name; it can be neither empty nor a pattern", topic)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	messages, err := s.hub.Subscribe(ctx, topics...)
	if err == nil && s.reminder == nil {
		s.reminder = time.AfterFunc(remindAfter, func() {
			s.logger.Error("Subscriptions get no messages", errors.New("neither Transport.Run nor Transport.Start has been called"), nil)
		})
	}
	return messages, err
}

func (s subscriber) Close() error {
	s.stopConsuming()
	return nil
}

// Receive adds a handler to router that feeds receiver the names it handles.
// Register every module with the receiver first.
func (t *Transport) Receive(router *message.Router, receiver *inboxmiddleware.Receiver) error {
	topic := strings.Join(receiver.Names(), ",")
	if topic == "" {
		return failure.Config("Receive", "the receiver has no handlers; register them first")
	}
	t.mu.Lock()
	t.receivers = append(t.receivers, receiver)
	name := "pgmill.receiver." + strconv.Itoa(len(t.receivers))
	t.mu.Unlock()
	router.AddConsumerHandler(name, topic, t.Subscriber(), receiver.HandleBound)
	return nil
}

// Run runs router, and starts consuming once all its handlers have subscribed.
// When ctx ends or the router is closed, running handlers get
// Consumer.CloseTimeout to finish, and Run returns nil.
//
// It adds the pgmill.ReportErrors middleware, so that dead letters have reasons.
func (t *Transport) Run(ctx context.Context, router *message.Router) error {
	defer t.stopConsuming()
	router.AddMiddleware(pgmill.ReportErrors)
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
	} else if ctx.Err() != nil {
		err = nil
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
	topics, err := t.hub.Seal()
	if err != nil {
		return err
	}
	t.forgetReminderLocked()
	if len(topics) > 0 {
		if err := t.consumeLocked(ctx, topics); err != nil {
			t.hub.Close()
			return err
		}
	}
	close(t.running)
	return nil
}

func (t *Transport) consumeLocked(ctx context.Context, topics []string) error {
	for _, receiver := range t.receivers {
		for _, name := range receiver.Names() {
			if !t.hub.Wants(name) {
				return failure.Config("Receive", "a handler of %q was registered with the receiver afterwards, and would get nothing", name)
			}
		}
	}
	ctx, cancel := context.WithCancel(ctx)
	unlink := context.AfterFunc(t.stopping, cancel)
	wait, err := t.road.Consume(ctx, topics, t.deliver)
	if err != nil {
		unlink()
		cancel()
		return err
	}
	t.consuming.Go(func() {
		select {
		case <-t.hub.Ended():
		case <-ctx.Done():
		}
		cancel()
	})
	t.consuming.Go(func() {
		wait()
		t.hub.Close()
	})
	return nil
}

// deliver skips a topic that nobody wants only where the queue never asked for it.
func (t *Transport) deliver(topic string, msg *message.Message) error {
	if topic == "" {
		return failure.Permanent(errors.New("the message has no topic; its producer should set the name header"))
	}
	if !t.hub.Wants(topic) && (t.config.Transport == Local || t.config.Transport == PGMQQueue) {
		if _, logged := t.skipped.LoadOrStore(topic, true); !logged {
			t.logger.Info("Skipping a topic that no handler is subscribed to", watermill.LogFields{"topic": topic})
		}
		return nil
	}
	return t.hub.Deliver(topic, msg)
}

// Running is closed once the service is bound to its topics and consumes.
func (t *Transport) Running() <-chan struct{} { return t.running }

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

// DeadLetters returns the messages that this service's handlers gave up on.
func (t *Transport) DeadLetters() Shelf { return t.road.DeadLetters() }

// Unrouted returns the messages that were published to a topic that no service
// had subscribed to.
func (t *Transport) Unrouted() Shelf { return t.road.Unrouted() }

// Close stops consuming, gives running handlers Consumer.CloseTimeout to finish,
// and closes the publisher. It leaves the pool open, and may be called more than once.
func (t *Transport) Close() error { return t.close() }
