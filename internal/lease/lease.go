// Package lease keeps leases alive in batches, and says when one is lost.
package lease

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill"

	"github.com/pgmill/pgmill/internal/retry"
)

// ErrLost is the cause with which the context of work is cancelled when its
// lease is lost.
var ErrLost = errors.New("pgmill: the lease was lost")

// Keeper renews each lease once a third of it has passed.
//
// The database decides when a lease ends. The keeper counts on the monotonic
// clock from just before each request, so it always gives up first. Set the
// exported fields before use.
type Keeper[L comparable] struct {
	Duration time.Duration
	// Renew extends leases. One in neither result is asked for again.
	Renew func(ctx context.Context, leases []L) (renewed, lost []L, err error)
	// Lost is called, with no lock held, for a lease that ran out or was taken.
	Lost   func(L)
	Logger watermill.LoggerAdapter

	mu    sync.Mutex
	since map[L]time.Time
}

// Add starts to keep a lease that was asked for at the given time.
func (k *Keeper[L]) Add(l L, asked time.Time) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.since == nil {
		k.since = map[L]time.Time{}
	}
	k.since[l] = asked
}

// Remove stops keeping a lease, and reports whether it was still kept. A
// renewal may already be on its way.
func (k *Keeper[L]) Remove(l L) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	_, kept := k.since[l]
	delete(k.since, l)
	return kept
}

// Valid reports whether a lease still holds. After a pause of the process, this
// knows before Lost is called.
func (k *Keeper[L]) Valid(l L) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	since, kept := k.since[l]
	return kept && time.Since(since) < k.Duration
}

// Run keeps the leases until ctx ends.
func (k *Keeper[L]) Run(ctx context.Context) {
	tick := max(k.Duration/20, time.Millisecond)
	// Expiry has a goroutine of its own, since a renewal can hang.
	var expiry sync.WaitGroup
	defer expiry.Wait()
	expiry.Go(func() {
		for retry.Sleep(ctx, tick) {
			k.lose(k.olderThan(k.Duration - tick))
		}
	})
	outage := retry.Outage{Logger: k.Logger, What: "renew leases"}
	for retry.Sleep(ctx, tick) {
		if len(k.olderThan(k.Duration/3)) == 0 {
			continue
		}
		// Taking the younger ones along keeps renewals in few batches.
		if err := k.renew(ctx, k.olderThan(k.Duration/6)); err == nil {
			outage.Over()
		} else if ctx.Err() == nil {
			outage.Failed(err)
		}
	}
}

func (k *Keeper[L]) renew(ctx context.Context, leases []L) error {
	// This bound leaves time for another try on another connection.
	ctx, cancel := context.WithTimeout(ctx, max(k.Duration/3, time.Second))
	defer cancel()
	asked := time.Now()
	renewed, lost, err := k.Renew(ctx, leases)
	if err != nil {
		return err
	}
	k.mu.Lock()
	for _, l := range renewed {
		if _, kept := k.since[l]; kept {
			k.since[l] = asked
		}
	}
	k.mu.Unlock()
	k.lose(lost)
	return nil
}

func (k *Keeper[L]) olderThan(age time.Duration) []L {
	k.mu.Lock()
	defer k.mu.Unlock()
	var old []L
	cutoff := time.Now().Add(-age)
	for l, since := range k.since {
		if since.Before(cutoff) {
			old = append(old, l)
		}
	}
	return old
}

func (k *Keeper[L]) lose(leases []L) {
	for _, l := range leases {
		if k.Remove(l) {
			k.Lost(l)
		}
	}
}
