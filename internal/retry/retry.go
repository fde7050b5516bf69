// Package retry decides how long to wait after a failure.
package retry

import (
	"context"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/cenkalti/backoff/v5"
)

// With these defaults the first retry comes within a second, and ten deliveries
// span more than five minutes.
const (
	DefaultInitial  = 750 * time.Millisecond
	DefaultMax      = 5 * time.Minute
	DefaultAttempts = 10
)

// Delay returns the wait after a message's nth failure: initial, doubled each
// time up to limit, give or take a fifth.
func Delay(n int, initial, limit time.Duration) time.Duration {
	b := backoff.ExponentialBackOff{InitialInterval: min(initial, limit), RandomizationFactor: 0.2, Multiplier: 2, MaxInterval: limit}
	for range min(n, 64) - 1 {
		b.NextBackOff()
	}
	return b.NextBackOff()
}

// Sleep waits for d, and reports false if ctx ended first.
func Sleep(ctx context.Context, d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return true
	case <-ctx.Done():
		return false
	}
}

const (
	outageInitial = 20 * time.Millisecond
	outageMax     = 2 * time.Second
	logEvery      = 30 * time.Second
)

// Outage paces retries while something is down, and keeps the
// log readable: a line at the start, one every 30 s, and one at the end. It is
// safe for concurrent use.
type Outage struct {
	Logger watermill.LoggerAdapter
	// What completes the sentence "Cannot ...".
	What string

	mu            sync.Mutex // Guards the fields below.
	failures      int
	since, logged time.Time
}

// Failed records a failure and returns how long to pause.
func (o *Outage) Failed(err error) time.Duration {
	o.mu.Lock()
	defer o.mu.Unlock()
	now := time.Now()
	if o.failures++; o.failures == 1 {
		o.since = now
	}
	if now.Sub(o.logged) >= logEvery {
		o.logged = now
		o.Logger.Error("Cannot "+o.What+", retrying", err, watermill.LogFields{"failures": o.failures})
	}
	return Delay(o.failures, outageInitial, outageMax)
}

// Wait records a failure and pauses. It reports false if ctx has ended.
func (o *Outage) Wait(ctx context.Context, err error) bool {
	return ctx.Err() == nil && Sleep(ctx, o.Failed(err))
}

// Over records a success.
func (o *Outage) Over() {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.failures > 0 && !o.logged.Before(o.since) {
		o.Logger.Info("Can "+o.What+" again", watermill.LogFields{"after": time.Since(o.since).Round(time.Millisecond).String()})
	}
	o.failures = 0
}
