package outboxforwarder

import (
	"cmp"
	"context"
	"math"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/entries"
	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/prune"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/sidepool"
)

// Admin is the operator's view of an outbox. Package admin can do more, and covers
// queues and intents too.
type Admin struct {
	pool   *pgxpool.Pool
	schema schema.Schema
}

// NewAdmin returns the Admin of the outbox in a schema, after checking that it
// is migrated. An empty name means "pgmill".
func NewAdmin(pool *pgxpool.Pool, schemaName string) (*Admin, error) {
	s, err := migrated(pool, schemaName)
	if err != nil {
		return nil, err
	}
	return &Admin{pool, s}, nil
}

// Stats counts an outbox's rows.
type Stats struct {
	// Pending rows are on their way to some destination, or delayed. Parked ones
	// wait for an operator. With several destinations a row can be both.
	Pending, Parked int64
	// OldestDue is how long the oldest pending row has been due.
	OldestDue time.Duration
}

// Stats counts the outbox's rows. It reads each one.
func (a *Admin) Stats(ctx context.Context) (s Stats, err error) {
	set, err := a.open(ctx)
	if err != nil {
		return s, err
	}
	pending := []entries.State{entries.Ready, entries.Running, entries.Retrying, entries.Scheduled, entries.Blocked}
	tally, err := set.Sum(ctx, entries.Filter{})
	s.Pending, s.OldestDue = tally.Of(pending...)
	s.Parked, _ = tally.Of(entries.Parked)
	// With several destinations, a row has several entries.
	if err == nil && slices.ContainsFunc(tally.Buckets, func(b entries.Bucket) bool { return b.Place != tally.Buckets[0].Place }) {
		if s.Pending, err = set.Rows(ctx, entries.Filter{States: pending}); err == nil && s.Parked > 0 {
			s.Parked, err = set.Rows(ctx, entries.Filter{States: []entries.State{entries.Parked}})
		}
	}
	return s, err
}

// State is where a row stands with one destination.
type State string

// The states of a row.
const (
	Pending State = "pending"
	Parked  State = "parked"
	Sent    State = "sent"
)

// Entry is a row, as one destination sees it.
type Entry struct {
	ID int64
	// Destination is empty for a row that has none, and for one that all have got.
	Destination string
	State       State
	// At is when the row was parked or sent, or else written.
	At       time.Time
	Topic    string
	Attempts int
	// Error is the latest failure.
	Error   string
	Message *message.Message
}

// Filter selects rows. All its fields must match, and a zero field matches every row.
type Filter struct {
	// IDs that is empty but not nil matches nothing.
	IDs []int64
	// AfterID continues a listing after its last entry.
	AfterID                       int64
	MessageID, Topic, Destination string
	// Error matches part of the latest failure.
	Error string
	// Since and Before bound the entry's At.
	Since, Before time.Time
	// Limit bounds a listing, by default to 100 rows. Other calls ignore it.
	Limit int
}

func (f Filter) in(states ...entries.State) entries.Filter {
	return entries.InRows(entries.Filter{
		States: states, MessageID: f.MessageID, Topic: f.Topic, Place: f.Destination, Reason: f.Error,
		Since: f.Since, Before: f.Before, Limit: f.Limit, WithMessage: true,
	}, f.IDs, f.AfterID)
}

func (a *Admin) open(ctx context.Context) (*entries.Set, error) {
	return entries.Open(ctx, a.pool, entries.Scope{Schemas: []schema.Schema{a.schema}, Store: entries.Outbox, Bare: true})
}

// Parked lists parked rows, oldest first.
func (a *Admin) Parked(ctx context.Context, f Filter) ([]Entry, error) {
	return a.list(ctx, f.in(entries.Parked), false)
}

// Sent lists the delivered rows that Config.Retention keeps, oldest first. It
// leaves out the copies that [Admin.Resend] made.
func (a *Admin) Sent(ctx context.Context, f Filter) ([]Entry, error) {
	return a.list(ctx, f.in(entries.Done), true)
}

// Find returns every row of a message, in any state. It reads each row.
func (a *Admin) Find(ctx context.Context, messageID string) ([]Entry, error) {
	if messageID == "" {
		return nil, failure.Config("messageID", "is empty")
	}
	return a.list(ctx, Filter{MessageID: messageID, Limit: math.MaxInt32}.in(entries.States()...), false)
}

func (a *Admin) list(ctx context.Context, f entries.Filter, sentOnly bool) (list []Entry, err error) {
	set, err := a.open(ctx)
	if err != nil {
		return nil, err
	}
	if sentOnly {
		set = set.Originals()
	}
	found, err := set.Collect(ctx, f)
	for _, e := range found {
		state := cmp.Or(map[entries.State]State{entries.Parked: Parked, entries.Done: Sent}[e.State], Pending)
		list = append(list, Entry{e.Row, e.Place, state, e.At, e.Topic, e.Attempts, e.Reason, e.Message})
	}
	return list, err
}

// Retry gives parked rows all their attempts again, and returns how many. A row
// counts once for each destination.
func (a *Admin) Retry(ctx context.Context, f Filter) (int64, error) {
	return a.apply(ctx, entries.Retry, f)
}

// Discard gives up on parked rows, which frees their keys, and returns how many.
// Other destinations still get them.
func (a *Admin) Discard(ctx context.Context, f Filter) (int64, error) {
	return a.apply(ctx, entries.Discard, f)
}

func (a *Admin) apply(ctx context.Context, v entries.Verb, f Filter) (int64, error) {
	set, err := a.open(ctx)
	if err != nil {
		return 0, err
	}
	result, err := set.Apply(ctx, v, f.in(entries.Parked), nil)
	return result.Changed, err
}

// Resend copies the rows that [Admin.Sent] lists to the end of the outbox, in order
// and under the same message ids, for every destination. It returns how many.
func (a *Admin) Resend(ctx context.Context, f Filter) (int64, error) {
	set, err := a.open(ctx)
	if err != nil {
		return 0, err
	}
	result, err := set.Resend(ctx, f.in())
	return result.Changed, err
}

// PruneSent deletes the kept rows that were delivered longer ago than age, and
// returns how many.
func (a *Admin) PruneSent(ctx context.Context, age time.Duration) (int64, error) {
	if err := failure.Default("age", &age, 0); err != nil {
		return 0, err
	}
	side := sidepool.Open(a.pool)
	defer side.Close()
	return pruneSent(ctx, side, a.schema, age)
}

func pruneSent(ctx context.Context, side *sidepool.Pool, s schema.Schema, age time.Duration) (int64, error) {
	return prune.Rows(ctx, side, s.SQL(sentTable), "sent_at", "true", age)
}
