// Package wake tells idle readers that a table may have new rows.
//
// All watchers on one pool share a hub, with one connection. The hub listens
// for the hints that pgmill's writers send after they commit, and it polls many
// tables in one query. Hints make pickup quick; the poll is the guarantee,
// and the only thing that works behind a transaction pooler or with a writer
// that is not pgmill.
package wake

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/sidepool"
)

// Position is how far a reader has read.
type Position struct {
	// After is the highest id seen.
	After int64
	// Outdated, if set, is an SQL condition under which After means nothing any more.
	Outdated string
	// Empty says that the reader knows of no row at all.
	Empty bool
}

// Watcher receives the wake-ups for one reader.
type Watcher struct {
	hub                *hub
	table, id, address string
	signals            chan struct{}
	changed            atomic.Bool

	// Guarded by hub.mu.
	armed                      *Position
	armedAt, polledAt, sweptAt time.Time
	restUntil                  time.Time // After its table made a poll fail.
}

// hubs is locked before any hub.
var hubs = struct {
	sync.Mutex
	byPool map[*pgxpool.Pool]*hub
}{byPool: map[*pgxpool.Pool]*hub{}}

// Watch starts to watch a table with an indexed, rising id column. Both names
// are SQL, quoted as needed. The watcher must be closed.
func Watch(pool *pgxpool.Pool, table, id string) *Watcher {
	hubs.Lock()
	defer hubs.Unlock()
	h := hubs.byPool[pool]
	if h == nil {
		ctx, stop := context.WithCancel(context.Background())
		h = &hub{origin: pool, side: sidepool.Open(pool), stop: stop, done: make(chan struct{})}
		hubs.byPool[pool] = h
		go h.run(ctx)
	}
	w := &Watcher{hub: h, table: table, id: id, address: address(pool, table), signals: make(chan struct{}, 1), sweptAt: time.Now()}
	h.mu.Lock()
	h.watchers = append(h.watchers, w)
	h.mu.Unlock()
	local.Lock()
	local.watchers[w.address] = append(local.watchers[w.address], w)
	local.Unlock()
	return w
}

// Rescan tells all the watchers on a pool that any row may have changed.
func Rescan(pool *pgxpool.Pool) {
	hubs.Lock()
	defer hubs.Unlock()
	if h := hubs.byPool[pool]; h != nil {
		h.wake(func(w *Watcher) bool {
			w.changed.Store(true)
			return true
		})
	}
}

// Signals delivers a value when the table is worth a look.
func (w *Watcher) Signals() <-chan struct{} { return w.signals }

// Hints reports true: writers' hints are among the signals.
func (w *Watcher) Hints() bool { return true }

// Changed reports, once, that a signal was about rows that the reader has already seen.
func (w *Watcher) Changed() bool { return w.changed.Swap(false) }

// Arm has the table polled until it has a row beyond at. Hints arrive whether
// or not the watcher is armed.
func (w *Watcher) Arm(at Position) {
	w.hub.mu.Lock()
	defer w.hub.mu.Unlock()
	w.armed, w.armedAt = &at, time.Now()
}

func (w *Watcher) signal() {
	select {
	case w.signals <- struct{}{}:
	default:
	}
}

// Close ends the watch. The last watcher of a pool stops the hub.
func (w *Watcher) Close() {
	isThis := func(other *Watcher) bool { return other == w }
	local.Lock()
	if local.watchers[w.address] = slices.DeleteFunc(local.watchers[w.address], isThis); len(local.watchers[w.address]) == 0 {
		delete(local.watchers, w.address)
	}
	local.Unlock()

	h := w.hub
	hubs.Lock()
	h.mu.Lock()
	h.watchers = slices.DeleteFunc(h.watchers, isThis)
	last := len(h.watchers) == 0
	h.mu.Unlock()
	if last {
		delete(hubs.byPool, h.origin)
	}
	hubs.Unlock()
	if last {
		h.stop()
		<-h.done
		h.side.Close()
	}
}
