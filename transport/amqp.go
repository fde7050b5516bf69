package transport

import (
	"cmp"
	"context"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/queue"
	"github.com/pgmill/pgmill/transport/internal/amqproad"
	"github.com/pgmill/pgmill/transport/internal/dispatch"
)

// oldRoad stands in for a carrier until the transport has its own.
type oldRoad struct {
	road
	inPostgres
	site site
}

type road interface {
	Publisher() message.Publisher
	Consume(ctx context.Context, topics []string, handle dispatch.Handler) (wait func(), err error)
	Unrouted() Shelf
	Close() error
}

func (r oldRoad) Receive(ctx context.Context, topics []string) (func(), error) {
	return r.Consume(ctx, topics, func(topic string, msg *message.Message) error {
		return failure.Outage(r.site.queue.Store(msg.Context(), []queue.Row{queue.NewRow(topic, msg)}))
	})
}

func openAMQP(ctx context.Context, s site) (carrier, error) {
	consumer, _ := dispatch.Config{}.WithDefaults()
	r, err := amqproad.Open(ctx, cmp.Or(s.config.Service, "pgmill"), s.config.AMQP, consumer, s.logger)
	return oldRoad{road: r, site: s}, err
}
