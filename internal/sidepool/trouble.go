package sidepool

import (
	"context"
	"errors"
	"sync"
	"time"
)

const probeTimeout = 5 * time.Second

var (
	errReadOnly  = errors.New("the database is read-only")
	errRestarted = errors.New("the database has restarted")
)

// probe is the latest answer to whether the database works.
type probe struct {
	mu       sync.Mutex // Held while asking, so that callers share answers.
	asked    time.Time
	troubled time.Time // The latest moment at which it is known not to have worked.
	trouble  error
}

// Trouble returns why the database could not do its job at some time since the
// given one, or nil if it answers and has been up throughout. That, and never
// the type of a handler's error, is how an outage is told from a failure.
func (p *Pool) Trouble(ctx context.Context, since time.Time) error {
	called, last := time.Now(), &p.probe
	last.mu.Lock()
	defer last.mu.Unlock()
	if last.asked.Before(called) && last.troubled.Before(since) {
		last.asked = time.Now()
		if at, err := p.ask(ctx); at.After(last.troubled) {
			last.troubled, last.trouble = at, err
		}
	}
	if last.troubled.Before(since) {
		return nil
	}
	return last.trouble
}

// ask returns the latest time at which the database did not work, and why.
func (p *Pool) ask(ctx context.Context) (time.Time, error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), probeTimeout)
	defer cancel()
	var readOnly bool
	var uptime float64
	b := NewBatch()
	b.Queue(`select current_setting('transaction_read_only')::bool,
		date_part('epoch', clock_timestamp() - pg_postmaster_start_time())`).QueryRow(Into(&readOnly, &uptime))
	switch err := p.Send(ctx, b); {
	case err != nil:
		return time.Now(), err
	case readOnly:
		return time.Now(), errReadOnly
	}
	return time.Now().Add(-time.Duration(uptime * float64(time.Second))), errRestarted
}
