package outboxforwarder

import (
	"context"
	"fmt"
	"math"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/prune"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/sidepool"
)

// Admin is the operator's view of an outbox.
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
	var oldest float64
	if err := a.pool.QueryRow(ctx, a.schema.SQL(statsSQL)).Scan(&s.Pending, &s.Parked, &oldest); err != nil {
		return s, fmt.Errorf("outboxforwarder: count rows: %w", err)
	}
	s.OldestDue = time.Duration(oldest * float64(time.Second))
	return s, nil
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
	// Destination is empty for a row that no forwarder has taken up, and for one
	// that all destinations have.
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

func (f Filter) args(more ...any) []any {
	orNull := func(t time.Time) *time.Time {
		if t.IsZero() {
			return nil
		}
		return &t
	}
	text := failure.Storable
	return append([]any{f.IDs, f.AfterID, text(f.MessageID), text(f.Topic), text(f.Destination), text(f.Error), orNull(f.Since), orNull(f.Before)}, more...)
}

// Parked lists parked rows, oldest first.
func (a *Admin) Parked(ctx context.Context, f Filter) ([]Entry, error) {
	return a.list(ctx, listSQL(parkedEntries), f)
}

// Sent lists the delivered rows that Config.Retention keeps, oldest first.
func (a *Admin) Sent(ctx context.Context, f Filter) ([]Entry, error) {
	return a.list(ctx, listSQL(sentEntries), f)
}

// Find returns every row of a message, in any state. It reads each row.
func (a *Admin) Find(ctx context.Context, messageID string) ([]Entry, error) {
	if messageID == "" {
		return nil, failure.Config("messageID", "is empty")
	}
	return a.list(ctx, listSQL(allEntries), Filter{MessageID: messageID, Limit: math.MaxInt32})
}

func (a *Admin) list(ctx context.Context, query string, f Filter) ([]Entry, error) {
	if err := failure.Default("Limit", &f.Limit, 100); err != nil {
		return nil, err
	}
	rows, _ := a.pool.Query(ctx, a.schema.SQL(query), f.args(f.Limit)...)
	entries, err := pgx.CollectRows(rows, func(row pgx.CollectableRow) (e Entry, err error) {
		var s stored
		var created time.Time
		err = row.Scan(s.fields([]any{&e.ID, &e.Destination, &e.State, &e.At, &e.Attempts, &e.Error, &created})...)
		e.Topic, e.Message = s.message(e.ID, created)
		return e, err
	})
	if err != nil {
		return nil, fmt.Errorf("outboxforwarder: list rows: %w", err)
	}
	return entries, nil
}

// Retry gives parked rows all their attempts again, and returns how many.
// Forwarders take them up within a second.
func (a *Admin) Retry(ctx context.Context, f Filter) (int64, error) {
	return a.unpark(ctx, f, `{}`)
}

// Discard gives up on parked rows, which frees their keys, and returns how many.
// Other destinations still get them.
func (a *Admin) Discard(ctx context.Context, f Filter) (int64, error) {
	return a.unpark(ctx, f, `{"done": true}`)
}

func (a *Admin) unpark(ctx context.Context, f Filter, record string) (int64, error) {
	var ids []int64
	err := pgx.BeginTxFunc(ctx, a.pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
		if err := tx.QueryRow(ctx, a.schema.SQL(lockParkedSQL), f.args()...).Scan(&ids); err != nil || len(ids) == 0 {
			return err
		}
		f.IDs = ids
		if _, err := tx.Exec(ctx, a.schema.SQL(unparkSQL), f.args(record)...); err != nil {
			return err
		}
		_, err := tx.Exec(ctx, a.schema.SQL(deleteFinishedSQL), ids)
		return err
	})
	if err != nil {
		return 0, fmt.Errorf("outboxforwarder: change parked rows: %w", err)
	}
	return int64(len(ids)), nil
}

// Resend copies kept rows to the end of the outbox, in order and under the same
// message ids, for every destination. It returns how many.
func (a *Admin) Resend(ctx context.Context, f Filter) (int64, error) {
	tag, err := a.pool.Exec(ctx, a.schema.SQL(resendSQL), f.args()...)
	if err != nil {
		return 0, fmt.Errorf("outboxforwarder: resend rows: %w", err)
	}
	return tag.RowsAffected(), nil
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
