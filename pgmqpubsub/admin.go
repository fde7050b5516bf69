package pgmqpubsub

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/entries"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/pgmq"
	"github.com/pgmill/pgmill/internal/sidepool"
)

// Admin is the operator's view of a database's queues. Package admin can do more, and
// covers the outbox and intents too.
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

// Metrics counts the messages in the named queues, or in all. It reads each row. If
// some queue cannot be read, it returns the others with the error.
func (a *Admin) Metrics(ctx context.Context, queues ...string) (all []QueueMetrics, err error) {
	set, err := a.open(ctx, queues...)
	if err != nil {
		return nil, err
	}
	bindings, err := entries.Bindings(ctx, a.pool)
	for _, q := range set.Queues {
		if len(queues) > 0 && !slices.Contains(queues, q.String()) {
			continue
		}
		tally, failed := set.Sum(ctx, entries.Filter{Place: q.String()})
		if err = errors.Join(err, failed); failed != nil {
			continue
		}
		m := QueueMetrics{Queue: q.String(), Bindings: bindings[q.String()]}
		m.Ready, m.OldestReady = tally.Of(entries.Ready, entries.Blocked, entries.Unrouted)
		m.InFlight, _ = tally.Of(entries.Running)
		m.Retrying, _ = tally.Of(entries.Retrying)
		m.Delayed, _ = tally.Of(entries.Scheduled)
		m.Dead, _ = tally.Of(entries.Dead)
		all = append(all, m)
	}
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

var states = map[entries.State]State{
	entries.Ready: Ready, entries.Blocked: Ready, entries.Running: InFlight, entries.Retrying: Retrying,
	entries.Scheduled: Delayed, entries.Done: Archived, entries.Dead: DeadLetter, entries.Unrouted: Unrouted,
}

// DeadLetters lists dead letters, by queue and then oldest first. If some queue
// cannot be read, it returns those of the others with the error.
func (a *Admin) DeadLetters(ctx context.Context, f Filter) ([]Entry, error) {
	return a.list(ctx, f, entries.Dead)
}

// ReplayDeadLetters puts dead letters back at the end of their own queue, with
// the same message id and all their attempts, and returns how many.
func (a *Admin) ReplayDeadLetters(ctx context.Context, f Filter) (int64, error) {
	return a.apply(ctx, entries.Retry, f, entries.Dead)
}

// DiscardDeadLetters deletes dead letters for good, and returns how many.
func (a *Admin) DiscardDeadLetters(ctx context.Context, f Filter) (int64, error) {
	return a.apply(ctx, entries.Discard, f, entries.Dead)
}

// Unrouted lists the messages whose topic no queue was bound to, oldest first.
func (a *Admin) Unrouted(ctx context.Context, f Filter) ([]Entry, error) {
	return a.list(ctx, f, entries.Unrouted)
}

// Reroute sends unrouted messages to the queues that are bound to their topic
// by now, in order, and returns how many. The others stay.
func (a *Admin) Reroute(ctx context.Context, f Filter) (int64, error) {
	return a.apply(ctx, entries.Retry, f, entries.Unrouted)
}

// DiscardUnrouted deletes unrouted messages for good, and returns how many.
func (a *Admin) DiscardUnrouted(ctx context.Context, f Filter) (int64, error) {
	return a.apply(ctx, entries.Discard, f, entries.Unrouted)
}

// Find returns every copy of a message, in all queues and archives. It reads each row.
func (a *Admin) Find(ctx context.Context, messageID string) ([]Entry, error) {
	if messageID == "" {
		return nil, failure.Config("messageID", "is empty")
	}
	return a.list(ctx, Filter{MessageID: messageID, Limit: math.MaxInt32}, entries.States()...)
}

// PruneArchives deletes acked messages older than age from the archives of the
// named queues, or of all, and returns how many. Dead letters stay.
func (a *Admin) PruneArchives(ctx context.Context, age time.Duration, queues ...string) (total int64, err error) {
	if err := failure.Default("age", &age, 0); err != nil {
		return 0, err
	}
	set, err := a.open(ctx, queues...)
	if err != nil {
		return 0, err
	}
	side := sidepool.Open(a.pool)
	defer side.Close()
	for _, q := range set.Queues {
		if q.Archive && (len(queues) == 0 || slices.Contains(queues, q.String())) {
			n, failed := q.Prune(ctx, side, age)
			if total += n; failed != nil {
				err = errors.Join(err, fmt.Errorf("pgmqpubsub: queue %q: %w", q, failed))
			}
		}
	}
	return total, err
}

func (a *Admin) list(ctx context.Context, f Filter, in ...entries.State) (list []Entry, err error) {
	set, filter, err := a.choose(ctx, f, in)
	if err != nil {
		return nil, err
	}
	found, err := set.Collect(ctx, filter)
	for _, e := range found {
		list = append(list, Entry{e.Place, e.Row, states[e.State], e.At, e.Topic, e.Attempts, e.Reason, e.Message})
	}
	return list, err
}

func (a *Admin) apply(ctx context.Context, v entries.Verb, f Filter, in ...entries.State) (int64, error) {
	f.Limit = 0
	set, filter, err := a.choose(ctx, f, in)
	if err != nil {
		return 0, err
	}
	result, err := set.Apply(ctx, v, filter, nil)
	return result.Changed, err
}

func (a *Admin) choose(ctx context.Context, f Filter, in []entries.State) (*entries.Set, entries.Filter, error) {
	var named []string
	switch {
	case in[0] == entries.Unrouted:
		f.Queue = ""
	case f.Queue != "":
		named = []string{f.Queue}
	case len(f.IDs) > 0 || f.AfterID != 0:
		return nil, entries.Filter{}, failure.Config("Queue", "must be set with IDs or AfterID, since each queue counts its own")
	}
	set, err := a.open(ctx, named...)
	return set, entries.InRows(entries.Filter{
		States: in, Place: f.Queue, MessageID: f.MessageID, Topic: f.Topic, Reason: f.Reason, Before: f.Before, Limit: f.Limit, WithMessage: true,
	}, f.IDs, f.AfterID), err
}

// open finds the database's queues, among which the named ones must be.
func (a *Admin) open(ctx context.Context, names ...string) (*entries.Set, error) {
	set, err := entries.Open(ctx, a.pool, entries.Scope{PGMQ: true})
	if err == nil {
		err = errors.Join(set.Errors()...)
	}
	if err == nil && len(set.Queues) == 0 {
		_, err = a.Installation(ctx)
	}
	for _, name := range names {
		if err == nil && !slices.ContainsFunc(set.Queues, func(q entries.PGMQQueue) bool { return q.String() == name }) {
			err = fmt.Errorf("%w: %.80q", ErrQueueMissing, name)
		}
	}
	return set, err
}
