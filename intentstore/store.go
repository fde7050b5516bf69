package intentstore

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/memo"
	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/sidepool"
	"github.com/pgmill/pgmill/internal/wake"
)

// StoreConfig configures a [Store].
type StoreConfig struct {
	// Schema holds the tables. The default is "pgmill".
	Schema string
}

// Store is the bookkeeping of recorded commands. It is safe for concurrent use,
// and all its times come from the database's clock.
//
// [Store.Record] and [Store.Complete] join the transaction in their context.
// Every other call commits by itself, on a connection beside the pool, and so
// works while handlers hold all of the pool's.
type Store struct {
	pool     *pgxpool.Pool
	side     *sidepool.Pool
	schema   schema.Schema
	hinter   *wake.Hinter
	closed   sync.Once
	rendered memo.Map[string, string]
}

// NewStore returns a store, or pgmill.ErrNotMigrated if its tables are missing.
func NewStore(pool *pgxpool.Pool, config StoreConfig) (*Store, error) {
	if pool == nil {
		return nil, failure.Config("pool", "it is nil, and intents need a database")
	}
	name, err := schema.Parse(config.Schema)
	if err != nil {
		return nil, err
	}
	side := sidepool.Open(pool)
	if err := name.Check(context.Background(), side); err != nil {
		side.Close()
		return nil, err
	}
	return &Store{pool: pool, side: side, schema: name, hinter: wake.NewHinter(pool, name.SQL(table))}, nil
}

const table = `{{schema}}.intents`

// sql returns a query with the store's schema written in.
func (s *Store) sql(query string) string {
	return s.rendered.Get(query, func() string { return s.schema.SQL(query) })
}

// Close releases the store's own connections. It leaves the pool open.
func (s *Store) Close() error {
	s.closed.Do(s.side.Close)
	return nil
}

// announce wakes the resumers after a commit.
func (s *Store) announce(ctx context.Context) {
	s.hinter.Committed(ctx, func(ctx context.Context, sql string, args ...any) error {
		_, err := s.side.Exec(ctx, sql, args...)
		return err
	})
}

// Due returns up to limit intents that are not kept, and were neither recorded
// nor handed over within the grace: oldest first, then by id.
//
// Due and [Store.Claim] know nothing of aggregates, backoff or bounds. They are
// for an execution model of your own, on a schema that no [Runner] serves.
func (s *Store) Due(ctx context.Context, grace time.Duration, limit int) ([]Intent, error) {
	if grace < 0 || limit < 1 {
		return nil, failure.Config("Due", "the grace (%v) must not be negative, and the limit (%d) must be at least 1", grace, limit)
	}
	return s.read(ctx, dueSQL, grace.Seconds(), limit)
}

// Claim hands over, in one round trip, each intent that is not kept and whose
// HandedOverAt is still as it was read, and counts an attempt for it. It returns
// the hand-overs that this call won, in no fixed order.
func (s *Store) Claim(ctx context.Context, due ...Intent) ([]HandOver, error) {
	expected := make([]HandOver, len(due))
	for i, intent := range due {
		expected[i] = HandOver{ID: intent.ID, Stamp: intent.HandedOverAt}
	}
	ids, stamps := columns(expected)
	var claimed []HandOver
	b := sidepool.NewBatch()
	b.Queue(s.sql(lockSQL), ids)
	b.Queue(s.sql(claimSQL), ids, stamps).Query(collect(&claimed, scanHandOver))
	if err := s.send(ctx, b); err != nil {
		return nil, fmt.Errorf("intentstore: claim: %w", err)
	}
	return claimed, nil
}

// TryClaim is [Store.Claim] for one intent.
func (s *Store) TryClaim(ctx context.Context, due Intent) (h HandOver, claimed bool, err error) {
	won, err := s.Claim(ctx, due)
	if len(won) == 0 {
		return HandOver{}, false, err
	}
	return won[0], true, nil
}

// read runs a query for intentColumns.
func (s *Store) read(ctx context.Context, query string, args ...any) ([]Intent, error) {
	var intents []Intent
	b := scanBatch()
	s.requireVisible(b)
	b.Queue(s.sql(query), args...).Query(collect(&intents, scanIntent))
	if err := s.send(ctx, b); err != nil {
		return nil, fmt.Errorf("intentstore: read intents: %w", err)
	}
	return intents, nil
}

// write runs a statement at the end of b, and returns how many rows it changed.
func (s *Store) write(ctx context.Context, b *pgx.Batch, query string, args ...any) (int, error) {
	var changed int64
	b.Queue(s.sql(query), args...).Exec(sidepool.Affected(&changed))
	if err := s.send(ctx, b); err != nil {
		return 0, fmt.Errorf("intentstore: update intents: %w", err)
	}
	return int(changed), nil
}

// send runs a batch under the role's row-level security. See requireVisible.
func (s *Store) send(ctx context.Context, b *pgx.Batch) error {
	return s.side.Send(sidepool.WithPolicies(ctx), b)
}

var hiddenSQL = `
	select min(own.name) from unnest(array['intents', 'intent_renewals', 'intent_timers', 'intent_results',
		'intent_schedules', 'intent_handlers', 'intent_slots']) as own (name)
	where ` + sidepool.HidesRows(`('{{schema}}.' || own.name)::regclass::oid`)

// requireVisible makes b fail if row-level security could hide commands, which
// would then wait in silence.
func (s *Store) requireVisible(b *pgx.Batch) {
	b.Queue(s.sql(hiddenSQL)).QueryRow(func(row pgx.Row) error {
		var hidden *string
		if err := row.Scan(&hidden); err != nil || hidden == nil {
			return err
		}
		return failure.Config("role", "row-level security may hide rows of %s.%s from it; turn that off, or add a policy that allows every row", s.schema, *hidden)
	})
}

// isRefusal reports whether err is about grants or settings, and so will not pass by itself.
func isRefusal(err error) bool {
	return errors.Is(err, failure.ErrConfig) || pgerrcode.IsSyntaxErrororAccessRuleViolation(pgerr.Code(err))
}

// briefly returns a context under which a statement soon gives up waiting for a
// lock, because other work waits for it.
func briefly(ctx context.Context) context.Context {
	return sidepool.WithLockTimeout(ctx, 200*time.Millisecond)
}

// scanBatch starts a transaction for a query that may have to read the whole
// table, and whose best plan depends on its arguments.
func scanBatch() *pgx.Batch {
	b := sidepool.NewBatch()
	b.Queue(`select set_config('plan_cache_mode', 'force_custom_plan', true),
		set_config('enable_seqscan', 'on', true), set_config('enable_bitmapscan', 'on', true)`)
	return b
}

// collect returns a callback that appends a queued query's rows to dst.
func collect[T any](dst *[]T, scan pgx.RowToFunc[T]) func(pgx.Rows) error {
	return func(rows pgx.Rows) (err error) {
		*dst, err = pgx.AppendRows(*dst, rows, scan)
		return err
	}
}

func scanHandOver(row pgx.CollectableRow) (HandOver, error) {
	var id string
	var stamp pgtype.Timestamptz
	err := row.Scan(&id, &stamp)
	return HandOver{ID: id, Stamp: stamp.Time}, err
}
