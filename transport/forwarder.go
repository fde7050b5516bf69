package transport

import (
	"cmp"
	"context"
	"slices"
	"strconv"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/outboxforwarder"
)

// destination is the same on every transport, so that the progress which the
// outbox has stored still holds after a change.
const destination = "default"

// NewForwarder returns the forwarder that moves the outbox into the transport,
// and into any Config.Forwarder.Destinations beside it. The caller runs it.
func (t *Transport) NewForwarder() (*outboxforwarder.Forwarder, error) {
	config := t.config.forwarder()
	config.Destinations = slices.Concat([]outboxforwarder.Destination{{Name: destination, Publisher: t.Publisher()}}, config.Destinations)
	return outboxforwarder.NewForwarder(t.pool, config, t.logger)
}

// forwarder returns the forwarder's settings, with what other sections imply.
func (c Config) forwarder() outboxforwarder.Config {
	f := c.Forwarder
	f.Schema = cmp.Or(f.Schema, c.Outbox.Schema)
	if c.name() == PGMQQueue || c.name() == PGMQTopics {
		f.KeyHeader = cmp.Or(f.KeyHeader, c.PGMQ.Subscriber.KeyHeader)
	}
	f.KeyHeader = cmp.Or(f.KeyHeader, c.Consumer.KeyHeader)
	if c.name() == Local {
		f.MaxAttempts = cmp.Or(f.MaxAttempts, c.Consumer.MaxDeliveries)
		f.RetryDelay = cmp.Or(f.RetryDelay, c.Consumer.RetryDelay)
		f.MaxRetryDelay = cmp.Or(f.MaxRetryDelay, c.Consumer.MaxRetryDelay)
	}
	return f
}

// parkedShelf shows the outbox's parked rows as the local transport's dead
// letters, and refers to them by their row id.
type parkedShelf struct {
	pool   *pgxpool.Pool
	schema string
}

func (s parkedShelf) Count(ctx context.Context) (int, error) {
	admin, err := outboxforwarder.NewAdmin(s.pool, s.schema)
	if err != nil {
		return 0, err
	}
	stats, err := admin.Stats(ctx)
	return int(stats.Parked), err
}

func (s parkedShelf) List(ctx context.Context, limit int) ([]Entry, error) {
	admin, err := outboxforwarder.NewAdmin(s.pool, s.schema)
	if err != nil || limit <= 0 {
		return nil, err
	}
	parked, err := admin.Parked(ctx, outboxforwarder.Filter{Limit: limit})
	entries := make([]Entry, len(parked))
	for i, e := range parked {
		entries[i] = Entry{
			Ref: strconv.FormatInt(e.ID, 10), MessageID: e.Message.UUID, Topic: e.Topic, Reason: e.Error,
			Attempts: e.Attempts, At: e.At, Metadata: e.Message.Metadata, Payload: e.Message.Payload,
		}
	}
	return entries, err
}

func (s parkedShelf) Resend(ctx context.Context, chosen Selection) (int, error) {
	return s.change(ctx, chosen, (*outboxforwarder.Admin).Retry)
}

func (s parkedShelf) Discard(ctx context.Context, chosen Selection) (int, error) {
	return s.change(ctx, chosen, (*outboxforwarder.Admin).Discard)
}

func (s parkedShelf) change(
	ctx context.Context, chosen Selection, apply func(*outboxforwarder.Admin, context.Context, outboxforwarder.Filter) (int64, error),
) (int, error) {
	ids, some, err := chosen.Numbers()
	if !some {
		return 0, err
	}
	admin, err := outboxforwarder.NewAdmin(s.pool, s.schema)
	if err != nil {
		return 0, err
	}
	n, err := apply(admin, ctx, outboxforwarder.Filter{IDs: ids})
	return int(n), err
}
