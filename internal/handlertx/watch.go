package handlertx

import (
	"context"
	"errors"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/jackc/pgx/v5"

	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/sidepool"
)

const (
	// A heartbeat need not wait for the disk: a crash ends the transaction too.
	beatSQL = `
		insert into {{schema}}.heartbeats (pid, seen_at)
		select $1::int, now() where set_config('synchronous_commit', 'off', true) is not null
		on conflict (pid) do update set seen_at = excluded.seen_at`

	// Only the role that has logged in may see and end its other sessions, and it
	// may have no right to the table. So the heartbeats are read first.
	readBeatsSQL = `
		with old as (
			delete from {{schema}}.heartbeats
			where pid in (select pid from {{schema}}.heartbeats where seen_at < now() - interval '1 day' for update skip locked))
		select set_config('pgmill.heartbeats', coalesce(jsonb_object_agg(pid, seen_at), '{}')::text, true) from {{schema}}.heartbeats`

	evictSQL = `
		with frozen as materialized (
			select distinct pid
			from pg_locks join pg_stat_activity using (pid)
			where locktype = 'advisory' and classid::bigint = $1::bigint and objsubid = 2
				and datname = current_database() and xact_start is not null
				and greatest(xact_start, (current_setting('pgmill.heartbeats')::jsonb ->> pid::text)::timestamptz)
					< now() - objid::bigint * interval '1 millisecond')
		select pid from frozen where pg_terminate_backend(pid)`
)

const (
	beatsPerLease = 4
	maxTick       = time.Second
	evictEvery    = 250 * time.Millisecond
)

var errFrozen = errors.New("its process is frozen or cut off, or the handler has ignored the end of its context")

// watch looks after a transaction that lasts.
type watch struct {
	timer *time.Timer
	pid   int32
	lease time.Duration
	beat  time.Time // The last that the database has.

	// progress is the pools' count of acquisitions, which has stood still since halted.
	progress int64
	halted   time.Time
	// interrupt ends the context of a database/sql handler.
	interrupt context.CancelCauseFunc
	// waits is how many had begun for a database/sql connection before this transaction.
	waits int64
}

func (w *watch) tick() time.Duration { return min(w.lease/beatsPerLease, maxTick) }

func (t *Tx) startWatch(pid int32, lease time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.watch = watch{pid: pid, lease: lease, beat: t.began}
	if t.db.sql != nil {
		t.watch.waits = t.db.sql.Stats().WaitCount
	}
	t.watch.timer = time.AfterFunc(t.watch.tick()-time.Since(t.began), t.look)
}

// look runs once a tick. The transaction may be slow, or be waiting for a frozen
// one's locks, or its handler may be waiting for the pool.
func (t *Tx) look() {
	t.mu.Lock()
	if t.released {
		t.mu.Unlock()
		return
	}
	t.relievePool()
	w, now := t.watch, time.Now()
	t.watch.timer.Reset(w.tick())
	t.mu.Unlock()

	if t.ctx.Err() == nil && now.Sub(w.beat) >= w.lease/beatsPerLease-w.tick()/2 {
		b := sidepool.NewBatch()
		b.Queue(t.db.schema.SQL(beatSQL), w.pid)
		if t.db.send(b, w.lease, &t.db.beating) {
			t.mu.Lock()
			t.watch.beat = now
			t.mu.Unlock()
		}
	}
	t.db.Evict()
}

// Evict terminates the handlers' transactions, in any process, that have had no
// heartbeat for their lease. It does nothing if it has just done so.
func (db *DB) Evict() {
	last, now := db.evictedAt.Load(), time.Now()
	if last != nil && now.Sub(*last) < evictEvery || !db.evictedAt.CompareAndSwap(last, &now) {
		return
	}
	var pids []int32
	b := sidepool.NewBatch()
	b.Queue(db.schema.SQL(readBeatsSQL))
	b.Queue(`set local role none`)
	b.Queue(evictSQL, db.class).Query(func(rows pgx.Rows) (err error) {
		pids, err = pgx.CollectRows(rows, pgx.RowTo[int32])
		return err
	})
	db.send(b, sidepool.Timeout, &db.evicting)
	for _, pid := range pids {
		db.logger.Error("Ended a handler's transaction that had no heartbeat for a whole lease", errFrozen, watermill.LogFields{"backend_pid": pid})
	}
}

// send reports whether b has committed, and logs why not.
func (db *DB) send(b *pgx.Batch, timeout time.Duration, log *retry.Outage) bool {
	db.watching.RLock()
	defer db.watching.RUnlock()
	if db.life.Err() != nil {
		return false
	}
	ctx, cancel := context.WithTimeout(db.life, timeout)
	defer cancel()
	err := db.side.Send(ctx, b)
	if err == nil {
		log.Over()
	} else if db.life.Err() == nil {
		log.Failed(err)
	}
	return err == nil
}

// relievePool acts if the pool is full and has handed out nothing since the last
// tick. A pgx connection leaves the pool, which harms no handler. One of
// database/sql cannot, so after a lease its handler is failed.
func (t *Tx) relievePool() {
	w := &t.watch
	full, progress := t.db.usage(w.waits)
	switch {
	case !full:
		w.halted = time.Time{}
	case w.halted.IsZero() || progress != w.progress:
		w.halted, w.progress = time.Now(), progress
	case t.pooled != nil:
		t.pooled.Hijack()
		t.pooled = nil
		t.db.logger.Info("Every connection of the pool is taken, so a handler's has left it to make room; in a handler, use its transaction and not the pool", nil)
	case w.interrupt != nil && time.Since(w.halted) >= w.lease:
		w.interrupt(errExhausted)
	}
}

// usage reports whether a pool has no connection left, and a number that changes
// whenever a wait for one ends.
func (db *DB) usage(waits int64) (full bool, progress int64) {
	if !db.ownConnections.Load() {
		stat := db.pool.Stat()
		full, progress = stat.AcquiredConns() >= stat.MaxConns(), stat.AcquireCount()
	}
	if db.sql != nil {
		stats := db.sql.Stats()
		full = full || stats.WaitCount > waits && stats.InUse >= stats.MaxOpenConnections && stats.MaxOpenConnections > 0
		progress += int64(stats.WaitDuration)
	}
	return full, progress
}
