package transport

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/pgmq"
	"github.com/pgmill/pgmill/internal/wire"
	"github.com/pgmill/pgmill/transport/internal/intake"
)

// Neighbour is a Watermill subscriber that a service takes messages from, beside
// its transport. They are stored in the service's queue and then acked, and from
// there on are like any others. The subscriber stays the caller's to close.
type Neighbour struct {
	Subscriber message.Subscriber
	// Topics are subscribed to, and their messages go to the handlers of the same topics.
	Topics []string
	// ByName gives a message to the handlers of its "name" metadata instead, for
	// a neighbour that sends many kinds of event on one topic.
	ByName bool
	// EveryReplica has all replicas subscribe, which gives up order unless the
	// Pub/Sub keeps it among them. By default one replica at a time takes a topic.
	EveryReplica bool
	// Name tells neighbours apart that have a topic in common. The default is the
	// subscriber's type.
	Name string
}

func (n Neighbour) name() string { return cmp.Or(n.Name, fmt.Sprintf("%T", n.Subscriber)) }

func validateNeighbours(neighbours []Neighbour) error {
	seen := map[[2]string]bool{}
	for _, n := range neighbours {
		if n.Subscriber == nil || len(n.Topics) == 0 || slices.Contains(n.Topics, "") {
			return failure.Config("Neighbours", "each needs a Subscriber and Topics, none of them empty")
		}
		for _, topic := range n.Topics {
			if !wire.IsText(n.name() + topic) {
				return failure.Config("Neighbours", "the topic %.200q or its neighbour's name is not valid text", topic)
			}
			if seen[[2]string{n.name(), topic}] {
				return failure.Config("Neighbours", "%.200q is taken twice from %s; if those are two neighbours, give each a Name", topic, n.name())
			}
			seen[[2]string{n.name(), topic}] = true
		}
	}
	return nil
}

// intake returns the way into the service's queue in pgmill's own table.
func (s site) intake() *intake.Intake {
	settings := s.config.Consumer.settings()
	_ = settings.Fill() // Validate has checked them.
	return &intake.Intake{
		DB: s.queue.DB, Schema: s.schema, Service: s.config.queueName(), Queue: intake.Plain(s.queue), Lease: settings.Lease, Logger: s.logger,
	}
}

// followNeighbours stores the neighbours' messages until ctx ends. The queue exists by now.
func (t *Transport) followNeighbours(ctx context.Context, handlers map[string][]string) error {
	var sources []intake.Source
	for _, n := range t.config.Neighbours {
		for _, topic := range n.Topics {
			if !n.ByName && handlers[topic] == nil {
				return failure.Config("Neighbours", "no handler is subscribed to %.200q; add one, or set ByName", topic)
			}
		}
		sources = append(sources, intake.Source{Name: n.name(), Subscriber: n.Subscriber, Topics: n.Topics, ByName: n.ByName, EveryReplica: n.EveryReplica})
	}
	in := t.intake()
	if name := t.Name(); len(sources) > 0 && (name == PGMQQueue || name == PGMQTopics) {
		_, subscriber := t.config.pgmq()
		q, err := pgmq.ParseQueue("pgmq.subscriber.queue", subscriber.Queue)
		if err != nil {
			return err
		}
		in.Queue = intake.PGMQ(t.pool, in.DB, q, t.config.Consumer.orderedBy())
	}
	var subscriptions intake.Subscriptions
	err := in.Follow(ctx, &subscriptions, sources...)
	t.consuming.Go(subscriptions.Wait)
	return err
}
