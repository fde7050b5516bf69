package wake

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/txctx"
)

const (
	channel = "pgmill"

	// notifySQL wakes the watchers of table $1 in other processes.
	notifySQL = `select pg_notify('` + channel + `', $1::text)`

	// NotifyEvery is the least time between one writer's notifications, which
	// take a cluster-wide lock. What it writes in between goes unannounced, so
	// a woken reader keeps looking for that long.
	NotifyEvery = 20 * time.Millisecond

	// changedPrefix marks a hint about rows that readers have already seen.
	changedPrefix = "changed "

	notifyTimeout = 2 * time.Second
)

// local holds this process's watchers by address.
var local = struct {
	sync.RWMutex
	watchers map[string][]*Watcher
}{watchers: map[string][]*Watcher{}}

func address(pool *pgxpool.Pool, table string) string {
	config := pool.Config().ConnConfig
	c := &config.Config
	// A pool from pgxpool.New2 keeps only its connection string.
	if config.Connect2Options != nil {
		if parsed, err := pgconn.ParseConfig(config.ConnString()); err == nil {
			c = parsed
		}
	}
	return fmt.Sprintf("%s:%d/%s/%s", c.Host, c.Port, c.Database, table)
}

// Hinter is a writer's way to wake the readers of one table.
type Hinter struct {
	table, address string
	notified       atomic.Int64 // Since start.
}

var start = time.Now().Add(-time.Hour)

// NewHinter returns the hinter for a table, named as it is in Watch.
func NewHinter(pool *pgxpool.Pool, table string) *Hinter {
	return &Hinter{table: table, address: address(pool, table)}
}

// Local wakes the readers in this process.
func (h *Hinter) Local() {
	local.RLock()
	defer local.RUnlock()
	for _, w := range local.watchers[h.address] {
		w.signal()
	}
}

// due reports whether it is the caller's turn to notify other processes.
func (h *Hinter) due() bool {
	now, last := time.Since(start), h.notified.Load()
	return now-time.Duration(last) >= NotifyEvery && h.notified.CompareAndSwap(last, int64(now))
}

// Committed wakes the readers in every process.
func (h *Hinter) Committed(ctx context.Context, exec txctx.Exec) {
	h.Local()
	if h.due() {
		notify(ctx, exec, h.table)
	}
}

// Changed tells the readers in every process that waiting rows were changed or
// deleted, and that this is committed. They read the table again from its start.
func (h *Hinter) Changed(ctx context.Context, exec txctx.Exec) {
	local.RLock()
	for _, w := range local.watchers[h.address] {
		w.changed.Store(true)
		w.signal()
	}
	local.RUnlock()
	notify(ctx, exec, changedPrefix+h.table)
}

func notify(ctx context.Context, exec txctx.Exec, hint string) {
	if exec == nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), notifyTimeout)
	defer cancel()
	// Polling makes up for a hint that fails.
	_ = exec(ctx, notifySQL, hint)
}

// AfterCommit wakes the readers once tx commits. If pgmill will not see that
// commit it wakes the local ones now, since they keep looking for a while.
func (h *Hinter) AfterCommit(tx *txctx.Tx) {
	if !tx.AfterCommit(h, h.Committed) {
		h.Local()
	}
}
