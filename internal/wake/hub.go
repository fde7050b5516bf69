// Package wake tells idle readers that a table may have new rows.
//
// All watchers on one pool share a hub, with one connection. The hub listens
// for the hints that pgmill's writers send after they commit, and it polls all
// the tables in one query. Hints make pickup quick; the poll is the guarantee,
// and the only thing that works behind a transaction pooler or with a writer
// that is not pgmill.
package wake

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/sidepool"
)

const (
	// PollEvery leaves room for the read itself within a pickup of 100 ms.
	PollEvery = 80 * time.Millisecond
	// SweepEvery is how often tables thought empty are polled from their start.
	SweepEvery = 10 * time.Second

	pollTimeout = 5 * time.Second
)

// Position is how far a reader has read.
type Position struct {
	// After is the highest id seen.
	After int64
	// Table is the table's oid, which changes when it is dropped and made
	// again. Zero leaves that unchecked.
	Table uint32
	// Empty says that the reader knows of no row at all.
	Empty bool
}

// Watcher receives the wake-ups for one reader.
type Watcher struct {
	hub                *hub
	table, id, address string
	signals            chan struct{}
	armed              *Position // Guarded by hub.mu.
}

type hub struct {
	origin *pgxpool.Pool
	side   *sidepool.Pool
	stop   context.CancelFunc
	done   chan struct{}

	mu       sync.Mutex
	watchers []*Watcher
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
	w := &Watcher{hub: h, table: table, id: id, address: address(pool, table), signals: make(chan struct{}, 1)}
	h.mu.Lock()
	h.watchers = append(h.watchers, w)
	h.mu.Unlock()
	local.Lock()
	local.watchers[w.address] = append(local.watchers[w.address], w)
	local.Unlock()
	return w
}

// Signals delivers a value when the table is worth a look.
func (w *Watcher) Signals() <-chan struct{} { return w.signals }

// Hints reports true: writers' hints are among the signals.
func (w *Watcher) Hints() bool { return true }

// Arm has the table polled until it has a row beyond at. Hints arrive whether
// or not the watcher is armed.
func (w *Watcher) Arm(at Position) {
	w.hub.mu.Lock()
	defer w.hub.mu.Unlock()
	w.armed = &at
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

// run keeps a connection. When it fails, every reader is sent to look for
// itself, and it is the readers that report what is wrong.
func (h *hub) run(ctx context.Context) {
	defer close(h.done)
	for failures := 1; ; failures++ {
		began := time.Now()
		_ = h.serve(ctx)
		if time.Since(began) > time.Second {
			failures = 1
		}
		h.wake(func(*Watcher) bool { return true })
		if !retry.Sleep(ctx, retry.Delay(failures, PollEvery/2, time.Second)) {
			return
		}
	}
}

func (h *hub) serve(ctx context.Context) error {
	setup, cancel := context.WithTimeout(ctx, sidepool.Timeout)
	defer cancel()
	conn, hangUp, err := h.side.Dedicated(setup)
	if err != nil {
		return err
	}
	defer hangUp()
	// A pooler makes up its own process id. LISTEN would succeed there, and
	// stay behind on a server connection that belongs to others.
	var pid uint32
	if err := conn.QueryRow(setup, `select pg_backend_pid()`).Scan(&pid); err != nil {
		return err
	}
	if pid == conn.PgConn().PID() {
		if _, err := conn.Exec(setup, `listen `+channel); err != nil {
			return err
		}
	}
	for swept := time.Now(); ; {
		next := time.Now().Add(PollEvery)
		sweep := time.Since(swept) > SweepEvery
		if sweep {
			swept = time.Now()
		}
		if err := errors.Join(h.poll(ctx, conn, sweep), h.listen(ctx, conn, next)); err != nil {
			return err
		}
	}
}

func (h *hub) listen(ctx context.Context, conn *pgx.Conn, until time.Time) error {
	wait, cancel := context.WithDeadline(ctx, until)
	defer cancel()
	for {
		hint, err := conn.WaitForNotification(wait)
		if hint != nil {
			h.wake(func(w *Watcher) bool { return w.table == hint.Payload })
		}
		if wait.Err() != nil && !conn.IsClosed() {
			return ctx.Err()
		}
		if err != nil {
			return err
		}
	}
}

// poll asks about every armed table in one statement. It is planned afresh each
// time, because a plan made for an empty table would read all of a full one.
func (h *hub) poll(ctx context.Context, conn *pgx.Conn, sweep bool) error {
	var asked []*Watcher
	var tests []string
	h.mu.Lock()
	for _, w := range h.watchers {
		if w.armed == nil {
			continue
		}
		at := *w.armed
		if sweep && at.Empty {
			at.After = 0
		}
		test := fmt.Sprintf(`(select true from %s where %s > %d order by %[2]s limit 1) is not null`, w.table, w.id, at.After)
		if at.Table != 0 {
			test += fmt.Sprintf(` or '%s'::regclass::oid <> '%d'::oid`, strings.ReplaceAll(w.table, "'", "''"), at.Table)
		}
		asked, tests = append(asked, w), append(tests, test)
	}
	h.mu.Unlock()
	if len(asked) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, pollTimeout)
	defer cancel()
	var found []bool
	if err := conn.QueryRow(ctx, `select array[`+strings.Join(tests, ", ")+`]`, pgx.QueryExecModeExec).Scan(&found); err != nil {
		return err
	}
	h.wake(func(w *Watcher) bool { i := slices.Index(asked, w); return i >= 0 && found[i] })
	return nil
}

func (h *hub) wake(chosen func(*Watcher) bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, w := range h.watchers {
		if chosen(w) {
			w.armed = nil
			w.signal()
		}
	}
}
