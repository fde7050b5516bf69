package transport

import (
	"context"
	"math"
	"strconv"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/entries"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/transport/internal/aside"
)

type (
	// Shelf holds dead letters or unrouted messages. Its methods are the same on
	// every transport:
	//
	//	Count(ctx) (int, error)
	//	List(ctx, limit int) ([]Entry, error)  // oldest first
	//	Resend(ctx, Selection) (int, error)    // replay, or route again
	//	Discard(ctx, Selection) (int, error)
	//
	// Resend and Discard return how many entries left the shelf.
	Shelf = aside.Shelf
	// Entry is a message on a [Shelf], with the fields Ref, MessageID, Topic,
	// Reason, Attempts, At, Metadata and Payload.
	Entry = aside.Entry
	// Selection chooses entries: All of them, or those with the given Refs. The
	// zero value chooses none.
	Selection = aside.Selection
)

// DeadLetters returns the messages that this service's handlers gave up on.
func (t *Transport) DeadLetters() Shelf {
	if t.config.queueName() == "" {
		return aside.Unavailable{Err: errNoService}
	}
	if _, ok := t.carrier.(*pgmqCarrier); ok {
		_, subscriber := t.config.pgmq()
		return pgmqShelf(t.pool, subscriber.Queue, entries.Dead)
	}
	return t.plainShelf(entries.Dead)
}

// Unrouted returns the messages that were published to a topic that no service
// had subscribed to.
func (t *Transport) Unrouted() Shelf { return t.carrier.Unrouted() }

// shelf is the entries of one queue that are in one state. A Ref is a row's number.
type shelf struct {
	pool   *pgxpool.Pool
	scope  entries.Scope
	filter entries.Filter
}

func pgmqShelf(pool *pgxpool.Pool, queue string, state entries.State) Shelf {
	return shelf{pool, entries.Scope{PGMQ: true}, entries.Filter{Place: queue, States: []entries.State{state}}}
}

func (s site) plainShelf(state entries.State) Shelf {
	return shelf{
		s.pool, entries.Scope{Schemas: []schema.Schema{s.schema}, Store: entries.Queue, Bare: true},
		entries.Filter{Place: s.config.queueName(), States: []entries.State{state}},
	}
}

func (s shelf) Count(ctx context.Context) (int, error) {
	set, err := entries.Open(ctx, s.pool, s.scope)
	if err != nil {
		return 0, err
	}
	tally, err := set.Sum(ctx, s.filter)
	n, _ := tally.Of(s.filter.States...)
	return int(n), err
}

func (s shelf) List(ctx context.Context, limit int) (list []Entry, err error) {
	set, err := entries.Open(ctx, s.pool, s.scope)
	if err != nil || limit <= 0 {
		return nil, err
	}
	s.filter.Limit, s.filter.WithMessage = min(limit, math.MaxInt32), true
	found, err := set.Collect(ctx, s.filter)
	for _, e := range found {
		list = append(list, Entry{
			Ref: strconv.FormatInt(e.Row, 10), MessageID: e.MessageID, Topic: e.Topic, Reason: e.Reason,
			Attempts: e.Attempts, At: e.At, Metadata: e.Message.Metadata, Payload: e.Message.Payload,
		})
	}
	return list, err
}

func (s shelf) Resend(ctx context.Context, chosen Selection) (int, error) {
	return s.apply(ctx, entries.Retry, chosen)
}

func (s shelf) Discard(ctx context.Context, chosen Selection) (int, error) {
	return s.apply(ctx, entries.Discard, chosen)
}

func (s shelf) apply(ctx context.Context, v entries.Verb, chosen Selection) (int, error) {
	rows, some, err := chosen.Numbers()
	if !some {
		return 0, err
	}
	set, err := entries.Open(ctx, s.pool, s.scope)
	if err != nil {
		return 0, err
	}
	result, err := set.Apply(ctx, v, entries.InRows(s.filter, rows, 0), nil)
	return int(result.Changed), err
}
