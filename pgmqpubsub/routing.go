package pgmqpubsub

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/pgmq"
	"github.com/pgmill/pgmill/internal/telemetry"
	"github.com/pgmill/pgmill/internal/wake"
)

// route is where the messages of one topic go.
type route struct {
	topic string
	place *telemetry.Place
	// targets get every message. Topics and QueuesFor have none.
	targets []*target
	// mixed says that the queues do not tell which topic a message had.
	mixed         bool
	warned, noted atomic.Bool
}

// target is a queue that the publisher writes to.
type target struct {
	queue  pgmq.Queue
	sender pgmq.Sender
	hinter *wake.Hinter
	exists atomic.Bool
}

// call is one Publish.
type call struct {
	route *route
	rows  []pgmq.Row
	parts []part

	// With Topics, the parts were chosen by view, and hold as long as guard does.
	view     *view
	guard    *pgmq.Guard
	unrouted bool
	// When the transaction first asked a guard, and first one that locks Unrouted.
	asked, locked time.Time
}

type part struct {
	target *target
	rows   []pgmq.Row
}

func (p *Publisher) route(topic string) *route {
	return p.topics.Get(topic, func() *route {
		r := &route{topic: topic, place: telemetry.At(system, topic), mixed: true}
		queues := p.fixed
		if !p.config.Topics && p.config.QueuesFor == nil && len(queues) == 0 {
			queues, r.mixed = []pgmq.Queue{pgmq.TopicQueue(topic)}, false
		}
		for _, q := range queues {
			r.targets = append(r.targets, p.target(q))
		}
		return r
	})
}

func (p *Publisher) target(q pgmq.Queue) *target {
	return p.queues.Get(q, func() *target {
		return &target{queue: q, sender: q.Sender(), hinter: wake.NewHinter(p.pool, q.Table())}
	})
}

// routeOne adds a row to the queues that QueuesFor names for its message.
func (p *Publisher) routeOne(c *call, msg *message.Message, row pgmq.Row) error {
	names, err := p.config.QueuesFor(c.route.topic, msg)
	if err != nil {
		return err
	}
	queues, err := parseQueues("QueuesFor", names)
	if err == nil && len(queues) == 0 {
		err = failure.Config("QueuesFor", "named no queue for message %.64q, which would be lost", msg.UUID)
	}
	for _, q := range queues {
		c.parts = addRows(c.parts, p.target(q), row)
	}
	return failure.Permanent(err)
}

func addRows(parts []part, t *target, rows ...pgmq.Row) []part {
	i := slices.IndexFunc(parts, func(p part) bool { return p.target == t })
	if i < 0 {
		return append(parts, part{t, slices.Clip(rows)})
	}
	parts[i].rows = append(parts[i].rows, rows...)
	return parts
}

func (p *Publisher) ensureQueues(ctx context.Context, c *call) error {
	for _, part := range c.parts {
		if t := part.target; !t.exists.Load() {
			if _, err := t.queue.Ensure(ctx, p.side, pgmq.Writing, !p.config.DisableQueueCreation); err != nil {
				return err
			}
			t.exists.Store(true)
		}
	}
	return nil
}

func names(queues []pgmq.Queue) (names []string) {
	for _, q := range queues {
		names = append(names, q.String())
	}
	return names
}

// ForService is for package transport, which calls it before the first Publish.
// The publisher then records where the service's topics go, for the doctor.
//
// With Topics, home is the service's own queue or empty. Until its reader has
// bound it, it gets a copy of every message, provided that it exists or that
// expectReader has been called.
func (p *Publisher) ForService(service, home string) (expectReader func(), err error) {
	if p.service = service; home != "" {
		p.home, err = pgmq.ParseQueue("Queue", home)
	}
	return func() { p.expectsReader.Store(true) }, err
}

// note records, the first time, that the service publishes the route's topic.
func (p *Publisher) note(ctx context.Context, r *route) {
	if p.service == "" || p.config.QueuesFor != nil || r.noted.Load() || r.noted.Swap(true) || p.noted.Add(1) > pgmq.MaxPublications {
		return
	}
	publication := pgmq.Publication{Service: p.service, Topic: r.topic, Queues: names(p.fixed)}
	if err := publication.Note(ctx, p.side, !p.config.DisableQueueCreation); err != nil {
		p.logger.Debug("Cannot record a published topic", watermill.LogFields{"topic": r.topic, "error": err})
	}
}
