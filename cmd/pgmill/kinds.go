package main

import (
	"cmp"
	"context"
	"errors"

	"github.com/pgmill/pgmill/outboxforwarder"
	"github.com/pgmill/pgmill/pgmqpubsub"
	"github.com/pgmill/pgmill/transport"
)

const (
	deadLetter    = string(pgmqpubsub.DeadLetter)
	unrouted      = string(pgmqpubsub.Unrouted)
	unroutedQueue = "unrouted"
)

// kind is one of the four ways in which a message is set aside.
type kind struct {
	noun string
	// stuck says why an entry may stay although it was retried.
	stuck string
	// open returns the kind's shelves by name. queue is the --queue flag.
	open func(ctx context.Context, e *env, queue string) (map[string]shelf, error)
}

const goneMeanwhile = "were changed by someone else meanwhile"

// kinds is keyed by the command's word for each.
var kinds = map[string]kind{
	"dead":     {"dead letter", goneMeanwhile + ", or have no topic", openDeadLetters},
	"unrouted": {"unrouted message", "still have no queue bound to their topic", openUnrouted},
	"parked":   {"parked row", goneMeanwhile, openParked},
	"kept":     {"kept intent", goneMeanwhile, openKept},
}

func openDeadLetters(ctx context.Context, e *env, queue string) (map[string]shelf, error) {
	if e.config.Transport == transport.Local && queue == "" {
		return openParked(ctx, e, queue) // There the outbox is the queue.
	}
	if shelves, err := openRoad(ctx, e, queue, (*transport.Transport).DeadLetters); shelves != nil || err != nil {
		return shelves, err
	}
	queues, err := e.queuesToChange(ctx, queue)
	admin, shelves := pgmqpubsub.NewAdmin(e.pool), map[string]shelf{}
	for _, name := range queues {
		shelves[name] = queueShelf{name, admin.DeadLetters, admin.ReplayDeadLetters, admin.DiscardDeadLetters}
	}
	return shelves, err
}

func openUnrouted(ctx context.Context, e *env, queue string) (map[string]shelf, error) {
	if queue != "" {
		return nil, errNoQueueHere
	}
	if shelves, err := openRoad(ctx, e, queue, (*transport.Transport).Unrouted); shelves != nil || err != nil {
		return shelves, err
	}
	admin, err := e.requirePGMQ(ctx)
	if err != nil {
		return nil, err
	}
	return map[string]shelf{unroutedQueue: queueShelf{"", admin.Unrouted, admin.Reroute, admin.DiscardUnrouted}}, nil
}

// openRoad returns nil unless the shelf is the amqp or sql transport's.
func openRoad(ctx context.Context, e *env, queue string, of func(*transport.Transport) transport.Shelf) (map[string]shelf, error) {
	if queue != "" {
		return nil, nil
	}
	road, err := e.road(ctx)
	if road == nil || err != nil {
		return nil, err
	}
	if len(e.flags.Schema) > 0 {
		return nil, errNoSchemaHere
	}
	return map[string]shelf{road.Name(): roadShelf{of(road)}}, nil
}

func openParked(ctx context.Context, e *env, queue string) (map[string]shelf, error) {
	return bySchema(ctx, e, queue, func(schema string) (shelf, error) {
		admin, err := outboxforwarder.NewAdmin(e.pool, schema)
		return outboxShelf{admin}, err
	})
}

func openKept(ctx context.Context, e *env, queue string) (map[string]shelf, error) {
	return bySchema(ctx, e, queue, func(schema string) (shelf, error) {
		store, err := e.intents(schema)
		return intentShelf{store}, err
	})
}

func bySchema(ctx context.Context, e *env, queue string, open func(schema string) (shelf, error)) (map[string]shelf, error) {
	schemas, err := e.schemasToChange(ctx, queue)
	if err != nil {
		return nil, err
	}
	shelves := map[string]shelf{}
	for _, schema := range schemas {
		if shelves[schema], err = open(schema); err != nil {
			return nil, err
		}
	}
	return shelves, nil
}

// A flag that cannot narrow a command is refused, lest the operator count on it.
var (
	errNoQueueHere  = usage("--queue applies only to dead letters and archives")
	errNoSchemaHere = usage("--schema does not apply to a transport's messages")
)

// schemasToChange returns the schemas of --schema, or else of the service whose
// config is given, or else all.
func (e *env) schemasToChange(ctx context.Context, queue string) ([]string, error) {
	if queue != "" {
		return nil, errNoQueueHere
	}
	if named := e.namedSchemas(); len(named) > 0 || e.flags.Config != "" {
		return orDefaultSchema(named), nil
	}
	schemas, err := e.allSchemas(ctx)
	if err == nil && len(schemas) == 0 {
		err = errors.New("this database has no schema of pgmill's; check the URL, or run pgmill migrate")
	}
	return schemas, err
}

// queuesToChange returns the given pgmq queue, or else the one that the config's
// service reads, or else all.
func (e *env) queuesToChange(ctx context.Context, queue string) (names []string, err error) {
	admin, err := e.requirePGMQ(ctx)
	if err != nil {
		return nil, err
	}
	c := e.config
	if queue = cmp.Or(queue, c.PGMQ.Subscriber.Queue); c.Transport == transport.PGMQQueue {
		queue = cmp.Or(queue, c.PGMQ.Publisher.Queue)
	}
	if queue = cmp.Or(queue, c.Service); queue != "" {
		return []string{queue}, nil
	}
	all, err := admin.Metrics(ctx)
	for _, q := range all {
		if q.Queue != unroutedQueue {
			names = append(names, q.Queue)
		}
	}
	return names, err
}

func (e *env) requirePGMQ(ctx context.Context) (*pgmqpubsub.Admin, error) {
	if len(e.flags.Schema) > 0 {
		return nil, errNoSchemaHere
	}
	admin, err := e.pgmq(ctx)
	if admin == nil && err == nil {
		err = errors.New("this database has no pgmq; for another transport, give the service's --config")
	}
	return admin, err
}
