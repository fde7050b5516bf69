package sidepool

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgerrcode"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/pgerr"
)

const (
	probeTimeout = 5 * time.Second
	// A pool hands out a connection untested if it was used within the last
	// second. So a handler can meet a dead one for about this long after it was cut.
	aftermath = 1500 * time.Millisecond

	// StartedSQL is Server.Started.
	StartedSQL = `(date_part('epoch', pg_postmaster_start_time()) * 1e6)::bigint`
	// ServerColumns are the fields of a Server.
	ServerColumns = StartedSQL + `, current_setting('transaction_read_only')::bool`
)

var (
	// ErrReadOnly means that a session cannot write, as on a standby.
	ErrReadOnly  = failure.Outage(errors.New("the database is read-only"))
	errRestarted = failure.Outage(errors.New("the database has restarted, or another server has taken over"))
)

// Server is what a session says of the server behind it.
type Server struct {
	// Started is when it started, in microseconds. It tells one server from the next.
	Started  int64
	ReadOnly bool
}

// health is what is known of whether the database works.
type health struct {
	started  atomic.Int64 // Of the server that answered last.
	readOnly atomic.Bool
	latest   atomic.Pointer[incident]

	probing sync.Mutex // Held during a probe, so that callers share its answer. Guards the fields below.
	probed  time.Time
	upSince time.Time
}

type incident struct {
	at    time.Time
	cause error
}

// Failed records that the database has just been unable to do its job. What
// happened to one connection has probably happened to all, so they are replaced.
func (p *Pool) Failed(cause error) {
	p.health.latest.Store(&incident{time.Now(), cause})
	p.Reset()
}

// Saw records what a session said. It returns ErrReadOnly if that session should be closed.
func (p *Pool) Saw(s Server) error {
	h := &p.health
	before := h.started.Swap(s.Started)
	replaced := before != 0 && before != s.Started
	if replaced {
		p.Failed(errRestarted)
	}
	wasReadOnly := h.readOnly.Swap(s.ReadOnly)
	if s.ReadOnly {
		p.Failed(ErrReadOnly)
		return ErrReadOnly
	}
	// The user's sessions may be read-only for good, or still on the old server.
	if wasReadOnly {
		retireAll(p.origin)
	} else if replaced {
		p.origin.Reset()
	}
	return nil
}

// Started returns Server.Started of the server that answered last.
func (p *Pool) Started() int64 { return p.health.started.Load() }

// FailedSince reports whether trouble has been noticed since a time. It asks nobody.
func (p *Pool) FailedSince(t time.Time) bool {
	last := p.health.latest.Load()
	return last != nil && last.at.After(t)
}

// Trouble returns why the database could not do its job at some time since the
// given one, or nil if it answers and has been up throughout. That, and never
// the type of a handler's error, is how an outage is told from a failure.
func (p *Pool) Trouble(ctx context.Context, since time.Time) error {
	called, h := time.Now(), &p.health
	h.probing.Lock()
	defer h.probing.Unlock()
	known := func() bool { return p.FailedSince(since.Add(-aftermath)) }
	if !known() && h.probed.Before(called) {
		p.probe(ctx)
	}
	switch {
	case known():
		return h.latest.Load().cause
	case h.upSince.After(since):
		return errRestarted
	}
	return nil
}

func (p *Pool) probe(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), probeTimeout)
	defer cancel()
	asked := time.Now()
	var uptime float64
	b := NewBatch()
	b.Queue(`select date_part('epoch', clock_timestamp() - pg_postmaster_start_time())`).QueryRow(Into(&uptime))
	if err := p.Send(ctx, b); err != nil {
		p.Failed(err)
		return
	}
	p.health.probed, p.health.upSince = asked, time.Now().Add(-time.Duration(uptime*float64(time.Second)))
}

// Heal returns err, the result of one of pgmill's own writes on the user's pool.
// If the session was read-only it replaces the pool's connections, since a session
// stays so after the database has stopped being so. pgx drops broken ones itself.
func Heal(pool *pgxpool.Pool, err error) error {
	if pgerr.Code(err) != pgerrcode.ReadOnlySQLTransaction {
		return err
	}
	retireAll(pool)
	mu.Lock()
	side := pools[pool]
	mu.Unlock()
	if side != nil {
		side.Failed(err)
	}
	return err
}

// retireAll replaces a pool's connections, and the idle ones' sessions in a pooler.
func retireAll(pool *pgxpool.Pool) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	for _, conn := range pool.AcquireAllIdle(ctx) {
		retire(ctx, conn.Conn())
		conn.Release()
	}
	pool.Reset()
}
