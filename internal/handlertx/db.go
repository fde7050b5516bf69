package handlertx

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"hash/crc32"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/pgerr"
	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/schema"
	"github.com/pgmill/pgmill/internal/sidepool"
)

// DB is where handlers' transactions come from. It is safe for concurrent use.
type DB struct {
	pool   *pgxpool.Pool
	sql    *sql.DB // Nil if handlers get pgx transactions.
	side   *sidepool.Pool
	schema schema.Schema
	logger watermill.LoggerAdapter
	seal   string // sealSQL for the schema.
	// class is the first half of the advisory lock of the schema's transactions.
	class int32

	poolSlots, sqlSlots *slots
	// sameDatabase and ownConnections record that sql is known to reach the pool's
	// database, and not to take its connections from the pool.
	sameDatabase, ownConnections atomic.Bool

	beating, evicting retry.Outage
	evictedAt         atomic.Pointer[time.Time]

	life     context.Context // Ends at Close.
	cancel   context.CancelFunc
	watching sync.RWMutex // Held for reading while the side pool is in use.
}

// Open returns a source of pgx transactions on pool or, if sqlDB is not nil, of
// database/sql transactions on the same database. The schema must be migrated.
func Open(pool *pgxpool.Pool, s schema.Schema, sqlDB *sql.DB, logger watermill.LoggerAdapter) *DB {
	db := &DB{
		pool: pool, sql: sqlDB, side: sidepool.Open(pool), schema: s, logger: logger, seal: s.SQL(sealSQL),
		class:     int32(crc32.ChecksumIEEE([]byte("pgmill handler "+s.String())) >> 1),
		poolSlots: slotsOf(pool, int(pool.Stat().MaxConns())),
		beating:   retry.Outage{Logger: logger, What: "record that a slow handler is still running"},
		evicting:  retry.Outage{Logger: logger, What: "end the transactions of frozen processes"},
	}
	if sqlDB != nil {
		db.sqlSlots = slotsOf(sqlDB, sqlDB.Stats().MaxOpenConnections)
	}
	db.life, db.cancel = context.WithCancel(context.Background())
	return db
}

// Close stops the heartbeats. Call it once, after the handlers have returned.
func (db *DB) Close() {
	db.cancel()
	db.watching.Lock()
	defer db.watching.Unlock()
	db.side.Close()
}

// Acquire takes a connection, on which to call [Tx.Begin]. ctx reaches the pool's
// hooks, and must last as long as the handler may run. The error is
// failure.Unhandled, unless one of those hooks has refused.
func (db *DB) Acquire(ctx context.Context) (*Tx, error) {
	t := &Tx{db: db, ctx: ctx}
	asked := time.Now()
	err := t.acquire(ctx)
	if err == nil {
		return t, nil
	}
	t.release()
	err = fmt.Errorf("get a connection: %w", failure.Safe(err))
	switch {
	case ctx.Err() != nil:
		return nil, failure.Unhandled(err)
	case pgerr.IsOutage(err) || db.trouble(asked) != nil:
		return nil, outage(err)
	}
	return nil, err
}

func (t *Tx) acquire(ctx context.Context) (err error) {
	db := t.db
	// A handler that runs another cannot wait for the slots, of which it has one.
	if runOf(ctx) == nil {
		if !db.ownConnections.Load() {
			err = t.take(ctx, db.poolSlots)
		}
		if err = errors.Join(err, t.take(ctx, db.sqlSlots)); err != nil {
			return err
		}
	}
	if db.sql != nil {
		return t.acquireSQL(ctx)
	}
	if t.pooled, err = db.pool.Acquire(ctx); err == nil {
		t.conn = t.pooled.Conn()
	}
	return err
}

func (t *Tx) release() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.released = true
	if t.watch.timer != nil {
		t.watch.timer.Stop()
	}
	switch {
	case t.sqlConn != nil:
		_ = t.sqlConn.Close()
	case t.pooled != nil:
		t.pooled.Release()
	case t.conn != nil: // It has left the pool.
		t.hangUp()
	}
	for _, slot := range t.slots {
		<-slot
	}
}

// outage marks err as the database's fault, for consumers and for the forwarder.
func outage(err error) error { return failure.Unhandled(failure.Outage(err)) }

// trouble asks without the message's context, which the pool's hooks may refuse.
func (db *DB) trouble(since time.Time) error { return db.side.Trouble(db.life, since) }
