package pgmqpubsub

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/pgmq"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/txctx"
	"github.com/pgmill/pgmill/internal/wake"
)

// Admin is the operator's view of a database's queues.
type Admin struct{ pool *pgxpool.Pool }

// NewAdmin returns the Admin of pool's database.
func NewAdmin(pool *pgxpool.Pool) *Admin { return &Admin{pool} }

// Installation describes a database's pgmq.
type Installation struct {
	// Version is the extension's. It is empty for a SQL-only install.
	Version string
	// Topics says that pgmq can route by topic.
	Topics bool
}

// Installation runs the start-up check. It returns [ErrNotInstalled] or
// [ErrTooOld] if the database's pgmq cannot be used.
func (a *Admin) Installation(ctx context.Context) (Installation, error) {
	side := sidepool.Open(a.pool)
	defer side.Close()
	in, err := pgmq.Check(ctx, side)
	return Installation{Version: in.Version, Topics: in.Topics}, err
}

// QueueMetrics counts a queue's messages by state.
type QueueMetrics struct {
	Queue string
	// Bindings are the topics and patterns that the queue is bound to.
	Bindings []string
	// Ready messages are due, although their key may hold them back. InFlight
	// ones are leased, Retrying ones wait after a failure, Delayed ones are not
	// yet due, and Dead ones are dead letters.
	Ready, InFlight, Retrying, Delayed, Dead int64
	// OldestReady is how long the oldest ready message has waited.
	OldestReady time.Duration
}

// Metrics counts the messages in the named queues, or in all. It reads each row.
func (a *Admin) Metrics(ctx context.Context, queues ...string) ([]QueueMetrics, error) {
	if _, err := a.Installation(ctx); err != nil {
		return nil, err
	}
	side := sidepool.Open(a.pool)
	defer side.Close()
	routes, err := pgmq.ReadRoutes(ctx, side)
	if err != nil {
		return nil, err
	}
	bindings := map[string][]string{}
	for _, b := range routes.Bindings {
		bindings[b.Queue.String()] = append(bindings[b.Queue.String()], b.Pattern)
	}
	var all []QueueMetrics
	err = a.each(ctx, queues, func(q pgmq.Queue) error {
		c, err := q.Count(ctx, a.pool)
		if err == nil {
			all = append(all, QueueMetrics{q.String(), bindings[q.String()], c.Ready, c.InFlight, c.Retrying, c.Delayed, c.Dead, c.OldestReady})
		}
		return err
	})
	return all, err
}

// State is where a message stands.
type State string

// The states of a message.
const (
	Ready      State = "ready"
	InFlight   State = "in flight"
	Retrying   State = "retrying"
	Delayed    State = "delayed"
	Archived   State = "archived"
	DeadLetter State = "dead letter"
	Unrouted   State = "unrouted"
)

// Entry is a stored message.
type Entry struct {
	Queue string
	// ID is pgmq's msg_id, which is unique within the queue.
	ID    int64
	State State
	// At is when the message was enqueued or, if it has been, archived.
	At time.Time
	// Topic is empty if the row does not tell.
	Topic    string
	Attempts int
	// Reason is why a dead letter is one.
	Reason  string
	Message *message.Message
}

// Filter selects messages. All its fields must match, and a zero field matches
// every message.
type Filter struct {
	// Queue must be set to use IDs or AfterID on dead letters.
	Queue string
	// IDs that are empty but not nil match nothing.
	IDs []int64
	// AfterID continues a listing after its last entry.
	AfterID   int64
	MessageID string
	// Topic matches the topic or the name header.
	Topic string
	// Reason matches part of a dead letter's reason.
	Reason string
	// Before matches entries whose At is earlier.
	Before time.Time
	// Limit bounds a listing, by default to 100. Other calls ignore it.
	Limit int
}

func (f Filter) rows() pgmq.Filter {
	return pgmq.Filter{IDs: f.IDs, AfterID: f.AfterID, MessageID: f.MessageID, Topic: f.Topic, Reason: f.Reason, Before: f.Before}
}

// DeadLetters lists dead letters, by queue and then oldest first.
func (a *Admin) DeadLetters(ctx context.Context, f Filter) (entries []Entry, err error) {
	if err := failure.Default("Limit", &f.Limit, 100); err != nil {
		return nil, err
	}
	err = a.eachIn(ctx, f, func(q pgmq.Queue) error {
		found, err := a.list(ctx, q, pgmq.Dead, f.rows(), f.Limit-len(entries))
		entries = append(entries, found...)
		return err
	})
	return entries, err
}

// ReplayDeadLetters puts dead letters back at the end of their own queue, with
// the same message id and all their attempts, and returns how many.
func (a *Admin) ReplayDeadLetters(ctx context.Context, f Filter) (total int64, err error) {
	err = a.eachIn(ctx, f, func(q pgmq.Queue) error {
		n, err := q.Replay(ctx, a.pool, f.rows())
		if total += n; n > 0 {
			wake.NewHinter(a.pool, q.Table()).Committed(ctx, txctx.ExecOn(a.pool))
		}
		return err
	})
	return total, err
}

// DiscardDeadLetters deletes dead letters for good, and returns how many.
func (a *Admin) DiscardDeadLetters(ctx context.Context, f Filter) (total int64, err error) {
	err = a.eachIn(ctx, f, func(q pgmq.Queue) error {
		n, err := q.Discard(ctx, a.pool, pgmq.Dead, f.rows())
		total += n
		return err
	})
	return total, err
}

// Unrouted lists the messages whose topic no queue was bound to, oldest first.
func (a *Admin) Unrouted(ctx context.Context, f Filter) ([]Entry, error) {
	if err := failure.Default("Limit", &f.Limit, 100); err != nil {
		return nil, err
	}
	return orNone(a.list(ctx, pgmq.Unrouted, pgmq.Queued, f.rows(), f.Limit))
}

// Reroute sends unrouted messages to the queues that are bound to their topic
// by now, in order, and returns how many. The others stay.
func (a *Admin) Reroute(ctx context.Context, f Filter) (int64, error) {
	found, err := orNone(pgmq.Unrouted.List(ctx, a.pool, pgmq.Queued, f.rows(), math.MaxInt32))
	if len(found) == 0 {
		return 0, err
	}
	ids := make([]int64, len(found))
	for i, row := range found {
		ids[i] = row.ID
	}
	side := sidepool.Open(a.pool)
	defer side.Close()
	return pgmq.MoveUnrouted(ctx, side, ids)
}

// DiscardUnrouted deletes unrouted messages for good, and returns how many.
func (a *Admin) DiscardUnrouted(ctx context.Context, f Filter) (int64, error) {
	return orNone(pgmq.Unrouted.Discard(ctx, a.pool, pgmq.Queued, f.rows()))
}

// orNone treats a missing unrouted queue as an empty one.
func orNone[T any](result T, err error) (T, error) {
	if pgerr.Code(err) == pgerrcode.UndefinedTable {
		err = nil
	}
	return result, err
}

// Find returns every copy of a message, in all queues and archives. It reads each row.
func (a *Admin) Find(ctx context.Context, messageID string) (entries []Entry, err error) {
	if messageID == "" {
		return nil, failure.Config("messageID", "is empty")
	}
	err = a.each(ctx, nil, func(q pgmq.Queue) error {
		queued, err := a.list(ctx, q, pgmq.Queued, pgmq.Filter{MessageID: messageID}, math.MaxInt32)
		archived, archiveErr := a.list(ctx, q, pgmq.Archived, pgmq.Filter{MessageID: messageID}, math.MaxInt32)
		entries = slices.Concat(entries, archived, queued)
		return errors.Join(err, archiveErr)
	})
	return entries, err
}

// PruneArchives deletes acked messages older than age from the archives of the
// named queues, or of all, and returns how many. Dead letters stay.
func (a *Admin) PruneArchives(ctx context.Context, age time.Duration, queues ...string) (total int64, err error) {
	if err := failure.Default("age", &age, 0); err != nil {
		return 0, err
	}
	side := sidepool.Open(a.pool)
	defer side.Close()
	err = a.each(ctx, queues, func(q pgmq.Queue) error {
		n, err := q.Prune(ctx, side, age)
		total += n
		return err
	})
	return total, err
}

func (a *Admin) list(ctx context.Context, q pgmq.Queue, shelf pgmq.Shelf, f pgmq.Filter, limit int) ([]Entry, error) {
	rows, err := q.List(ctx, a.pool, shelf, f, limit)
	var entries []Entry
	for _, r := range rows {
		e := Entry{q.String(), r.ID, State(r.State), r.At, r.Topic, r.Attempts, r.Reason, r.Message}
		if q == pgmq.Unrouted && shelf == pgmq.Queued {
			e.State = Unrouted
		}
		entries = append(entries, e)
	}
	return entries, err
}

func (a *Admin) eachIn(ctx context.Context, f Filter, visit func(pgmq.Queue) error) error {
	if f.Queue != "" {
		return a.each(ctx, []string{f.Queue}, visit)
	}
	if len(f.IDs) > 0 || f.AfterID != 0 {
		return failure.Config("Queue", "must be set with IDs or AfterID, since each queue counts its own")
	}
	return a.each(ctx, nil, visit)
}

// each visits the named queues, or all. Names are looked up, never trusted.
func (a *Admin) each(ctx context.Context, names []string, visit func(pgmq.Queue) error) error {
	queues, err := pgmq.Queues(ctx, a.pool)
	if pgerr.Code(err) == pgerrcode.UndefinedTable {
		_, err = a.Installation(ctx)
	}
	if err != nil {
		return err
	}
	for _, name := range names {
		if !slices.ContainsFunc(queues, func(q pgmq.Queue) bool { return q.String() == name }) {
			return fmt.Errorf("%w: %.80q", ErrQueueMissing, name)
		}
	}
	for _, q := range queues {
		if q == pgmq.Record || len(names) > 0 && !slices.Contains(names, q.String()) {
			continue
		}
		if err := visit(q); err != nil {
			return fmt.Errorf("pgmqpubsub: queue %q: %w", q, err)
		}
	}
	return nil
}
