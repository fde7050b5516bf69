package wake

import (
	"context"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/retry"
	"github.com/pgmill/pgmill/internal/sidepool"
)

// hub listens and polls for the watchers on one pool.
type hub struct {
	origin *pgxpool.Pool
	side   *sidepool.Pool
	stop   context.CancelFunc
	done   chan struct{}

	mu       sync.Mutex
	watchers []*Watcher
}

// run keeps a connection. While it has none, every reader is sent to look for
// itself at least once a second, and it is the readers that report what is wrong.
func (h *hub) run(ctx context.Context) {
	defer close(h.done)
	for failures := 1; ; failures++ {
		began := time.Now()
		_ = h.serve(ctx)
		if time.Since(began) > time.Second {
			failures = 1
		}
		h.wake(func(*Watcher) bool { return true })
		if !retry.Sleep(ctx, retry.Delay(failures, PollEvery/2, 800*time.Millisecond)) {
			return
		}
	}
}

func (h *hub) serve(ctx context.Context) (err error) {
	setup, cancel := context.WithTimeout(ctx, sidepool.Timeout)
	defer cancel()
	conn, hangUp, err := h.side.Dedicated(setup)
	if err != nil {
		return err
	}
	defer hangUp()
	p := &poller{hub: h, conn: conn, ownSession: h.side.CanListen(setup, conn)}
	if p.ownSession {
		_, err = conn.Exec(setup, "set "+lockSetting+"; listen "+channel)
	}
	for err == nil {
		next := time.Now().Add(PollEvery)
		if err = p.poll(ctx); err == nil {
			err = h.listen(ctx, conn, next)
		}
	}
	// This connection is always open, so it is the first to know when sessions are ended.
	if conn.IsClosed() && ctx.Err() == nil {
		h.side.Failed(err)
	}
	return err
}

func (h *hub) listen(ctx context.Context, conn *pgx.Conn, until time.Time) error {
	wait, cancel := context.WithDeadline(ctx, until)
	defer cancel()
	for {
		hint, err := conn.WaitForNotification(wait)
		if hint != nil {
			h.hear(hint.Payload)
		} else if wait.Err() != nil && !conn.IsClosed() {
			return ctx.Err()
		} else if err != nil {
			return err
		}
	}
}

func (h *hub) hear(hint string) {
	table, changed := strings.CutPrefix(hint, changedPrefix)
	h.wake(func(w *Watcher) bool {
		if changed && w.table == table {
			w.changed.Store(true)
		}
		return w.table == table
	})
}

// wake signals the chosen watchers. It calls chosen with mu held.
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
