package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/pgmill/pgmill/internal/entries"
	"github.com/pgmill/pgmill/internal/sidepool"
)

// isAlive holds for a row of replicas or handlers. Each is renewed every ten seconds at most.
const isAlive = `seen_at > now() - interval '30 seconds'`

// Service is a service that has run with this database.
type Service struct {
	Schema, Name string
	// Transport and Queue are empty for a service that only publishes.
	Transport, Queue string
	// Paused says that its queue is.
	Paused bool
	// Replicas are those that are running.
	Replicas []Replica
	Handlers []Handler
	// Subscriptions are the topics and patterns that reach its queue.
	Subscriptions []string
	// Destinations are where its outbox rows go.
	Destinations []Destination
}

// Replica is a running instance of a service.
type Replica struct {
	ID, Host          string
	StartedAt, SeenAt time.Time
}

// Handler is a handler that some replica runs, or has run.
type Handler struct {
	Name, Topic string
	// Since is when it first ran, and SeenAt when a replica last had it.
	Since, SeenAt time.Time
	// Running says that a replica has it now. Gone says that none has for so long
	// that messages no longer wait for it.
	Running, Gone bool
}

// owned is a record with the service that it belongs to.
type owned struct{ Schema, Service string }

type ownedReplica struct {
	owned
	Replica
}

type ownedHandler struct {
	owned
	Handler
}

const handlersSQL = `select {{name}}, service, handler, topic, since, seen_at, gone_at is null and ` + isAlive + `, gone_at is not null
	from {{schema}}.handlers order by topic, handler`

// Services returns every service, by name. If a part of the database cannot be
// read, it returns what it found in the rest with the error.
func (a *Admin) Services(ctx context.Context) ([]Service, error) {
	set, err := a.open(ctx, Filter{})
	if err != nil {
		return nil, err
	}
	errs := set.Errors()
	replicas, replicasErr := entries.FromEach[ownedReplica](ctx, set, &errs,
		`select {{name}}, service, id, host, started_at, seen_at from {{schema}}.replicas where `+isAlive+` order by started_at`)
	handlers, handlersErr := entries.FromEach[ownedHandler](ctx, set, &errs, handlersSQL)
	bindings, bindingsErr := a.Bindings(ctx)

	var services []Service
	find := func(o owned) *Service {
		i := slices.IndexFunc(services, func(s Service) bool { return o == owned{s.Schema, s.Name} })
		if i < 0 {
			i, services = len(services), append(services, Service{Schema: o.Schema, Name: o.Service})
		}
		return &services[i]
	}
	for _, h := range handlers {
		s := find(h.owned)
		if s.Handlers = append(s.Handlers, h.Handler); !h.Gone && !slices.Contains(s.Subscriptions, h.Topic) {
			s.Subscriptions = append(s.Subscriptions, h.Topic)
		}
	}
	for _, recorded := range set.Services {
		s := find(owned{recorded.Schema, recorded.Name})
		s.Transport, s.Queue = recorded.Transport, cmp.Or(recorded.PGMQQueue, recorded.Name)
		if s.Paused = set.IsPaused(s.Schema, PauseQueue, s.Queue); bindings[recorded.PGMQQueue] != nil {
			s.Subscriptions = bindings[recorded.PGMQQueue]
		}
	}
	for _, r := range replicas {
		s := find(r.owned)
		s.Replicas = append(s.Replicas, r.Replica)
	}
	for _, d := range destinationsOf(set) {
		if d.Service != "" {
			s := find(owned{d.Schema, d.Service})
			s.Destinations = append(s.Destinations, d)
		}
	}
	slices.SortFunc(services, func(a, b Service) int { return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Schema, b.Schema)) })
	return services, errors.Join(append(errs, replicasErr, handlersErr, bindingsErr)...)
}

// Bindings returns the topics and patterns that each pgmq queue is bound to.
func (a *Admin) Bindings(ctx context.Context) (map[string][]string, error) {
	return entries.Bindings(ctx, a.pool)
}

// ReleaseQueue forgets which service reads a pgmq queue, and removes the bindings
// that pgmill made for it. It is for a service that is gone for good. The queue
// keeps its messages. While a replica of the service runs, the error is [ErrServed].
func (a *Admin) ReleaseQueue(ctx context.Context, name string) error {
	set, err := a.open(ctx, Filter{Store: Queue})
	if err != nil {
		return err
	}
	i := slices.IndexFunc(set.Queues, func(q entries.PGMQQueue) bool { return q.String() == name })
	if i < 0 {
		return notFound(set, "pgmq queue", name)
	}
	var errs []error
	running, err := entries.FromEach[owned](ctx, set, &errs, `select {{name}}, name from {{schema}}.services
		where pgmq_queue = $1::text and name in (select service from {{schema}}.replicas where `+isAlive+`)`, name)
	if err := errors.Join(append(errs, err)...); err != nil {
		return err
	} else if len(running) > 0 {
		return fmt.Errorf("%w: service %.100q is running, and would miss events; stop it first", ErrServed, running[0].Service)
	}
	side := sidepool.Open(a.pool)
	defer side.Close()
	return set.Queues[i].Release(ctx, side)
}

// notFound returns ErrNotFound, unless the name may be in a part that could not be read.
func notFound(set *entries.Set, what, name string) error {
	return cmp.Or(errors.Join(set.Errors()...), fmt.Errorf("%w: there is no %s %.100q", ErrNotFound, what, name))
}
