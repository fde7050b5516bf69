package main

import (
	"cmp"
	"context"
	"math"
	"strconv"
	"strings"

	"github.com/pgmill/pgmill/intentstore"
	"github.com/pgmill/pgmill/outboxforwarder"
	"github.com/pgmill/pgmill/pgmqpubsub"
	"github.com/pgmill/pgmill/transport"
)

// batchRows bounds a transaction, and so the wait after an interrupt.
const batchRows = 10_000

// rowIDs returns the number that each key starts with. For a key without one
// it is zero, which no row has.
func rowIDs(keys []string) (ids []int64) {
	for _, key := range keys {
		number, _, _ := strings.Cut(key, "/")
		id, _ := strconv.ParseInt(number, 10, 64)
		ids = append(ids, id)
	}
	return ids
}

// queueShelf is a pgmq queue's dead letters, or the unrouted messages.
type queueShelf struct {
	queue          string
	list           func(context.Context, pgmqpubsub.Filter) ([]pgmqpubsub.Entry, error)
	retry, discard func(context.Context, pgmqpubsub.Filter) (int64, error)
}

func queueEntry(row pgmqpubsub.Entry) entry {
	return entry{
		key: strconv.FormatInt(row.ID, 10), MessageID: row.Message.UUID, Topic: row.Topic, At: row.At,
		Attempts: row.Attempts, Reason: row.Reason, Headers: row.Message.Metadata, Payload: row.Message.Payload,
	}
}

func (s queueShelf) page(ctx context.Context, f filter, cursor int64, limit int) (entries []entry, next int64, err error) {
	rows, err := s.list(ctx, pgmqpubsub.Filter{
		Queue: s.queue, IDs: rowIDs(f.keys), MessageID: f.messageID, Topic: f.topic, Reason: f.reason, Before: f.before,
		AfterID: cursor, Limit: limit,
	})
	for _, row := range rows {
		entries = append(entries, queueEntry(row))
	}
	if len(rows) >= limit {
		next = rows[len(rows)-1].ID
	}
	return entries, next, err
}

func (s queueShelf) change(ctx context.Context, do verb, keys []string) (int64, error) {
	return pick(do, s.retry, s.discard)(ctx, pgmqpubsub.Filter{Queue: s.queue, IDs: rowIDs(keys)})
}

func (queueShelf) batchSize() int { return batchRows }

// outboxShelf is an outbox's parked rows. A row is parked for each destination
// apart, so a key names both.
type outboxShelf struct{ admin *outboxforwarder.Admin }

func outboxEntry(row outboxforwarder.Entry) entry {
	return entry{
		key:       strings.TrimSuffix(strconv.FormatInt(row.ID, 10)+"/"+row.Destination, "/"),
		MessageID: row.Message.UUID, Topic: row.Topic, At: row.At,
		Attempts: row.Attempts, Reason: row.Error, Headers: row.Message.Metadata, Payload: row.Message.Payload,
	}
}

func (s outboxShelf) page(ctx context.Context, f filter, cursor int64, limit int) (entries []entry, next int64, err error) {
	rows, err := s.admin.Parked(ctx, outboxforwarder.Filter{
		IDs: rowIDs(f.keys), MessageID: f.messageID, Topic: f.topic, Error: f.reason, Before: f.before, AfterID: cursor, Limit: limit,
	})
	for _, row := range rows {
		entries = append(entries, outboxEntry(row))
	}
	if len(rows) >= limit {
		next = rows[len(rows)-1].ID
	}
	return entries, next, err
}

func (s outboxShelf) change(ctx context.Context, do verb, keys []string) (total int64, err error) {
	byDestination := map[string][]string{}
	for _, key := range keys {
		_, destination, _ := strings.Cut(key, "/")
		byDestination[destination] = append(byDestination[destination], key)
	}
	for destination, keys := range byDestination {
		n, err := pick(do, s.admin.Retry, s.admin.Discard)(ctx, outboxforwarder.Filter{IDs: rowIDs(keys), Destination: destination})
		if total += n; err != nil {
			return total, err
		}
	}
	return total, nil
}

func (outboxShelf) batchSize() int { return batchRows }

// onePage returns the limit for a store that cannot be searched or resumed
// cheaply, and so is read in one go.
func onePage(f filter) int {
	if f.enough > 0 && f.keys == nil && f.messageID+f.topic+f.reason == "" && f.before.IsZero() {
		return min(f.enough, math.MaxInt32)
	}
	return math.MaxInt32
}

// intentShelf is a schema's kept intents.
type intentShelf struct{ store *intentstore.Store }

func intentEntry(i intentstore.Intent) entry {
	return entry{
		key: i.ID, MessageID: i.ID, Topic: i.Topic, At: cmp.Or(i.KeptAt, i.RecordedAt),
		Attempts: i.Attempts, Reason: i.LastFailure, Headers: i.Metadata, Payload: i.Payload,
	}
}

func (s intentShelf) page(ctx context.Context, f filter, _ int64, _ int) (entries []entry, next int64, err error) {
	ids := f.keys
	if f.messageID != "" {
		ids = []string{f.messageID}
	}
	intents, err := s.store.List(ctx, intentstore.Filter{State: intentstore.Kept, Topic: f.topic, IDs: ids, Limit: onePage(f)})
	for _, intent := range intents {
		entries = append(entries, intentEntry(intent))
	}
	return entries, 0, err
}

func (s intentShelf) change(ctx context.Context, do verb, keys []string) (int64, error) {
	n, err := pick(do, s.store.ReturnAll, s.store.DiscardAll)(ctx, intentstore.Filter{IDs: keys})
	return int64(n), err
}

// batchSize has no bound, so that all the commands of an aggregate return at once and keep their order.
func (intentShelf) batchSize() int { return math.MaxInt32 }

// roadShelf is the dead letters or unrouted messages of the amqp or sql transport.
type roadShelf struct{ transport.Shelf }

func (s roadShelf) page(ctx context.Context, f filter, _ int64, _ int) (entries []entry, next int64, err error) {
	found, err := s.List(ctx, onePage(f))
	for _, e := range found {
		entries = append(entries, entry{
			key: e.Ref, MessageID: e.MessageID, Topic: e.Topic, At: e.At,
			Attempts: e.Attempts, Reason: e.Reason, Headers: e.Metadata, Payload: e.Payload,
		})
	}
	return entries, 0, err
}

func (s roadShelf) change(ctx context.Context, do verb, keys []string) (int64, error) {
	n, err := pick(do, s.Resend, s.Discard)(ctx, transport.Selection{Refs: keys})
	return int64(n), err
}

// batchSize has no bound, because on AMQP each change reads the whole queue.
func (roadShelf) batchSize() int { return math.MaxInt32 }
